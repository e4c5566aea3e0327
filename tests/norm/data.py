"""The norms as functions of positional arrays, and their oracle in the same form."""

import functools

import jax.numpy as jnp
import numpy as np

import jax_ops
from tests import expect, oracles
from tests.helpers import measure, normal


def norm(x, scale=None, bias=None, residual=None, *statistics, groups=None, **options):
    if groups is not None:
        return jax_ops.group_norm(x, scale, bias, residual=residual, groups=groups, **options)
    options["statistics"] = statistics or None
    return jax_ops.batch_norm(x, scale, bias, residual=residual, **options)[0]


def oracle(*arrays, **options):
    return oracles.norm.norm(*arrays, **options)[:2]


def shifted(function):
    """The op or its oracle, with a shift as the fourth array."""
    return lambda x, scale, bias, shift, *rest, **options: function(
        x, scale, bias, *rest, shift=shift, **options
    )


def arrays(seed, shape, dtype="float32", channel_axis=-1, count=3, parameters="float32"):
    """The first `count` of x, scale, bias, residual, mean and variance."""
    x, residual = (normal(10 * seed + i, shape, dtype) for i in (0, 1))
    scale, bias, mean, root = (normal(10 * seed + i, shape[channel_axis]) for i in (2, 3, 4, 5))
    small = (a.astype(jnp.dtype(parameters)) for a in (1 + scale / 4, bias, mean, 0.5 + root**2))
    scale, bias, mean, variance = small
    return (x, scale, bias, residual, mean, variance)[:count]


def with_shift(seed, shape, dtype="float32", channel_axis=-1, count=3, each=False):
    x, scale, bias, *rest = arrays(seed, shape, dtype, channel_axis, count)
    return x, scale, bias, normal(10 * seed + 6, shape[:each] + scale.shape), *rest


def expected(cotangent, *arrays, oracle=oracle, **options):
    def truth(cotangent, *arrays):
        with np.errstate(all="ignore"):
            return oracle(*arrays, cotangent=cotangent, **options)

    return measure(truth, cotangent, *arrays)


def expected_alike(cotangent, *arrays, **options):
    """The same for large arrays of noise, with one call of the oracle."""
    return expect.alike(functools.partial(oracle, **options)(*arrays, cotangent=cotangent))
