"""The pools in plain `jnp`.

The maximum's derivatives start from its winners, as the kernels' do. JAX's own derivative of
`reduce_window` lets padding and later NaNs win, takes no dilation, and is a scatter, which XLA
cannot always compile in its deterministic mode. Here both directions are gathers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks, fusion, sharding
from jax_ops._src.core.op import Arrays
from jax_ops._src.pool.options import Pool

MOST_UNROLLED = 32  # Steps over a window's taps. More become a loop, whose program does not grow.
# XLA gives a window to one thread. A reduction has a block for it, which so few taps leave idle.
SHORT_SUM = 64

Read = Callable[[jax.Array], jax.Array]  # Gives the source's values at one link of each target.
Step = Callable[[jax.Array, Read, jax.Array, jax.Array], jax.Array]


def _along(pool: Pool, a: int, values: jax.Array) -> jax.Array:
    """Values for spatial axis `a`, in a shape that broadcasts against an image."""
    return jnp.expand_dims(
        values, [i for i in range(len(pool.image) + 2) if i != pool.spatial_axes[a]]
    )


def _reduce_windows(pool: Pool, x: jax.Array, start: float, function: Callable) -> jax.Array:
    window, start_value = pool.window, np.array(start, x.dtype)
    short = function is lax.add and not checks.exceeds(window.taps, SHORT_SUM)
    if pool.reduction and not short:
        y = lax.reduce(x, start_value, function, pool.spatial_axes)
        return jnp.expand_dims(y, pool.spatial_axes)
    axes = zip(pool.image, pool.positions, window.stride, window.span, window.padding, strict=True)
    edges = [(low, (count - 1) * s + span - low - n) for n, count, s, span, (low, _) in axes]
    # With symbolic sizes the edge may be negative: the result's size then simplifies to `count`.
    edges = [(low, max(high, 0) if isinstance(high, int) else high) for low, high in edges]
    size, stride, dilation = (
        pool.layout(1, values, 1) for values in (window.size, window.stride, window.dilation)
    )
    padding = pool.layout((0, 0), tuple(edges), (0, 0))
    return lax.reduce_window(x, start_value, function, size, stride, padding, None, dilation)


def _link(pool: Pool, a: int, backward: bool, i: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Along axis `a`, each target's `i`th link: its place in the source, its tap, and if it exists.

    Forward the targets are the windows, and backward the pixels.
    """
    w = pool.window
    stride, dilation, low = w.stride[a], w.dilation[a], w.padding[a][0]
    if not backward:
        pixel = jnp.arange(pool.positions[a], dtype="int32") * stride - low + i * dilation
        return pixel, jnp.full(pixel.shape, i, "int32"), (pixel >= 0) & (pixel < pool.image[a])
    place = jnp.arange(pool.image[a], dtype="int32") + low
    tap = place % stride + i * stride if dilation == 1 else jnp.full(place.shape, i, "int32")
    position, rest = jnp.divmod(place - tap * dilation, stride)
    inside = (position >= 0) & (position < pool.positions[a])
    return position, tap, inside & (rest == 0) & (tap >= 0) & (tap < w.size[a])


def _over_links(pool: Pool, backward: bool, step: Step, start: jax.Array) -> jax.Array:
    """Folds `step(value, read, tap, exists)` over the links of each target, from the last one."""
    w = pool.window
    if 0 in pool.image:
        return start
    axes = zip(w.size, w.stride, w.dilation, strict=True)
    counts = [-(-k // s) if backward and d == 1 else k for k, s, d in axes]
    total = math.prod(counts)

    def body(done: Any, value: jax.Array) -> jax.Array:
        places, tap, exists = [], jnp.int32(0), jnp.bool(True)
        for a, count in enumerate(counts):
            i = (total - 1 - done) // math.prod(counts[a + 1 :]) % count
            place, own, inside = _link(pool, a, backward, i)
            places.append(place)
            tap, exists = tap * w.size[a] + _along(pool, a, own), exists & _along(pool, a, inside)
        return step(value, functools.partial(_read, pool, places), tap, exists)

    if total > MOST_UNROLLED:
        return lax.fori_loop(np.int32(0), np.int32(total), body, start)
    return functools.reduce(lambda value, done: body(done, value), range(total), start)


def _read(pool: Pool, places: Sequence[jax.Array], array: jax.Array) -> jax.Array:
    if all(array.shape[a] == 1 for a in pool.spatial_axes):
        return array  # It broadcasts.
    grid = jnp.stack(jnp.meshgrid(*places, indexing="ij"), -1)
    axes = pool.spatial_axes
    others = tuple(a for a in range(array.ndim) if a not in axes)
    numbers = lax.GatherDimensionNumbers(others, axes, axes)
    return lax.gather(
        array, grid, numbers, pool.resized(array.shape, (1,) * len(axes)), mode="clip"
    )


def _zeros(pool: Pool, spatial: tuple[int, ...], dtype: Any, *like: jax.Array) -> jax.Array:
    return sharding.vary_like([jnp.zeros(pool.resized(like[0].shape, spatial), dtype)], like)[0]


def _keys(x: jax.Array) -> jax.Array:
    """Integers that are equal for equal numbers, and for all NaNs.

    A tap then takes one comparison. On a CPU, XLA stores a gather that has two readers.
    """
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(jnp.isnan(x), -1, jnp.where(x == 0, 0, bits))


def _ranks(x: jax.Array) -> jax.Array:
    """Integers in the numbers' order, NaN last. On a GPU, `argmax` picks any of several NaNs."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    most = bits.dtype.type(jnp.iinfo(bits.dtype).max)
    return jnp.where(jnp.isnan(x), most, jnp.where(bits < 0, -(bits & most), bits))


def _winners(pool: Pool, x: jax.Array, y: jax.Array) -> jax.Array:
    """Where a window holds padding alone, its first tap, which is no pixel's."""
    if pool.reduction:
        flat = _ranks(x).reshape(pool.resized(x.shape, (pool.window.taps,)))
        return (
            lax.argmax(flat, pool.spatial_axes[0], np.int32)
            .astype(pool.winner_dtype)
            .reshape(y.shape)
        )

    pixels, best = _keys(x), _keys(y)

    def step(winner: jax.Array, read: Read, tap: jax.Array, exists: jax.Array) -> jax.Array:
        return jnp.where(exists & (read(pixels) == best), tap.astype(winner.dtype), winner)

    return _over_links(pool, False, step, _zeros(pool, pool.positions, pool.winner_dtype, x))


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """On a CPU, XLA hands `lax.max` in or before a reduction to a library that drops NaN."""
    return lax.select((a > b) | (a != a), a, b)


def _by_slices(pool: Pool, larger: Callable, x: jax.Array) -> jax.Array:
    w = pool.window
    for a, axis in reversed(list(enumerate(pool.spatial_axes))):
        length = (pool.positions[a] - 1) * w.stride[a] + 1
        starts = range(0, w.span[a], w.dilation[a])
        taps = [lax.slice_in_dim(x, i, i + length, w.stride[a], axis) for i in starts]
        x = functools.reduce(larger, taps)
    return x


def largest(pool: Pool, x: jax.Array) -> jax.Array:
    if (
        pool.reduction
        or not pool.is_inside
        or 0 in pool.positions
        or pool.window.taps > MOST_UNROLLED
    ):
        return _reduce_windows(pool, x, -np.inf, _larger)
    # For some numbers of channels, XLA's loop over a window is slower than slices.
    on_cpu, elsewhere = (functools.partial(_by_slices, pool, f) for f in (_larger, lax.max))
    return lax.platform_dependent(x, cpu=on_cpu, default=elsewhere)


def maximum(options: Pool, x: jax.Array) -> Arrays:
    """The result, and each pass's winners."""
    winners = []
    for pool in options.passes:
        y = largest(pool, x)
        winners.append(_winners(pool, x, y))
        x = y
    return x, *winners


def _at_winners(pool: Pool, winners: jax.Array, tangent: jax.Array) -> jax.Array:
    def step(value: jax.Array, read: Read, tap: jax.Array, exists: jax.Array) -> jax.Array:
        return jnp.where(exists & (winners.astype("int32") == tap), read(tangent), value)

    start = _zeros(pool, pool.positions, tangent.dtype, tangent, winners)
    return _over_links(pool, False, step, start)


def _to_winners(pool: Pool, winners: jax.Array, cotangent: jax.Array) -> jax.Array:
    def step(total: jax.Array, read: Read, tap: jax.Array, exists: jax.Array) -> jax.Array:
        return total + jnp.where(
            exists & (read(winners).astype("int32") == tap), read(cotangent), 0
        )

    start = _zeros(pool, pool.image, cotangent.dtype, cotangent, winners)
    return _over_links(pool, True, step, start)


def _stored(options: Pool, source: jax.Array) -> jax.Array:
    """XLA would otherwise compute one pass again for each tap of the next."""
    return fusion.materialize(source) if options.separable else source


def maximum_tangent(options: Pool, *args: jax.Array) -> Arrays:
    *winners, tangent = args
    wide = tangent.astype(checks.compute_dtype(tangent))  # For the sums of its transpose.
    for pool, taps in zip(options.passes, winners, strict=True):
        wide = _at_winners(pool, taps, _stored(options, wide))
    return (wide.astype(tangent.dtype),)


def maximum_pullback(options: Pool, *args: jax.Array) -> Arrays:
    *winners, cotangent = args
    wide = cotangent.astype(checks.compute_dtype(cotangent))
    for pool, taps in zip(options.passes[::-1], winners[::-1], strict=True):
        wide = _to_winners(pool, taps, _stored(options, wide))
    return (wide.astype(cotangent.dtype),)


def _divisors(pool: Pool, dtype: np.dtype) -> jax.Array:
    w, product = pool.window, jnp.int32(1)
    if pool.is_inside:
        return jnp.asarray(w.taps, dtype)
    for a, (n, (low, high)) in enumerate(zip(pool.image, w.padding, strict=True)):
        begin, end = (-low, n + high) if pool.count_include_pad else (0, n)
        start = jnp.arange(pool.positions[a], dtype="int32") * w.stride[a] - low
        counted = jnp.minimum(end - start, w.size[a]) - jnp.maximum(begin - start, 0)
        product *= _along(pool, a, jnp.maximum(counted, 1))
    return product.astype(dtype)


def _sum_tiles(pool: Pool, x: jax.Array) -> jax.Array:
    for a, axis in reversed(list(enumerate(pool.spatial_axes))):
        split = pool.positions[a], pool.window.size[a]
        x = x.reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :]).sum(axis + 1)
    return x


def average(options: Pool, x: jax.Array) -> Arrays:
    y = x.astype(checks.compute_dtype(x))
    if options.is_tiling and not options.reduction and options.window.taps > SHORT_SUM:
        y = _sum_tiles(options, y)
    else:
        for pool in options.passes:
            y = _reduce_windows(pool, y, 0, lax.add)
    return ((y / _divisors(options, y.dtype)).astype(x.dtype),)


def _spread(pool: Pool, cotangent: jax.Array) -> jax.Array:
    """Gives each pixel of a tiling its share. JAX would sum a window of mostly zeros for it.

    Alone, a broadcast of 32-bit words is almost twice as fast in a half type. But XLA cannot fuse
    that one into its reader, which in a model saves the whole pass.
    """
    wide = cotangent.astype(checks.compute_dtype(cotangent))
    shares = (wide / _divisors(pool, wide.dtype)).astype(cotangent.dtype)
    tiles = tuple(n for pair in zip(pool.positions, pool.window.size, strict=True) for n in pair)
    taps = [axis + a + 1 for a, axis in enumerate(pool.spatial_axes)]
    tiled = jnp.broadcast_to(jnp.expand_dims(shares, taps), pool.resized(shares.shape, tiles))
    return tiled.reshape(pool.resized(shares.shape, pool.image))


def average_adjoint(options: Pool, cotangent: jax.Array) -> Arrays:
    if options.is_tiling:
        return (_spread(options, cotangent),)
    image = _zeros(options, options.image, cotangent.dtype, cotangent)
    return jax.vjp(functools.partial(average, options), image)[1]((cotangent,))
