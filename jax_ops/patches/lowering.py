"""The patch ops and the convolutions in plain `jnp`.

Patches are cut one axis at a time, so a 16 x 16 window is 32 slices and not 256. A longer window
is a gather, whose program does not grow with it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._core import checks, sharding
from jax_ops.patches.options import Convolution, Patches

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


def col2im(options: Patches, columns: jax.Array) -> tuple[jax.Array]:
    channels = options.channels(columns.shape) // options.window.taps
    image = jnp.zeros(options.shape(columns.shape[0], options.image, channels), columns.dtype)
    pullback = jax.vjp(lambda x: im2col(options, x), *sharding.vary_like([image], [columns]))[1]
    return pullback((columns,))


def convolve(
    options: Convolution, x: jax.Array, kernel: jax.Array, on_shard: bool = False
) -> tuple[jax.Array]:
    """With `on_shard`, the caller has kept XLA from partitioning the gradients of a `vmap`."""
    patches, window, groups = options.patches, options.patches.window, options.groups
    rank, last = len(patches.image), patches.channels_last
    first = 1 if last else 2
    data = (0, rank + 1 if last else 1, *range(first, first + rank))
    weights = (rank + 1, rank, *range(rank)) if last else tuple(range(rank + 2))
    if last and not on_shard:
        # XLA shards a depthwise convolution wrongly if its result's axes are a rotation of its
        # input's, as in an example's gradient for the kernel. So the kernel takes the data's order.
        kernel, weights = jnp.moveaxis(kernel, -1, 0), data

    def correlate(image: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            image,
            kernel,
            window.stride,
            window.padding,
            rhs_dilation=window.dilation,
            dimension_numbers=lax.ConvDimensionNumbers(data, weights, data),
            feature_group_count=groups,
            precision=options.precision,
        )

    if not options.transposed:
        return (correlate(x),)
    shape = patches.shape(x.shape[0], patches.image, kernel.shape[weights[1]] * groups)
    (image,) = sharding.vary_like([jnp.zeros(shape, x.dtype)], [x, kernel])
    return jax.vjp(correlate, image)[1](*sharding.vary_like([x], [kernel]))
