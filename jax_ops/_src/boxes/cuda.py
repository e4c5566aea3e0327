"""The call of the suppression kernels. They see one list of images."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ops._src.boxes.options import Options
from jax_ops._src.core import extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold

# The scratch space that the kernels may use, in bytes. They lay it out, and refuse if it is short.
ROOM_TO_SORT_A_BOX = 32
ROOM_TO_KEEP_A_BOX = 72
ROOM_FOR_AN_IMAGE = 4096


def forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    (vmap_size,), (*leading, count) = vmap_sizes, args[1].shape[1:]
    images, shape = vmap_size * math.prod(leading), (vmap_size, *leading, options.max_output)
    if 0 in (count, *shape):
        return (jnp.full(shape, -1, jnp.int32),)
    operands = [fold(a, vmap_size, (images, *a.shape[1 + len(leading) :])) for a in args]
    if len(operands) == 3:
        operands.append(jnp.zeros((images, count, 0), jnp.int32))
    kept = jax.core.min_dim(options.max_output, count)
    results = [
        jax.ShapeDtypeStruct((images, options.max_output), jnp.int32),
        jax.ShapeDtypeStruct((images, count), jnp.int32),  # The sorted order.
        extension.scratch(images * count * ROOM_TO_SORT_A_BOX),
        extension.scratch(images * (kept * ROOM_TO_KEEP_A_BOX + ROOM_FOR_AN_IMAGE)),
    ]
    return (extension.call("nms", results, *operands)[0].reshape(shape),)
