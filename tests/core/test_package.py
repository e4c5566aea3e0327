import doctest
import importlib
import os
import pkgutil
import subprocess
import sys
import types

import pytest

import jax_ops
from jax_ops import diagnostics
from jax_ops._core import extension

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


@pytest.mark.parametrize(
    ("driver", "capability", "architectures", "obstacle"),
    [
        (13000, "8.9", "80-real 90", None),
        (13020, "12.0", "80-real 90", None),
        (13000, "7.5", "80-real 90", "compute capability 7.5"),
        (13000, "10.0", "80-real 90-real", "compute capability 10.0"),
        (12080, "9.0", "80-real 90", "the driver has CUDA 12.8"),
    ],
)
def test_old_cards_and_drivers(driver, capability, architectures, obstacle, monkeypatch):
    module = types.SimpleNamespace(
        driver_version=lambda: driver, runtime_version=13000, architectures=architectures
    )
    card = types.SimpleNamespace(compute_capability=capability, device_kind="card")
    monkeypatch.setattr(extension, "MODULE", module)
    monkeypatch.setattr(extension, "cuda_devices", lambda: [card])
    found = extension.obstacle.__wrapped__()
    assert found is None if obstacle is None else obstacle in found
