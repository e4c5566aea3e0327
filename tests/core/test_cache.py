"""The persistent compilation cache, as docs/scaling.md describes it. The kernels are stand-ins."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType

import jax_ops
from tests import host_kernels
from tests.helpers import assert_close, normal

X = normal(0, (8, 5, 5))


@pytest.fixture
def cache(tmp_path, request):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": request.param,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    with host_kernels.installed():
        yield tmp_path
    apply(before)


def traced(axis_type, axis):
    """A new program, as another process would make it."""

    def step(x):
        return jax_ops.normalize_channels(x, channel_axis=axis)

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("data",), axis_types=(axis_type,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    return jax.jit(step), x


@pytest.mark.parametrize(
    ("axis_type", "cache", "hits"),
    [(AxisType.Explicit, False, True), (AxisType.Auto, False, False), (AxisType.Auto, True, True)],
    indirect=["cache"],
)
def test_hits_and_never_confuses_options(axis_type, cache, hits):
    programs = []  # Alive, so that no pointer is used again.
    for axis in (-1, -1, 1):
        step, x = traced(axis_type, axis)
        programs.append(step.lower(x).compile())
        op = functools.partial(jax_ops.normalize_channels, channel_axis=axis, implementation="xla")
        assert_close(programs[-1](x), op(X))
    assert len(list(cache.glob("jit_step-*"))) == (2 if hits else 3)


@pytest.mark.parametrize("cache", [False], indirect=True)
def test_export_on_an_automatic_mesh_is_refused(cache):
    check = jax.export.DisabledSafetyCheck.custom_call(host_kernels.TARGET)
    export = functools.partial(jax.export.export, platforms=["cpu"], disabled_checks=[check])
    step, x = traced(AxisType.Explicit, -1)
    stored = export(step)(x).serialize()
    assert_close(jax.export.deserialize(stored).call(x), step(x))
    step, x = traced(AxisType.Auto, -1)
    with pytest.raises(NotImplementedError):
        export(step)(x).serialize()
