"""Errors against float64. Run with `-n 0 -s` to see them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.helpers import with_gradients
from tests.oracles import activations as oracle

# In units in the last place: of the value, and of the slope.
LIMITS = {"bfloat16": (1, 1), "float16": (1, 1), "float32": (6, 12), "float64": (8, 16)}
# Their slopes cross zero, as the difference of two terms. In float32 `gelu_exact` factors that out.
CROSSING = ("gelu", "swish", "mish")
ALPHAS = [("leaky", -2.7), ("leaky_relu", 0.2), ("elu", 0.3)]


@functools.cache
def sweep(dtype):
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype="uint16").view(dtype)
    everywhere = np.arange(0, 2**32, 2**14 + 1).astype("uint32").view("float32")
    kinks = np.arange(-8, 9, dtype=dtype)
    limits = np.finfo(dtype)
    ends = np.array([limits.max, limits.tiny, np.inf, np.nan], dtype)
    beside = [np.nextafter(kinks, dtype.type(end)) for end in (-9, 9)]
    if dtype == "float64":  # Further out, the oracle's own argument of gelu is too rough.
        return np.concatenate([np.linspace(-2, 30, 2**14), kinks[6:], ends, -ends])
    dense = [np.linspace(-reach, reach, 2**18, dtype=dtype) for reach in (1, 12, 110)]
    return np.concatenate([everywhere, *dense, kinks, *beside, ends, -ends])


def error(got, expected, least=0.0, flushes=False):
    """The largest, in units in the last place of the expected number or of `least`."""
    limits = jnp.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded, got = np.float64(expected.astype(got.dtype)), np.float64(got)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        size = np.maximum(np.maximum(np.abs(expected), least), float(limits.tiny))
        errors = np.abs(got - expected) / (2 ** np.floor(np.log2(size)) * float(limits.eps))
    flushed = flushes & (got == 0) & (np.abs(expected) < 4 * float(limits.tiny))
    return errors[finite & ~flushed].max()


@pytest.mark.parametrize("dtype", [jnp.dtype(name) for name in LIMITS], ids=str)
def test_values_and_slopes(implementation, dtype):
    x = sweep(dtype)
    # XLA's CPU code takes subnormal numbers for zero.
    flushes = jax.default_backend() == "cpu" and dtype != "float16"
    with np.errstate(invalid="ignore"):
        x = x[~(flushes & (x != 0) & (np.abs(x) < jnp.finfo(dtype).tiny))]
    found = {}
    crossing = (*CROSSING, "gelu_exact") if dtype == "float64" else CROSSING
    for name, alpha in [*((name, None) for name in oracle.NAMES), *ALPHAS]:
        op = functools.partial(
            jax_ops.activation, name=name, alpha=alpha, implementation=implementation
        )
        with jax.enable_x64(dtype == "float64"):
            value, (slope,) = jax.device_get(jax.jit(with_gradients(op))(np.ones_like(x), x))
        values, slopes = oracle.point(name, x, alpha)
        with np.errstate(invalid="ignore"):
            least = 0.25 * ((name in crossing) & (dtype.itemsize > 2) & (x > -2) & (x < 0))
        label = name if alpha is None else f"{name}({alpha})"
        found[label] = error(value, values, 0, flushes), error(slope, slopes, least, flushes)
    print(implementation, dtype, *(f"{n} {v:.2f}/{s:.2f}" for n, (v, s) in found.items()))
    assert {
        n: e for n, e in found.items() if not np.all(np.less_equal(e, LIMITS[dtype.name]))
    } == {}
