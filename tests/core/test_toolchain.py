"""The build's choice of nvcc and architectures, on machines made of shell scripts."""

import sys

import pytest

from build_backend import toolchain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels need Linux")

CUDA_12_4 = (50, 70, 75, 80, 86, 89, 90)
CUDA_13 = (75, 80, 86, 89, 90, 100, 110, 103, 120, 121)
PORTABLE = "75-real 80-real 90"
WHEELS = [toolchain.wheels()]


class Machine:
    def __init__(self, root):
        self.root = root
        self.driver = 0

    def program(self, path, body):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)
        return str(file)

    def nvcc(self, release, folder="bin", trial="true"):
        known = CUDA_13 if release.startswith("13") else CUDA_12_4
        return self.program(
            f"{folder}/nvcc",
            f"""case $1 in
              --version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;
              --list-gpu-arch) printf 'compute_%s\\n' {" ".join(map(str, known))} ;;
              *) {trial} ;;
            esac""",
        )

    def cards(self, capabilities):
        self.program("bin/nvidia-smi", f"printf '%s\\n' {capabilities}")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    machine.program("bin/g++", "true")
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX", "CUDAARCHS", "CUDAHOSTCXX", "JAX_OPS_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolchain, "DEFAULT_HOME", str(tmp_path / "default"))
    monkeypatch.setattr(toolchain, "driver_major", lambda: machine.driver)
    monkeypatch.setattr(toolchain.metadata, "distributions", lambda name: [])
    return machine


def request(**defines):
    return toolchain.Request.read(defines)


@pytest.mark.parametrize(
    ("release", "cards", "asked", "expected"),
    [
        ("13.0", "", "", PORTABLE),
        ("12.4", "", "native", PORTABLE),
        ("13.0", "9.0 8.6 9.0", "", "86 90"),
        ("13.0", "10.3", "native", "103"),
        ("12.4", "12.0", "", "90"),
        ("12.4", "7.0 7.5", "", "75"),
        ("12.4", "[N/A]", "", PORTABLE),
        ("12.4", "", "all", "75-real 80-real 86-real 89-real 90"),
        ("13.0", "", "all-major", "75-real 80-real 90-real 100-real 110-real 120"),
        ("13.0", "8.0", "75-virtual;90a;100f-real", "75-virtual 90a 100f-real"),
    ],
)
def test_architectures(machine, monkeypatch, release, cards, asked, expected):
    machine.nvcc(release)
    machine.cards(cards)
    monkeypatch.setenv("CUDAARCHS", asked)
    assert toolchain.choose(request()).architectures == expected.split()
    assert toolchain.requirements(request()) == []


def test_no_nvcc_takes_the_wheels(machine):
    assert toolchain.requirements(request()) == WHEELS
    assert not request().required


@pytest.mark.parametrize(
    ("release", "trial", "asked", "fault"),
    [
        ("12.3", "true", "", "is not nvcc 12.4 or later"),
        ("12.4", "true", "90;100-real", "cannot compile for 100-real"),
        ("12.4", "echo 'error: unsupported GNU' >&2; exit 1", "", "unsupported GNU"),
    ],
)
def test_an_unusable_nvcc_gives_way(machine, release, trial, asked, fault):
    machine.nvcc(release, trial=trial)
    wanted = request(CMAKE_CUDA_ARCHITECTURES=asked)
    assert toolchain.requirements(wanted) == WHEELS
    with pytest.raises(toolchain.Unusable, match=fault):
        toolchain.choose(wanted)
    other = machine.nvcc("13.0", "default/bin")
    assert toolchain.choose(wanted).nvcc == [other]


def test_an_old_driver_needs_an_old_nvcc(machine):
    machine.driver = 12
    new = machine.nvcc("13.0")
    assert toolchain.requirements(request()) == []
    with pytest.raises(toolchain.Unusable, match=r"too new for the driver.*cuda-nvcc=12\.4"):
        toolchain.choose(request())
    old = machine.nvcc("12.4", "default/bin")
    assert toolchain.choose(request()).nvcc == [old]
    assert toolchain.choose(request(CMAKE_CUDA_ARCHITECTURES="120")).nvcc == [new]


def test_a_named_nvcc_is_never_replaced(machine, monkeypatch):
    machine.nvcc("13.0")
    monkeypatch.setenv("CUDACXX", machine.nvcc("11.8", "old toolkit"))
    assert request().required
    assert toolchain.requirements(request()) == []
    with pytest.raises(toolchain.Unusable, match="old toolkit/nvcc is not"):
        toolchain.choose(request())


def test_a_missing_host_compiler_is_named(machine):
    machine.nvcc("13.0", trial="exit 1")
    (machine.root / "bin/g++").unlink()
    with pytest.raises(toolchain.Unusable, match=r"Install g\+\+"):
        toolchain.choose(request())


@pytest.mark.parametrize(("mode", "system"), [("off", "linux"), ("0", "linux"), ("", "darwin")])
def test_builds_without_kernels(machine, monkeypatch, mode, system):
    monkeypatch.setenv("CUDAARCHS", "90")
    monkeypatch.setenv("JAX_OPS_CUDA", mode)
    monkeypatch.setattr(sys, "platform", system)
    assert toolchain.requirements(request()) == []
    assert not request().required
    assert request(JAX_OPS_CUDA="ON").required
    with pytest.raises(toolchain.Unusable, match="was OFF" if mode else "need Linux"):
        toolchain.choose(request())


def test_the_choice_of_ops_is_read(machine, monkeypatch):
    monkeypatch.setenv("JAX_OPS_OPS", "softmax conv")
    assert request().ops == "softmax conv"
    assert request(JAX_OPS_OPS="roi").ops == "roi"


@pytest.mark.parametrize(
    ("name", "value"),
    [("JAX_OPS_CUDA", "MAYBE"), *(("CUDAARCHS", v) for v in ("9.0", "sm_90", "70", "all;90"))],
)
def test_mistaken_settings(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is {value}, but must be"):
        request()


@pytest.mark.parametrize(
    ("glibc", "release"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2")]
)
def test_the_wheels_suit_the_c_library(monkeypatch, glibc, release):
    monkeypatch.setattr(toolchain.platform, "libc_ver", lambda: ("glibc", glibc))
    assert toolchain.wheels().endswith(f"=={release}.*")
