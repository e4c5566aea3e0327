"""im2col and col2im in plain `jnp`.

Patches are cut one axis at a time, so a 16 x 16 window is 32 slices and not 256. A longer window
is a gather, whose program does not grow with it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks, sharding
from jax_ops._src.im2col.options import Patches

MOST_SLICES = 16


def _cut(options: Patches, a: int, x: jax.Array, axis: int, tap_axis: int) -> jax.Array:
    """The windows along spatial axis `a`, which is `axis` of the padded `x`."""
    window, count = options.window, options.positions[a]
    size, stride, dilation = window.size[a], window.stride[a], window.dilation[a]
    # A slice of a symbolic size could not be shown to fit.
    if size <= MOST_SLICES and isinstance(count, int):
        starts, length = range(0, size * dilation, dilation), (count - 1) * stride + 1
        return jnp.stack(
            [lax.slice_in_dim(x, i, i + length, stride, axis) for i in starts], tap_axis
        )
    index = jnp.arange(size, dtype="int32")[:, None] * dilation
    index += jnp.arange(count, dtype="int32")[None] * stride
    return jnp.moveaxis(jnp.take(x, index, axis, mode="clip"), axis, tap_axis)


def im2col(options: Patches, x: jax.Array) -> tuple[jax.Array]:
    window, rank, last = options.window, len(options.image), options.channels_last
    shape = options.shape(x.shape[0], options.positions, options.channels(x.shape) * window.taps)
    edges = options.shape((0, 0), window.padding, (0, 0))
    y = jnp.pad(x.astype(checks.compute_dtype(x)), edges)  # Wide, for the sums of its transpose.
    for a in range(rank):
        y = _cut(options, a, y, *((1 + a, 1 + rank + a) if last else (2 + 2 * a, 2 + a)))
    return (y.reshape(shape).astype(x.dtype),)


def _sum_of_taps(options: Patches, columns: jax.Array, channels: int) -> jax.Array:
    """Spreads each tap's values to their pixels. XLA adds them with no scratch space."""
    window, last = options.window, options.channels_last
    wide = columns.astype(checks.compute_dtype(columns))
    padded, terms = window.padded(options.image), []
    for tap, place in enumerate(np.ndindex(*window.size)):
        if last:
            own = lax.slice_in_dim(wide, tap * channels, (tap + 1) * channels, axis=-1)
        else:
            own = lax.slice_in_dim(wide, tap, None, window.taps, axis=1)
        axes = zip(place, window.dilation, window.stride, options.positions, padded, strict=True)
        gaps = tuple((i * d, size - i * d - (n - 1) * s - 1, s - 1) for i, d, s, n, size in axes)
        terms.append(lax.pad(own, wide.dtype.type(0), options.shape((0, 0, 0), gaps, (0, 0, 0))))
    pairs = zip(window.padding, options.image, strict=True)
    inside = tuple(slice(low, low + n) for (low, _), n in pairs)
    total = functools.reduce(jnp.add, terms)
    return total[options.shape(slice(None), inside, slice(None))].astype(columns.dtype)


def col2im(options: Patches, columns: jax.Array) -> tuple[jax.Array]:
    channels = options.channels(columns.shape) // options.window.taps
    static = all(isinstance(n, int) and n > 0 for n in columns.shape[1:])
    if options.window.taps <= MOST_SLICES and static:
        return (_sum_of_taps(options, columns, channels),)
    image = jnp.zeros(options.shape(columns.shape[0], options.image, channels), columns.dtype)
    pullback = jax.vjp(lambda x: im2col(options, x), *sharding.vary_like([image], [columns]))[1]
    return pullback((columns,))
