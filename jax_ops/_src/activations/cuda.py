"""The calls of the activation kernels. Each handler runs backward if it is given a cotangent."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.activations.options import Activation, Normalization
from jax_ops._src.core import extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of
from jax_ops._src.rows import kernels as row_kernels

VmapSizes = Sequence[int | None]


THREADS = 256
DEPTH, BACKWARD_DEPTH = 16, 32  # Rows that a thread goes through, for one load of its channels.
LONG_PLANE = 8192  # From here on a plane has its own blocks.
MAX_PERIOD = 2**26  # With a pack, a period makes a row of less than 2**30 values.


def _type(shape: Sequence[int], dtype: Any, wanted: Any = True) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape if wanted else (0,), dtype)


def _formula(options: Activation) -> dict[str, Any]:
    return {"formula": options.name, "alpha": np.float64(options.alpha)}


def _elementwise(
    options: Activation, args: Arrays, cotangent: Arrays, wanted: Sequence[bool]
) -> Arrays:
    vmap_size, a = vmap_size_of((*args, *cotangent)), args[0]
    shape = dense = (1, 1, vmap_size * math.prod(a.shape[1:]))
    if options.axis is not None:
        outer, length, inner = row_kernels.three_axes(
            a.shape, vmap_size, options.axis, options.axis + 1
        )
        shape, dense = (outer, 2, length // 2 * inner), (outer, 1, length // 2 * inner)
    absent = jnp.zeros(0, a.dtype)
    types = [_type(shape if cotangent else dense, a.dtype, w) for w in (*wanted, False)[:2]]
    if 0 in shape:
        return [jnp.zeros(t.shape, t.dtype) for t in types]
    operands = [*(fold(array, vmap_size, shape) for array in args), absent][:2]
    operands.append(fold(cotangent[0], vmap_size, dense) if cotangent else absent)
    return extension.call("activation", types, *operands, **_formula(options))


def elementwise(options: Activation, vmap_sizes: VmapSizes, *args: jax.Array) -> Arrays:
    shape = [n // 2 if a == options.axis else n for a, n in enumerate(args[0].shape[1:])]
    return (_elementwise(options, args, (), [True])[0].reshape(*vmap_sizes, *shape),)


def elementwise_backward(options: Activation, wanted: VmapSizes, *args: jax.Array) -> Arrays:
    results = _elementwise(options, args[:-1], args[-1:], [n is not None for n in wanted])
    triples = zip(results, wanted, args, strict=False)
    return tuple(unfold(r, vmap_size_of(args), n, a) for r, n, a in triples if n is not None)


class _Tile(NamedTuple):
    """The fields of `ScaleBiasTile` in ffi/activations/activations.h."""

    row: int
    width: int
    height: int
    depth: int

    @classmethod
    def of(cls, size: Any, period: int, pack: int, depth: int) -> "_Tile":
        row = math.lcm(period, pack)
        # Any tile gives the right result, so a symbolic size gets a guess.
        rows = -(-size // row) if isinstance(size, int) else 1024
        # Short columns leave the threads to a wider block. Long ones share it, and their sums.
        most = max(32, THREADS >> (-(-rows // depth) - 1).bit_length())
        width = min(row // pack, THREADS) if row // pack < 2 * most else most
        return cls(row, width, THREADS // width, depth)

    def bands(self, size: Any, pack: int) -> Any:
        spare = (size % pack + pack - 1) // pack * pack  # A pack, unless the size is whole ones.
        return (size + spare - 1) // (self.row * self.height * self.depth) + 1


def _scale_bias(options: Activation, args: Arrays, result: bool, sums: bool) -> Arrays:
    """The result or x's gradient, and those of scale and bias as (2, vmap_size, channels)."""
    assert options.axis is not None
    (x, scale, bias, *cotangent), vmap_size = args, vmap_size_of(args)
    outer, channels, inner = row_kernels.three_axes(x.shape, 1, options.axis, options.axis + 1)
    if 0 in (vmap_size, outer, channels, inner):
        parts = jnp.zeros((2, vmap_size, channels), scale.dtype)
        return jnp.zeros((vmap_size, *x.shape[1:]), x.dtype), parts

    # The kernel takes arrays whose parameters repeat: each long plane, or else all of x.
    planes = not isinstance(inner, int) or inner >= LONG_PLANE or channels * inner > MAX_PERIOD
    copies, repeats = (outer, 1) if planes else (1, inner)
    count, period = (vmap_size * outer * channels, 1) if planes else (vmap_size, channels * inner)
    size, pack = inner if planes else outer * period, 16 // x.dtype.itemsize
    tile = _Tile.of(size, period, pack, BACKWARD_DEPTH if cotangent else DEPTH)
    bands, tiled = tile.bands(size, pack), (vmap_size, copies, channels, repeats)
    y, parts = extension.call(
        "scale_bias_activation",
        [
            _type((count, size), x.dtype, result),
            _type((count if sums else 0, bands, 2, tile.row), scale.dtype),
        ],
        fold(x, vmap_size, (count, size)),
        *(
            jnp.broadcast_to(p[:, None, :, None], tiled).reshape(count, period)
            for p in (scale, bias)
        ),
        fold(cotangent[0], vmap_size, (count, size)) if cotangent else jnp.zeros(0, x.dtype),
        tile={field: np.int32(value) for field, value in tile._asdict().items()},
        **_formula(options),
    )
    if sums:
        parts = parts.reshape(count, bands, 2, tile.row // period, period).sum((1, 3))
        parts = jnp.moveaxis(parts, 1, 0).reshape(2, *tiled).sum((2, 4))
    return y, parts


def scale_bias(options: Activation, vmap_sizes: VmapSizes, *args: jax.Array) -> Arrays:
    return (_scale_bias(options, args, True, False)[0].reshape(*vmap_sizes, *args[0].shape[1:]),)


def scale_bias_backward(options: Activation, wanted: VmapSizes, *args: jax.Array) -> Arrays:
    flags = [n is not None for n in wanted]
    d_x, sums = _scale_bias(options, args, flags[0], any(flags[1:]))
    return tuple(
        unfold(sums[i - 1] if i else d_x, vmap_size_of(args), wanted[i], args[i])
        for i in range(3)
        if flags[i]
    )


def normalize(options: Normalization, vmap_sizes: VmapSizes, *args: jax.Array) -> Arrays:
    """The result, or given a cotangent too, the gradient."""
    flags = {name: getattr(options, name) for name in ("softmax", "subtract_max", "darknet")}
    axes = options.axis, options.axis + 1
    return (row_kernels.map_rows("normalize_channels", *axes, vmap_sizes[0], args, options=flags),)
