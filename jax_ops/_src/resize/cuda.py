"""The calls of the kernel, on arrays without a vmap axis.

The kernel sees `(images, z, y, x, channels)`. Its threads lie along a *row*, which is the last two
axes, and walk down y.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, extension, sharding
from jax_ops._src.resize import geometry
from jax_ops._src.resize.options import Axis, Resizing

# Where a result sums so many pixels, there are too few results to occupy the card, and their loads
# lie far apart. The axes then take a call each, in which threads lie along the axes still to come.
MOST_TAPS = 144
LEAST_CHANNELS = 8  # To make a row by themselves.


def _call(x: jax.Array, axes: Sequence[Axis | None], dtype: Any) -> jax.Array:
    """Resizes z, y and x. None keeps an axis as it is."""
    real, y = checks.compute_dtype(x), axes[1]
    sizes = [axis.sizes[1] if axis else n for axis, n in zip(axes, x.shape[1:4], strict=True)]
    shape = (x.shape[0], *sizes, x.shape[4])
    for width in x.shape[3], shape[3]:
        checks.size(
            "the last spatial size of x and of the result, times the channels", width * shape[4]
        )
    identity = jnp.zeros(0, "int32"), jnp.ones((1, 1), real)
    bands = [
        geometry.band(axis, real) if axis and axis.changes else identity
        for axis in (*axes, y and y.transposed)
    ]
    tables = [jnp.asarray(table) for band in bands for table in band]
    return extension.call("resize", [jax.ShapeDtypeStruct(shape, dtype)], x, *tables)[0]


def _one_axis(x: jax.Array, place: int, axis: Axis, dtype: Any) -> jax.Array:
    before, after = x.shape[:place], x.shape[place + 1 :]
    outer, pixels, inner = math.prod(before), x.shape[place], math.prod(after)
    if checks.exceeds(LEAST_CHANNELS, inner) and not checks.exceeds(outer, geometry.LONGEST):
        y = _call(x.reshape(1, 1, outer, pixels, inner), (None, None, axis), dtype)
    else:
        y = _call(x.reshape(outer, 1, pixels, 1, inner), (None, axis, None), dtype)
    return y.reshape(*before, axis.sizes[1], *after)


def _sums_many(axes: Sequence[Axis], x: jax.Array) -> bool:
    if not all(map(geometry.is_constant, axes)):
        return False
    taps = [geometry.band(axis, checks.compute_dtype(x)).taps for axis in axes]
    return max(taps) > 8 and math.prod(taps) > MOST_TAPS


def _all_axes(options: Resizing, x: jax.Array) -> jax.Array:
    axes = (None, *options.axes)[-3:]
    leading = x.shape[: options.place(0)]
    sizes = [axis.sizes[0] if axis else 1 for axis in axes]
    channels = x.shape[-1] if options.channels_last else 1
    return _call(x.reshape(math.prod(leading), *sizes, channels), axes, x.dtype)


def resize(options: Resizing, x: jax.Array) -> jax.Array:
    channels = x.shape[-1 if options.channels_last else 1]
    shape = options.shape(x.shape[0], tuple(axis.sizes[1] for axis in options.axes), channels)
    if 0 in shape:
        y = jnp.zeros(shape, x.dtype)
    elif len(options.axes) == 1:
        y = _one_axis(x, options.place(0), options.axes[0], x.dtype)
    elif _sums_many(options.axes, x):
        y = x
        for a, axis in enumerate(options.axes):
            if axis.changes:
                y = _one_axis(y, options.place(a), axis, checks.compute_dtype(x))
    else:
        y = _all_axes(options, x)
    return sharding.vary_like([y], [x])[0].reshape(shape).astype(x.dtype)
