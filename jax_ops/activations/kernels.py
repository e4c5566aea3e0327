"""The calls of the activation kernels. Each handler runs backward if it is given a cotangent."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import extension, tiling
from jax_ops._core.groups import fold, group_count, unfold
from jax_ops._core.op import Arrays
from jax_ops.activations.options import Activation, Normalization

Groups = Sequence[int | None]

THREADS = 256
DEPTH, BACKWARD_DEPTH = 16, 32  # Rows that a thread goes through, for one load of its channels.
LONG_PLANE = 8192  # From here on a plane has its own blocks.
MAX_PERIOD = 2**26  # With a pack, a period makes a row of less than 2**30 values.


def _type(shape: Sequence[int], dtype: Any, wanted: Any = True) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape if wanted else (0,), dtype)


def _elementwise(
    options: Activation, args: Arrays, cotangent: Arrays, wanted: Sequence[bool]
) -> Arrays:
    groups, a = group_count((*args, *cotangent)), args[0]
    shape = dense = (1, 1, groups * math.prod(a.shape[1:]))
    if options.axis is not None:
        outer, length, inner = tiling.three_axes(a.shape, groups, options.axis, options.axis + 1)
        shape, dense = (outer, 2, length // 2 * inner), (outer, 1, length // 2 * inner)
    absent = jnp.zeros(0, a.dtype)
    types = [_type(shape if cotangent else dense, a.dtype, w) for w in (*wanted, False)[:2]]
    if 0 in shape:
        return [jnp.zeros(t.shape, t.dtype) for t in types]
    operands = [*(fold(array, groups, shape) for array in args), absent][:2]
    operands.append(fold(cotangent[0], groups, dense) if cotangent else absent)
    return extension.call("activation", types, *operands, formula=options.name)


def elementwise(options: Activation, groups: Groups, *args: jax.Array) -> Arrays:
    shape = [n // 2 if a == options.axis else n for a, n in enumerate(args[0].shape[1:])]
    return (_elementwise(options, args, (), [True])[0].reshape(*groups, *shape),)


def elementwise_backward(options: Activation, wanted: Groups, *args: jax.Array) -> Arrays:
    results = _elementwise(options, args[:-1], args[-1:], [n is not None for n in wanted])
    triples = zip(results, wanted, args, strict=False)
    return tuple(unfold(r, group_count(args), n, a) for r, n, a in triples if n is not None)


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
    """The result or the gradient of x, and the sums for scale and bias as (2, groups, channels)."""
    assert options.axis is not None
    (x, scale, bias, *cotangent), groups = args, group_count(args)
    outer, channels, inner = tiling.three_axes(x.shape, 1, options.axis, options.axis + 1)
    if 0 in (groups, outer, channels, inner):
        parts = jnp.zeros((2, groups, channels), scale.dtype)
        return jnp.zeros((groups, *x.shape[1:]), x.dtype), parts

    # The kernel takes arrays whose parameters repeat: each long plane, or else each group.
    planes = not isinstance(inner, int) or inner >= LONG_PLANE or channels * inner > MAX_PERIOD
    copies, repeats = (outer, 1) if planes else (1, inner)
    count, period = (groups * outer * channels, 1) if planes else (groups, channels * inner)
    size, pack = inner if planes else outer * period, 16 // x.dtype.itemsize
    tile = _Tile.of(size, period, pack, BACKWARD_DEPTH if cotangent else DEPTH)
    bands, spread = tile.bands(size, pack), (groups, copies, channels, repeats)
    y, parts = extension.call(
        "scale_bias_activation",
        [
            _type((count, size), x.dtype, result),
            _type((count if sums else 0, bands, 2, tile.row), scale.dtype),
        ],
        fold(x, groups, (count, size)),
        *(
            jnp.broadcast_to(p[:, None, :, None], spread).reshape(count, period)
            for p in (scale, bias)
        ),
        fold(cotangent[0], groups, (count, size)) if cotangent else jnp.zeros(0, x.dtype),
        formula=options.name,
        tile={field: np.int32(value) for field, value in tile._asdict().items()},
    )
    if sums:
        parts = parts.reshape(count, bands, 2, tile.row // period, period).sum((1, 3))
        parts = jnp.moveaxis(parts, 1, 0).reshape(2, *spread).sum((2, 4))
    return y, parts


def scale_bias(options: Activation, groups: Groups, *args: jax.Array) -> Arrays:
    return (_scale_bias(options, args, True, False)[0].reshape(*groups, *args[0].shape[1:]),)


def scale_bias_backward(options: Activation, wanted: Groups, *args: jax.Array) -> Arrays:
    flags = [n is not None for n in wanted]
    d_x, sums = _scale_bias(options, args, flags[0], any(flags[1:]))
    return tuple(
        unfold(sums[i - 1] if i else d_x, group_count(args), wanted[i], args[i])
        for i in range(3)
        if flags[i]
    )


def normalize(options: Normalization, groups: Groups, *args: jax.Array) -> Arrays:
    """The result, or given a cotangent too, the gradient."""
    flags = {name: getattr(options, name) for name in ("softmax", "subtract_max", "darknet")}
    axes = options.axis, options.axis + 1
    return (tiling.map_rows("normalize_channels", *axes, groups[0], args, 4, options=flags),)
