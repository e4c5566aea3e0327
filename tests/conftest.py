import collections
import gc
import os
import random

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share one GPU.
# Timing XLA's candidate kernels on a shared GPU would take most of the suite's time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

from jax_ops._src.core import extension  # noqa: E402
from jax_ops.diagnostics import why_no_kernels  # noqa: E402
from tests import host_kernels  # noqa: E402

SAMPLED_OPS = 6


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if the kernels cannot run")
    parser.addoption("--large", action="store_true", help="run only the tests on huge arrays")
    parser.addoption(
        "--exhaustive", action="store_true", help="run every CPU variant of a sampled test"
    )


def pytest_configure(config):
    # Most tests spend their time compiling programs that run once on tiny arrays.
    jax.config.update("jax_disable_most_optimizations", not config.getoption("--large"))
    thorough = config.getoption("--require-gpu") or config.getoption("--exhaustive")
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


def surplus_variants(items):
    """All but a seeded sample of the CPU variants of a `sampled` test: one each, for a few ops.

    Each variant is a few compilations, and the ops share the mechanism that most of them test.
    """
    variants = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("gpu"):
            op = getattr(item.callspec.params.get("entry"), "name", "")
            variants[item.originalname][op].append(item)
    for test, ops in variants.items():
        rng = random.Random(test)
        for place, group in enumerate(rng.sample(list(ops.values()), len(ops))):
            yield from rng.sample(group, len(group))[place < SAMPLED_OPS :]


def pytest_collection_modifyitems(config, items):
    large = config.getoption("--large")
    others = {item for item in items if bool(item.get_closest_marker("large")) != large}
    if not config.getoption("--exhaustive"):
        others.update(surplus_variants(items))
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
    if reason := why_no_kernels():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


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
    name = request.param.removeprefix("host-")
    value = None if name == "default" else name
    if name == request.param:
        yield value
    else:
        with host_kernels.installed():
            yield value


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def as_if_built(monkeypatch):
    """Lets a test lower programs for CUDA, also in a build without kernels."""
    monkeypatch.setattr(extension, "obstacle", lambda: None)


@pytest.fixture(autouse=True)
def full_precision():
    """A GPU multiplies float32 matrices with 10 bits by default."""
    with jax.default_matmul_precision("highest"):
        yield
