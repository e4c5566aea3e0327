"""The calls of the kernels, on arrays without a vmap axis."""

import jax
import jax.numpy as jnp

from jax_ops._src.core import extension, sharding
from jax_ops._src.core.windows import (
    three_axes,
)
from jax_ops._src.im2col.options import Patches


def _call(
    name: str, options: Patches, array: jax.Array, spatial: tuple[int, ...], channels: int
) -> jax.Array:
    batch, given = array.shape[0], options.positions if name == "col2im" else options.image
    shape = options.shape(batch, three_axes(spatial), channels)
    if 0 in shape + array.shape:
        result = jnp.zeros(shape, array.dtype)
    else:
        (result,) = extension.call(
            name,
            [jax.ShapeDtypeStruct(shape, array.dtype)],
            array.reshape(options.shape(batch, three_axes(given), options.channels(array.shape))),
            planar=not options.channels_last,
            **options.window.attributes(),
        )
    return sharding.vary_like([result], [array])[0].reshape(options.shape(batch, spatial, channels))


def im2col(options: Patches, x: jax.Array) -> jax.Array:
    channels = options.channels(x.shape) * options.window.taps
    return _call("im2col", options, x, options.positions, channels)


def col2im(options: Patches, columns: jax.Array) -> jax.Array:
    channels = options.channels(columns.shape) // options.window.taps
    return _call("col2im", options, columns, options.image, channels)
