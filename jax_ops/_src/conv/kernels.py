"""The calls of the convolution kernels in ffi/conv: depthwise, narrow, and those that mend.

Scratch sizes must be known while tracing, so this side decides whatever they depend on, and which
passes go to which kernel. The launchers make their plans within that.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.conv.passes import FEATURES, IMAGE, KERNEL, Pass
from jax_ops._src.core import checks, extension, sharding
from jax_ops._src.core.windows import three_axes

# For the partial sums of the kernel's gradient: what all warps of a large card hold at once.
PARTIAL_BYTES = 32 * 2**20
FLAG_BYTES = 256  # Before mending, so many blocks each say whether they saw a NaN or an infinity.
BUNDLE = 16  # Small groups share a block-diagonal product of up to so many channels.
MOST_TAPS, MOST_STRIDE = 512, 64  # Within these, a tile fits the shared memory of any card.
# NVIDIA's tensor cores take so many columns at once, and their depth in pairs of units of 16 bytes.
PRODUCT_COLUMNS, UNIT_BYTES = 8, 16


def _addressable(p: Pass) -> bool:
    """The kernels' offsets have 32 bits, so a symbolic size, which may be any, does not suit."""
    sizes = [math.prod(array.shape) for array in p.arrays]
    return all(isinstance(size, int) and size <= checks.INT32_MAX for size in sizes)


def suits_depthwise(p: Pass) -> bool:
    return _addressable(p) and p.groups > 1 and p.arrays.kernel.shape[-2] == 1


def has_tiles(p: Pass) -> bool:
    """Whether the pass may go to the kernels that keep tiles in shared memory."""
    window = p.window
    axes = zip(window.size, window.stride, window.dilation, strict=True)
    small = max(window.taps, math.prod(window.stride)) <= MOST_TAPS
    return small and all(s <= MOST_STRIDE and 1 in (k, s, d) for k, s, d in axes)


def suits_narrow(p: Pass) -> bool:
    dtype = p.given[0].dtype
    return (
        _addressable(p)
        and dtype != np.float64
        and not (dtype == np.float32 and p.highest)  # Tensor cores take it as TensorFloat-32.
        and (dtype == np.float16 or extension.has_features_of(8.0))
        and has_tiles(p)
        and _packing(p)[1] <= checks.INT32_MAX
    )


def _bundle(p: Pass) -> int:
    """None holds two members of an ensemble, or one's NaN would change the other's bits."""
    most = 2 ** max(BUNDLE // max(p.fans), 1).bit_length() // 2
    return min(most, p.groups) if p.members == 1 else math.gcd(most, p.groups // p.members)


def _packing(p: Pass) -> tuple[int, int]:
    """For the narrow kernels: the columns of a warp, and the bytes of the kernel packed for it."""
    bundle, window = _bundle(p), p.window
    (sources, targets), taps = p.fans, window.taps
    if p.wanted == IMAGE:  # Each position gives a pixel for every step of the stride.
        sources, targets = targets, sources * math.prod(window.stride)
        taps = math.prod(-(-k // s) for k, s in zip(window.size, window.stride, strict=True))
    units = -(-bundle * sources * p.given[0].dtype.itemsize // UNIT_BYTES)
    products = max(-(-bundle * targets // PRODUCT_COLUMNS), 1)
    # Wide tiles load less for each product, but leave fewer warps to hide the stores behind.
    widest = 8 if taps * units >= 64 and -(-products // 4) != 3 else 4
    width = min(1 << (products - 1).bit_length(), widest)
    tiles, columns = -(-p.groups // bundle) * -(-products // width), width * PRODUCT_COLUMNS
    # With one more tap, the channels can go in chunks of any size, each padded to a pair of units.
    return columns, tiles * columns * (taps + 1) * units * UNIT_BYTES


def _volume(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *three_axes(shape[1:-1]), shape[-1]


def _kernel_shape(p: Pass) -> tuple[int, ...]:
    return p.window.taps, *p.arrays.kernel.shape[-2:]


def _operands(p: Pass, bias: jax.Array | None, opposite: jax.Array | None) -> list[jax.Array]:
    """The source, kernel, bias and opposite array of ffi/conv/conv.h. Those not given are empty."""
    source = p.arrays[FEATURES if p.wanted == IMAGE else IMAGE]
    opposite = p.arrays.features if p.wanted == KERNEL else opposite
    none = jnp.zeros(0, source.dtype)
    return [
        source.reshape(_volume(source.shape)),
        none if p.wanted == KERNEL else p.arrays.kernel.reshape(_kernel_shape(p)),
        none if bias is None else bias.astype(checks.compute_dtype(*p.given)),
        none if opposite is None else opposite.reshape(_volume(opposite.shape)),
    ]


def _attributes(
    p: Pass, tiled: bool = False, bundle: int = 0, columns: int = 0, by_source: bool = False
) -> dict[str, Any]:
    """The `ConvOptions` of ffi/conv/handlers.cc."""
    return p.window.attributes() | {
        "groups": np.int32(p.groups),
        "filler_before": np.int32(p.filler[0]),
        "filler_after": np.int32(p.filler[1]),
        "transposed": p.wanted == IMAGE,
        "tiled": tiled,
        "bundle": np.int32(bundle),
        "columns": np.int32(columns),
        "by_source": by_source,
    }


def _call(
    name: str, p: Pass, operands: list[jax.Array], scratch: int, **options: Any
) -> list[jax.Array]:
    """The pass's result. If there is an opposite array, the kernel's gradient follows or is it."""
    source, *_, opposite = operands
    shapes = (
        (0,) if p.wanted == KERNEL else _volume(p.result.shape),
        _kernel_shape(p) if opposite.size else (0,),
    )
    if opposite.size:  # It makes as many partial sums as there is room for, and at least one.
        room = min(PARTIAL_BYTES, (source.size + opposite.size) * source.dtype.itemsize // 2)
        scratch = max(scratch, room, p.arrays.kernel.size * checks.compute_dtype(source).itemsize)
    *results, _ = extension.call(
        name,
        [*(jax.ShapeDtypeStruct(s, source.dtype) for s in shapes), extension.scratch(scratch)],
        *sharding.vary_like(operands, operands),
        **_attributes(p, **options),
    )
    pairs = zip(sharding.vary_like(results, operands), (p.result, p.arrays.kernel), strict=True)
    return [result.reshape(like.shape) for result, like in pairs if result.size]


def _depthwise(p: Pass, bias: jax.Array | None, opposite: jax.Array | None) -> list[jax.Array]:
    return _call("depthwise_conv", p, _operands(p, bias, opposite), FLAG_BYTES, tiled=has_tiles(p))


def depthwise(p: Pass, bias: jax.Array | None = None) -> jax.Array:
    """For one input channel in each group."""
    return _depthwise(p, bias, None)[0]


def depthwise_with_kernel(p: Pass, opposite: jax.Array) -> list[jax.Array]:
    """Both gradients, for which it reads the cotangent once. `opposite` is the forward input."""
    return _depthwise(p, None, opposite)


def narrow(p: Pass, bias: jax.Array | None = None) -> jax.Array:
    """On tensor cores, from tiles in shared memory, for few channels on one side of a group."""
    columns, packed_bytes = _packing(p)
    scratch = 0 if p.wanted == KERNEL else packed_bytes
    operands = _operands(p, bias, None)
    return _call("narrow_conv", p, operands, scratch, bundle=_bundle(p), columns=columns)[0]


def mend(p: Pass, result: jax.Array, by_source: bool) -> jax.Array:
    """Computes again each element that is not finite, from just the terms that it depends on.

    The depthwise and narrow kernels do so themselves. An image or features may be left as they are
    if the kernel is finite, and with `by_source` only if the other given array is too.
    """
    made = result.reshape(_kernel_shape(p) if p.wanted == KERNEL else _volume(result.shape))
    operands = [made, *_operands(p, None, None)]
    mended, _ = extension.call(
        "mend_conv",
        [jax.ShapeDtypeStruct(made.shape, made.dtype), extension.scratch(FLAG_BYTES)],
        *sharding.vary_like(operands, operands),
        in_place=True,
        **_attributes(p, by_source=by_source),
    )
    return sharding.vary_like([mended], operands)[0].reshape(result.shape)
