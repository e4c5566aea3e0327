import doctest
import importlib
import os
import pkgutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import jax_ops
from jax_ops import diagnostics
from jax_ops._src.core import extension

MODULES = [
    m.name for m in pkgutil.walk_packages(jax_ops.__path__, "jax_ops.") if "__" not in m.name
]


def python(*args):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.check_output([sys.executable, *args], text=True, env=environment)


def test_import_leaves_flax_and_the_backends_alone():
    code = (
        "import sys, jax_ops, jax._src.xla_bridge as b; print('flax' in sys.modules, b._backends)"
    )
    assert python("-c", code).strip() == "False {}"


def test_report():
    report = python("-m", "jax_ops")
    assert f"jax_ops        {jax_ops.__version__}" in report
    assert "will not be used: JAX's default device is a CPU" in report


@pytest.mark.gpu
def test_report_on_a_gpu():
    assert diagnostics.report().endswith("will be used")


def test_no_subpackage_is_shadowed():
    for module in pkgutil.iter_modules(jax_ops.__path__):
        assert isinstance(getattr(jax_ops, module.name, jax_ops), types.ModuleType)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


CARDS = ["7.5", "8.0", "8.6", "9.0", "10.0", "10.3", "11.0", "12.0"]


@pytest.mark.parametrize(
    ("architectures", "with_ptx", "without"),
    [
        ("80", "8.0 8.6 9.0 10.0 10.3 11.0 12.0", "8.0 8.6"),
        ("86-real", "8.6", "8.6"),
        ("100-virtual", "10.0 10.3 11.0 12.0", ""),
        ("90a", "9.0", "9.0"),
        ("100a-real", "10.0", "10.0"),
        ("100a-virtual", "10.0", ""),
        ("100f", "10.0 10.3", "10.0 10.3"),
        ("103f-virtual", "10.3", ""),
        ("75-real 90a 120", "7.5 9.0 12.0", "7.5 9.0 12.0"),
    ],
)
def test_which_cards_code_runs_on(architectures, with_ptx, without):
    for ptx, expected in ((True, with_ptx), (False, without)):
        assert [
            c for c in CARDS if extension.runs_on(architectures, c, ptx=ptx)
        ] == expected.split()


@pytest.mark.parametrize(
    ("driver", "runtime", "capability", "architectures", "obstacle"),
    [
        (13000, 13000, "8.9", "80-real 90", None),
        (13020, 13000, "12.0", "80-real 90", None),
        (13000, 12040, "12.0", "80-real 90", None),
        (13000, 13020, "9.0", "80-real 90", None),
        (12020, 12040, "8.6", "80-real 90", None),
        (13000, 13020, "12.0", "80-real 90", "cannot compile their PTX"),
        (12020, 12040, "9.0", "90-virtual", "cannot compile their PTX"),
        (13000, 13000, "7.5", "80-real 90", "compute capability 7.5"),
        (12080, 13000, "7.0", "75", "the kernels need 7.5 or more"),
        (13000, 13000, "10.0", "80-real 90-real", "compute capability 10.0"),
        (13000, 13000, "8.0", "90a", "compute capability 8.0"),
        (12080, 13000, "9.0", "80-real 90", "the driver has CUDA 12.8"),
    ],
)
def test_old_cards_and_drivers(driver, runtime, capability, architectures, obstacle, monkeypatch):
    module = types.SimpleNamespace(
        driver_version=lambda: driver, runtime_version=runtime, architectures=architectures
    )
    card = types.SimpleNamespace(compute_capability=capability, device_kind="card")
    monkeypatch.setattr(extension, "MODULE", module)
    monkeypatch.setattr(extension, "cuda_devices", lambda: [card])
    found = extension.obstacle.__wrapped__()
    assert found is None if obstacle is None else obstacle in found


def test_a_build_without_kernels_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_ops._ffi", None)
    monkeypatch.setitem(sys.modules, "jax_ops._unbuilt", types.SimpleNamespace(REASON="no g++"))
    assert "built without its CUDA kernels: no g++" in extension._load()[1]
    monkeypatch.setitem(sys.modules, "jax_ops._unbuilt", None)
    assert f"imported from {Path(jax_ops.__file__).parent}" in extension._load()[1]


@pytest.mark.parametrize(("driver", "extra"), [(12040, "jax[cuda12]"), (13000, "jax[cuda13]")])
def test_the_advised_jax_suits_the_driver(driver, extra, monkeypatch):
    monkeypatch.setattr(extension, "MODULE", types.SimpleNamespace(driver_version=lambda: driver))
    monkeypatch.setattr(extension, "cuda_devices", list)
    assert extra in diagnostics.why_no_kernels()
