"""Chooses the nvcc and the GPU architectures of a build."""

import contextlib
import ctypes
import dataclasses
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

OLDEST_NVCC = (12, 4)
OLDEST_CARD = 75
# Machine code from the T4 to the H100, and PTX for later cards. Each entry takes minutes.
PORTABLE = ("75-real", "80-real", "90")
DEFAULT_HOME = "/usr/local/cuda"
WHEELS_MAJOR = 13

_TARGET = re.compile(r"(\d+)[af]?(-real|-virtual)?")
_KEYWORDS = ("native", "all", "all-major")
_FALSE = ("OFF", "0", "NO", "N", "FALSE")


class Unusable(Exception):
    """Says why the kernels cannot be built."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user's settings ask for."""

    mode: str  # AUTO, ON or OFF.
    compiler: Sequence[str]  # A command, or nothing.
    flags: Sequence[str]
    targets: Sequence[str]  # Entries of CMake's CUDA_ARCHITECTURES.
    ops: str = ""  # The folders of ffi/ to build, or nothing for all. CMake checks them.

    @classmethod
    def read(cls, defines: Mapping[str, str]) -> "Request":
        """Reads CMake's variables, and the environment variables that are their defaults."""

        def setting(define: str, variable: str) -> str:
            return defines.get(define) or os.environ.get(variable, "")

        mode = setting("JAX_OPS_CUDA", "JAX_OPS_CUDA").upper() or "AUTO"
        if mode in _FALSE:
            return cls("OFF", [], [], ["native"])
        if mode not in ("AUTO", "ON", "1", "YES", "Y", "TRUE"):
            raise ValueError(f"JAX_OPS_CUDA is {mode}, but must be AUTO, ON or OFF")
        compiler = setting("CMAKE_CUDA_COMPILER", "CUDACXX")
        flags = shlex.split(setting("CMAKE_CUDA_FLAGS", "CUDAFLAGS"))
        if host := setting("CMAKE_CUDA_HOST_COMPILER", "CUDAHOSTCXX"):
            flags.append(f"-ccbin={host}")
        listed = setting("CMAKE_CUDA_ARCHITECTURES", "CUDAARCHS")
        targets = listed.replace(";", " ").split() or ["native"]
        if " ".join(targets) not in _KEYWORDS and not all(
            (match := _TARGET.fullmatch(target)) and int(match[1]) >= OLDEST_CARD
            for target in targets
        ):
            raise ValueError(
                f"CUDAARCHS is {listed}, but must be one of {', '.join(_KEYWORDS)}, or a list "
                f"such as 80-real;90 of architectures from {OLDEST_CARD} up"
            )
        command = [compiler] if shutil.which(compiler) else shlex.split(compiler)
        ops = setting("JAX_OPS_OPS", "JAX_OPS_OPS")
        return cls("AUTO" if mode == "AUTO" else "ON", command, flags, targets, ops)

    @property
    def explicit(self) -> bool:
        """Whether it names a compiler or architectures, which may be for another machine."""
        return bool(self.compiler) or self.targets != ["native"]

    @property
    def required(self) -> bool:
        """Whether it is an error if the kernels cannot be built."""
        return self.mode == "ON" or (self.explicit and sys.platform == "linux")


@dataclasses.dataclass(frozen=True)
class Toolchain:
    nvcc: Sequence[str]
    architectures: Sequence[str]


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise Unusable(f"does not run ({error.strerror})") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
        line = next((line for line in lines if "error" in line), lines[0])
        raise Unusable(f"fails ({line.strip()})") from error


def driver_major() -> int:
    """The major CUDA version of this machine's driver, or 0 if it has none."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def cards() -> list[int]:
    """The architectures of this machine's supported cards."""
    try:
        listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except Unusable:
        return []
    found = [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listed, re.M)]
    return [card for card in found if card >= OLDEST_CARD]


def wheels() -> str:
    """NVIDIA's compiler wheels: the oldest that compile here, since PTX needs a driver as new."""
    glibc = tuple(int(part) for part in re.findall(r"\d+", platform.libc_ver()[1]))
    minor = 2 if glibc >= (2, 42) else 0  # Older headers clash with the rsqrt of glibc 2.42.
    return f"cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]=={WHEELS_MAJOR}.{minor}.*"


def _compilers() -> list[str]:
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    names = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", f"{DEFAULT_HOME}/bin/nvcc"]
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        names.append(str(wheel.locate_file(f"nvidia/cu{WHEELS_MAJOR}/bin/nvcc")))
    return list(dict.fromkeys(filter(None, map(shutil.which, names))))


def _resolve(targets: Sequence[str], known: Sequence[int]) -> list[str]:
    """`targets` without keywords, for an nvcc that compiles for the `known` architectures."""
    if targets == ["native"]:
        # A card that is newer than nvcc takes the nearest older code.
        nearest = {max(number for number in known if number <= card) for card in cards()}
        return [str(number) for number in sorted(nearest)] or list(PORTABLE)
    if targets[0] in _KEYWORDS:
        chosen = [n for n in known if targets == ["all"] or n % 10 == 0 or n == OLDEST_CARD]
        return [*(f"{number}-real" for number in chosen[:-1]), str(chosen[-1])]
    if unknown := [t for t in targets if int(re.split(r"\D", t)[0]) not in known]:
        raise Unusable(f"cannot compile for {', '.join(unknown)}")
    return list(targets)


def _try(nvcc: Sequence[str], request: Request) -> Toolchain:
    release = re.search(r"release (\d+)\.(\d+)", _output(*nvcc, "--version"))
    if not release or (int(release[1]), int(release[2])) < OLDEST_NVCC:
        raise Unusable("is not nvcc {}.{} or later".format(*OLDEST_NVCC))
    if not suits_driver(int(release[1]), request):
        raise Unusable(f"is CUDA {release[1]}, which is too new for the driver")
    listed = map(int, re.findall(r"compute_(\d+)", _output(*nvcc, "--list-gpu-arch")))
    architectures = _resolve(request.targets, sorted({n for n in listed if n >= OLDEST_CARD}))
    # A trial finds a missing or refused host compiler, and a toolkit without its headers.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text("#include <cub/version.cuh>\n#include <cuda/std/limits>\n")
        _output(*nvcc, *request.flags, "-std=c++17", "-c", str(source), "-o", f"{source}.o")
    return Toolchain(nvcc, architectures)


def suits_driver(major: int, request: Request) -> bool:
    return request.explicit or not 0 < driver_major() < major


def choose(request: Request) -> Toolchain:
    """The first nvcc that can serve `request`. Raises `Unusable`, with a remedy, if none can."""
    if request.mode == "OFF":
        raise Unusable("JAX_OPS_CUDA was OFF. Set it to ON")
    if sys.platform != "linux":
        raise Unusable("the kernels need Linux. Move to Linux or WSL")
    faults = []
    for nvcc in [request.compiler] if request.compiler else [[path] for path in _compilers()]:
        try:
            return _try(nvcc, request)
        except Unusable as fault:
            faults.append(f"{nvcc[0]} {fault}")
    found = "; ".join(faults) or "no nvcc was found"
    if not suits_driver(WHEELS_MAJOR, request):
        raise Unusable(
            f"{found}, and NVIDIA's compiler wheels need a driver for CUDA {WHEELS_MAJOR}. Update "
            "the driver to 580 or later, or put an nvcc from 12.4 to 12.9 on PATH (`conda install "
            "-c conda-forge cuda-nvcc=12.4` gives one)"
        )
    if not shutil.which("g++"):
        raise Unusable(f"{found}. Install g++, which nvcc needs")
    raise Unusable(f"{found}. Name another nvcc in CUDACXX, or a g++ for it in CUDAHOSTCXX")


def requirements(request: Request) -> list[str]:
    """NVIDIA's compiler wheels, if the build needs them and could use them."""
    if request.mode == "OFF" or sys.platform != "linux" or request.compiler:
        return []
    try:
        choose(request)
    except Unusable:
        return [wheels()] if suits_driver(WHEELS_MAJOR, request) else []
    return []
