"""Region pooling in plain `jnp`.

Boxes go through in chunks, and a chunk loops over its samples for as long as any of its bins has
one. So the memory is that of the result and the maps, however large the boxes are. JAX cannot
reverse such a loop: the mean has a transpose of its own, and the maximum only finds its
winners in it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.linear import linear
from jax_ops._src.roi.geometry import Channels

if TYPE_CHECKING:
    from jax_ops._src.roi.op import Options


CHUNK_ELEMENTS = 2**20


class Sample(NamedTuple):
    """One sample of each bin."""

    y: jax.Array
    x: jax.Array
    held: jax.Array  # Which bins have so many samples.
    lower: jax.Array  # Whether it is past the first row of samples.


class Boxes(NamedTuple):
    """Boxes on a table of shape (pixels of all maps, bins or 1, outputs)."""

    down: jax.Array  # (boxes, rows, 4)
    across: jax.Array  # (boxes, columns, 4)
    maps: jax.Array  # (boxes, 3): its map's first pixel in the table, height and width.

    def field(self, index: int) -> tuple[jax.Array, jax.Array]:
        """One number of the spans, for both axes. Each broadcasts to (boxes, rows, columns, 1)."""
        return self.down[:, :, None, index, None], self.across[:, None, :, index, None]

    def position(self, axis: int, s: Any) -> jax.Array:
        first, step = self.field(0)[axis], self.field(1)[axis]
        last = (self.maps[:, None, None, None, 1 + axis] - 1).astype(first.dtype)
        return jnp.clip(first + step * jnp.asarray(s, first.dtype), 0, last)

    def corners(self, y: jax.Array, x: jax.Array) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """The four pixels of a sample of each bin, and its two fractions."""
        origin, height, width = (self.maps[:, None, None, None, n] for n in range(3))
        top, left = y.astype(jnp.int32), x.astype(jnp.int32)
        rows = top, jnp.minimum(top + 1, height - 1)
        columns = left, jnp.minimum(left + 1, width - 1)
        pixels = [origin + i * width + j for i, j in itertools.product(rows, columns)]
        return pixels, y - top.astype(y.dtype), x - left.astype(x.dtype)

    def loop(self, body: Callable[[Sample, Any], Any], state: Any) -> Any:
        """Runs `state = body(sample, state)` on each sample.

        Positions reach the body through memory. Else XLA computes one for the pixel and again for
        the fraction, and if only one fuses its multiply-add, they may be a whole pixel apart.
        """
        down, across = (count.astype(jnp.int32) for count in self.field(2))

        def row(i: Any, state: Any) -> Any:
            def column(j: Any, carry: tuple) -> tuple:
                y, x, state = carry
                state = body(Sample(y, x, (i < down) & (j < across), i > 0), state)
                return y, self.position(1, j + 1), state

            start = self.position(0, i), self.position(1, 0), state
            return lax.fori_loop(jnp.int32(0), across.max(), column, start)[2]

        return lax.fori_loop(jnp.int32(0), down.max(), row, state)


def _index(table: jax.Array, pixel: jax.Array) -> tuple:
    """Rows of the table, or single values where each output channel has a pixel of its own."""
    _, bins, outputs = table.shape
    own = 0 if bins == 1 else jnp.arange(bins, dtype=jnp.int32).reshape(pixel.shape[1:3])
    if pixel.shape[-1] == 1:
        return pixel[..., 0], own
    return pixel, jnp.expand_dims(own, -1), jnp.arange(outputs, dtype=jnp.int32)


def _sample(table: jax.Array, boxes: Boxes, y: jax.Array, x: jax.Array) -> jax.Array:
    pixels, down, across = boxes.corners(y, x)
    a, b, c, d = (table.at[_index(table, p)].get(mode="promise_in_bounds") for p in pixels)
    top, bottom = a + (b - a) * across, c + (d - c) * across
    return top + (bottom - top) * down


def _result_like(table: jax.Array, boxes: Boxes, fill: float, dtype: Any = None) -> jax.Array:
    shape = (*boxes.down.shape[:2], boxes.across.shape[1], table.shape[-1])
    return jnp.full_like(table, fill, dtype, shape=shape)


def _sums(table: jax.Array, *chunks: jax.Array) -> jax.Array:
    def of_chunk(boxes: Boxes) -> jax.Array:
        def add(at: Sample, total: jax.Array) -> jax.Array:
            return total + jnp.where(at.held, _sample(table, boxes, at.y, at.x), 0)

        return boxes.loop(add, _result_like(table, boxes, 0))

    return lax.map(of_chunk, Boxes(*chunks))


def _sums_transposed(
    shape: tuple[int, ...], cotangents: jax.Array, *chunks: jax.Array
) -> jax.Array:
    def of_chunk(table: jax.Array, inputs: tuple[jax.Array, Boxes]) -> tuple[jax.Array, None]:
        cotangent, boxes = inputs

        def add(at: Sample, table: jax.Array) -> jax.Array:
            pixels, down, across = boxes.corners(at.y, at.x)
            weights = itertools.product((1 - down, down), (1 - across, across))
            for pixel, (v, h) in zip(pixels, weights, strict=True):
                term = jnp.where(at.held, cotangent * (v * h), 0)
                table = table.at[_index(table, pixel)].add(term, mode="promise_in_bounds")
            return table

        return boxes.loop(add, table), None

    return lax.scan(
        of_chunk, jnp.zeros_like(cotangents, shape=shape), (cotangents, Boxes(*chunks))
    )[0]


def _mean(table: jax.Array, chunks: Boxes) -> jax.Array:
    sums = linear(_sums, functools.partial(_sums_transposed, table.shape), table, *chunks)
    down, across = (jnp.nan_to_num(factor) for factor in jax.vmap(lambda b: b.field(3))(chunks))
    return sums * down * across


def _max(table: jax.Array, chunks: Boxes) -> jax.Array:
    still = lax.stop_gradient(table)

    def winners(boxes: Boxes) -> tuple[jax.Array, jax.Array, jax.Array]:
        def compare(at: Sample, state: tuple) -> tuple:
            value, best = _sample(still, boxes, at.y, at.x), state[0]
            wins = at.held & ~(value <= best) & ~jnp.isnan(best)
            pairs = zip((value, at.y, at.x, at.lower), state, strict=True)
            return tuple(jnp.where(wins, new, old) for new, old in pairs)

        lowest, no = _result_like(still, boxes, -jnp.inf), _result_like(still, boxes, False, bool)
        first = (jnp.zeros_like(lowest) + boxes.position(axis, 0) for axis in range(2))
        best, y, x, lower = boxes.loop(compare, (lowest, *first, no))
        # A sample off the map has the value 0, and wins a tie if it comes first.
        (down, across), (above, beside) = boxes.field(2), boxes.field(3)
        earlier = (above % 2 == 1) | (beside % 2 == 1) | ((beside > 0) & lower)
        beaten = ((best < 0) & (above + beside > 0)) | ((best == 0) & earlier)
        return y, x, (down > 0) & (across > 0) & ~beaten

    def value(boxes: Boxes, y: jax.Array, x: jax.Array, won: jax.Array) -> jax.Array:
        return jnp.where(won, _sample(table, boxes, y, x), 0)

    return jax.vmap(value)(chunks, *lax.map(winners, chunks))


def _table(options: Options, maps: tuple[jax.Array, ...]) -> jax.Array:
    rows = [m.reshape(math.prod(m.shape[:-1]), m.shape[-1]) for m in maps]
    table, bins = jnp.concatenate(rows), math.prod(options.bins) if options.mapping else 1
    pixels, outputs = table.shape[0], table.shape[1] // bins
    if options.mapping == Channels.BINS_INSIDE:
        return table.reshape(pixels, outputs, bins).swapaxes(1, 2)
    return table.reshape(pixels, bins, outputs)


def _pool(
    options: Options, maps: tuple[jax.Array, ...], spans: jax.Array, sources: jax.Array
) -> jax.Array:
    """For maps `(N, H, W, C)` and one list of boxes."""
    table, count, rows = _table(options, maps), spans.shape[0], options.bins[0]
    shape = (count, *options.bins, table.shape[-1])
    bad = jnp.isnan(spans[:, 0, 3])[:, None, None, None]
    if 0 in (count, *table.shape):
        return jnp.where(bad, jnp.nan, jnp.zeros_like(table, shape=shape))

    image, level = sources.T

    def of_level(values: Any) -> jax.Array:
        return lax.select_n(level, *(jnp.zeros_like(level) + jnp.int32(value) for value in values))

    height, width = (of_level([m.shape[axis] for m in maps]) for axis in (1, 2))
    starts = of_level(itertools.accumulate((math.prod(m.shape[:3]) for m in maps[:-1]), initial=0))
    boxes = Boxes(
        spans[:, :rows],
        spans[:, rows:],
        jnp.stack([starts + image * height * width, height, width], 1),
    )

    most = max(CHUNK_ELEMENTS // math.prod(shape[1:]), 1)
    chunks = (count + most - 1) // most
    size = (count + chunks - 1) // chunks

    def split(array: jax.Array) -> jax.Array:
        spare = [(0, chunks * size - count)] + [(0, 0)] * (array.ndim - 1)
        # Spare boxes have no samples, on a map that exists.
        padded = jnp.pad(array, spare, "edge" if array.ndim == 2 else "constant")
        return padded.reshape(chunks, size, *array.shape[1:])

    pooled = (_max if options.max else _mean)(table, jax.tree.map(split, boxes))
    return jnp.where(bad, jnp.nan, pooled.reshape(chunks * size, *shape[1:])[:count])


def pool(options: Options, *args: jax.Array) -> tuple[jax.Array]:
    *maps, spans, sources = sharding.vary_like(args, args)
    dtype, real = maps[0].dtype, checks.compute_dtype(maps[0])
    maps = [(m if options.channels_last else jnp.moveaxis(m, 1, -1)).astype(real) for m in maps]
    spans = lax.stop_gradient(spans)
    if options.batched:
        # Under `vmap` the images are a batch axis of each gather, which XLA can shard.
        images = tuple(m[:, None] for m in maps)
        result = jax.vmap(functools.partial(_pool, options))(images, spans, sources)
    else:
        result = _pool(options, tuple(maps), spans, sources)
    return ((result if options.channels_last else jnp.moveaxis(result, -1, -3)).astype(dtype),)
