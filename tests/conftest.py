import gc
import importlib
import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share one GPU.
# Timing XLA's candidate kernels on a shared GPU would take most of the suite's time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

from jax_ops._src.core import extension  # noqa: E402
from jax_ops._src.normed_conv import rule as normed_conv  # noqa: E402
from jax_ops.diagnostics import why_no_kernels  # noqa: E402
from tests import helpers, host_kernels, sample  # noqa: E402

SEED = "JAX_OPS_TEST_SEED"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail without kernels or Torch")
    parser.addoption("--large", action="store_true", help="run only the tests on huge arrays")
    parser.addoption(
        "--exhaustive", action="store_true", help="run every CPU variant of a sampled test"
    )


def pytest_configure(config):
    # Workers inherit it, and so agree even if a commit is made while they start.
    os.environ[SEED] = os.environ.get(SEED) or sample.commit()
    if not hasattr(config, "workerinput"):
        libraries = tempfile.TemporaryDirectory()
        config.add_cleanup(libraries.cleanup)
        os.environ[helpers.LIBRARIES] = libraries.name
    thorough = config.getoption("--require-gpu") or config.getoption("--exhaustive")
    # XLA's older CPU code generator compiles in half the time. JAX 0.11 no longer has it.
    if not thorough and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += (
            " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        )
    # A GPU runs what users' programs would. Without one, tests would mostly wait for the compiler.
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("JAX_OPS_TEST_EXAMPLES", 12 if thorough else 4)),
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # Each one is a compilation.
    )
    hypothesis.settings.load_profile("seeded")
    gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
    if config.getoption("--require-gpu") and (reason := why_no_kernels()):
        raise pytest.UsageError(f"--require-gpu: {reason}")


def pytest_report_header(config):
    if config.getoption("--exhaustive"):
        return "sample: every variant"
    return f"sample: {SEED}={os.environ[SEED]}"


@pytest.hookimpl(trylast=True)  # The sample is drawn from what -k and -m leave.
def pytest_collection_modifyitems(config, items):
    large = config.getoption("--large")
    others = {item for item in items if bool(item.get_closest_marker("large")) != large}
    if not config.getoption("--exhaustive"):
        candidates = [item for item in items if item not in others]
        require_gpu = config.getoption("--require-gpu")
        others |= sample.left_out(candidates, os.environ[SEED], require_gpu=require_gpu)
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
    if hasattr(config, "workerinput"):
        items[:] = sample.long_ones_first(items, config.workerinput["workercount"])
    if reason := why_no_kernels():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # Modules and tests stay, so no collection needs to visit them.


def pytest_sessionfinish():
    gc.freeze()  # On its way out, pytest would search JAX's caches for garbage several times.


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["xla", CUDA])
def implementation(request):
    """The two bodies of code that compute an op."""
    return request.param


@pytest.fixture(params=["xla", "default", CUDA, "host-default", "host-cuda"])
def route(request):
    """Each way through the op mechanism, as a value of `implementation`.

    The host routes run the mechanism's kernel branch on four CPU devices: see host_kernels.py.
    """
    place, _, name = request.param.rpartition("-")
    value = None if name == "default" else name
    if place != "host":
        yield value
    else:
        with host_kernels.installed():
            yield value


def peer(request, name):
    """A library to compare with. A run that has to test the kernels cannot do without it."""
    if request.config.getoption("--require-gpu"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


@pytest.fixture
def torch(request):
    return peer(request, "torch")


@pytest.fixture
def torchvision(request):
    return peer(request, "torchvision")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def as_if_built(monkeypatch):
    """Lets a test lower programs for CUDA, also in a build without kernels."""
    monkeypatch.setattr(extension, "obstacle", lambda: None)


@pytest.fixture
def as_if_on_hopper(as_if_built, monkeypatch):
    """Lets the rules choose the kernels of `normed_conv` too, whatever the card and the build."""
    monkeypatch.setattr(extension, "MODULE", None)  # A build for another card lacks the handlers.
    monkeypatch.setattr(normed_conv, "is_available", lambda: True)


@pytest.fixture(autouse=True)
def full_precision():
    """A GPU multiplies float32 matrices with 10 bits by default."""
    with jax.default_matmul_precision("highest"):
        yield
