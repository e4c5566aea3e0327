"""The calls of the depthwise kernels, for a convolution in which each channel is a group."""

import math

import jax

from jax_ops._src.conv.passes import KERNEL, Operands, Pass
from jax_ops._src.core import checks, extension, sharding
from jax_ops._src.core.windows import three_axes

# For the partial sums of the kernel's gradient: one for each thread that a large card runs at once.
SCRATCH_BYTES = 16 * 2**20


def suits(p: Pass) -> bool:
    """The kernels' offsets have 32 bits, so a symbolic size, which may be any, does not suit."""
    sizes = [math.prod(array.shape) for array in p.arrays]
    small = all(isinstance(size, int) and size <= checks.INT32_MAX for size in sizes)
    return small and p.groups > 1 and p.arrays.kernel.shape[-2] == 1


def run(p: Pass) -> jax.Array:
    dtype, real = p.given[0].dtype, checks.compute_dtype(*p.given)
    image, kernel, features = (array.shape for array in p.arrays)
    types = Operands(
        jax.ShapeDtypeStruct((image[0], *three_axes(image[1:-1]), image[-1]), dtype),
        jax.ShapeDtypeStruct((p.window.taps, kernel[-1]), real),
        jax.ShapeDtypeStruct((features[0], *three_axes(features[1:-1]), features[-1]), dtype),
    )
    operands = [
        array.reshape(like.shape).astype(like.dtype)
        for place, (array, like) in enumerate(zip(p.arrays, types, strict=True))
        if place != p.wanted
    ]
    # The kernel makes as many partial sums as there is room for, and at least one.
    room = min(SCRATCH_BYTES, types.features.size * dtype.itemsize)
    scratch = max(room, types.kernel.size * real.itemsize) if p.wanted == KERNEL else 0
    result, _ = extension.call(
        "depthwise_conv",
        [types[p.wanted], extension.scratch(scratch)],
        *operands,
        wanted=Operands._fields[p.wanted],
        **p.window.attributes(),
    )
    return sharding.vary_like([result], operands)[0].reshape(p.result.shape).astype(p.result.dtype)
