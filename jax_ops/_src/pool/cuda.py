"""The calls of the pooling kernels."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_ops._src.core import checks, extension, sharding, vmap
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.windows import MAX_RANK, three_axes
from jax_ops._src.pool.options import Pool


def _call(name: str, pool: Pool, results: Sequence[ShapeDtypeStruct], *arrays: jax.Array) -> Arrays:
    """One pass, on arrays without a vmap axis."""

    def volume(shape: tuple[int, ...]) -> tuple[int, ...]:
        return pool.resized(shape, three_axes([shape[a] for a in pool.spatial_axes]))

    # Padding may be symbolic, and attributes may not, so it goes as the shape of an empty array.
    rank = len(pool.image)
    edges = [jax.core.max_dim(n, 0) for pair in pool.window.padding for n in pair]
    found = extension.call(
        name,
        [ShapeDtypeStruct(volume(result.shape), result.dtype) for result in results],
        jnp.zeros((0, *(0, 0) * (MAX_RANK - rank), *edges), "uint8"),
        *(array.reshape(volume(array.shape)) for array in arrays),
        planar=not pool.channels_last,
        count_include_pad=pool.count_include_pad,
        **dataclasses.replace(pool.window, padding=((0, 0),) * rank).attributes(),
    )
    pairs = zip(sharding.vary_like(found, arrays), results, strict=True)
    return [array.reshape(result.shape) for array, result in pairs]


def maximum(options: Pool, vmap_sizes: Sequence[int], x: jax.Array) -> Arrays:
    y, winners, saves = x[0], [], len(vmap_sizes) > 1
    for pool in options.passes:
        shape = pool.resized(y.shape, pool.positions)
        taps = ShapeDtypeStruct(shape if saves else (0, *shape[1:]), pool.winner_dtype)
        y, winner = _call("max_pool_forward", pool, [ShapeDtypeStruct(shape, y.dtype), taps], y)
        winners.append(winner[None])
    return (y[None], *winners) if saves else (y[None],)


def _sums(
    name: str, options: Pool, backward: bool, x: jax.Array, winners: Arrays = ()
) -> jax.Array:
    """Runs passes that sum. Only the last rounds to the dtype of `x`."""
    steps = list(enumerate(options.passes))[:: -1 if backward else 1]
    dtypes = [checks.compute_dtype(x)] * (len(steps) - 1) + [x.dtype]
    for (i, pool), dtype in zip(steps, dtypes, strict=True):
        shape = pool.resized(x.shape, pool.image if backward else pool.positions)
        (x,) = _call(name, pool, [ShapeDtypeStruct(shape, dtype)], x, *winners[i : i + 1])
    return x


def maximum_backward(options: Pool, _: Sequence[int | None], *args: jax.Array) -> Arrays:
    """Takes each pass's winners, which many cotangents may share, and then the cotangent."""
    size, batch = vmap.vmap_size_of(args), args[0].shape[1]
    *winners, cotangent = (vmap.fold(a, size, (size * batch, *a.shape[2:])) for a in args)
    gradient = _sums("max_pool_backward", options, True, cotangent, winners)
    return (gradient.reshape(size, batch, *gradient.shape[1:]),)


def average(options: Pool, _: Sequence[int], x: jax.Array) -> Arrays:
    return (_sums("avg_pool_forward", options, False, x[0])[None],)


def average_adjoint(options: Pool, _: Sequence[int], cotangent: jax.Array) -> Arrays:
    return (_sums("avg_pool_backward", options, True, cotangent[0])[None],)
