"""Region pooling in plain `jnp`.

Boxes go through in chunks, and a chunk loops over its samples for as long as any of its bins has
one. So the memory is that of the result and the maps, however large the boxes are. JAX cannot
reverse such a loop, so each mode has a transpose of its own. That of the maximum finds its winners
again, chunk by chunk. With very few samples a bin, the forward pass needs neither loop: it is one
expression, which XLA fuses.

Every array starts with an axis of images, which is a batch axis of each gather, so that XLA can
shard it. A flat list of boxes counts as one image.

On a CPU, much of the forward time goes into finding the samples that lie on the map, which plain
code assumes all do.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.fusion import materialize
from jax_ops._src.roi import chunks
from jax_ops._src.roi.linear import linear
from jax_ops._src.roi.options import Channels, Options

FEW_SAMPLES = 4  # With no more along an axis, boxes take about the same time.
UNROLLED_SAMPLES = 2  # More along each axis would compile slowly as one expression.


class Sample(NamedTuple):
    """One sample of each bin, or of each of its channels."""

    y: jax.Array
    x: jax.Array
    held: jax.Array  # Which have such a sample.
    in_place: bool = False  # Whether to read maps whose bins lie inside their channels as they are.


class Boxes(NamedTuple):
    """Boxes on a table of shape (images, pixels of all maps, bins or 1, outputs)."""

    down: jax.Array  # (images, boxes, rows, 4)
    across: jax.Array  # (images, boxes, columns, 4)
    maps: jax.Array  # (images, boxes, 3): its map's first pixel in the table, height and width.

    def field(self, index: int) -> tuple[jax.Array, jax.Array]:
        """One number of the spans, for both axes. Each broadcasts to the result."""
        return self.down[..., :, None, index, None], self.across[..., None, :, index, None]

    def result_like(self, table: jax.Array, fill: float, dtype: Any = None) -> jax.Array:
        shape = (*self.down.shape[:3], self.across.shape[2], table.shape[-1])
        return jnp.full_like(table, fill, dtype or self.down.dtype, shape=shape)

    def position(self, axis: int, s: Any) -> jax.Array:
        first, step = self.field(0)[axis], self.field(1)[axis]
        last = (self.maps[..., None, None, None, 1 + axis] - 1).astype(first.dtype)
        return jnp.clip(first + step * s, 0, last)

    def corners(self, at: Sample) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """The four pixels of each sample, and its two fractions."""
        origin, height, width = (self.maps[..., None, None, None, n] for n in range(3))
        top, left = at.y.astype(jnp.int32), at.x.astype(jnp.int32)
        rows = top, jnp.minimum(top + 1, height - 1)
        columns = left, jnp.minimum(left + 1, width - 1)
        pixels = [origin + i * width + j for i, j in itertools.product(rows, columns)]
        return pixels, at.y - top.astype(at.y.dtype), at.x - left.astype(at.x.dtype)

    def grid(self) -> tuple[jax.Array, jax.Array]:
        """For each box, the most rows and columns of samples that one of its bins has."""
        down, across = self.field(2)
        return down.max(2, keepdims=True), across.max(3, keepdims=True)

    def loop(self, body: Callable[[Sample, jax.Array, Any], Any], state: Any) -> Any:
        """Runs `state = body(sample, its row, state)` on each box's samples, row by row.

        Positions reach the body through memory. Else XLA computes one for the pixel and again for
        the fraction, and if only one fuses its multiply-add, they may be a whole pixel apart.
        """
        (down, across), (rows, columns) = self.field(2), self.grid()

        def at(i: jax.Array, j: jax.Array, state: Any) -> tuple:
            return i, j, self.position(0, i), self.position(1, j), state

        def step(carry: tuple) -> tuple:
            i, j, y, x, state = carry
            state = body(Sample(y, x, (i < down) & (j < across)), i, state)
            wraps = j + 1 >= columns
            return at(jnp.where(wraps, i + 1, i), jnp.where(wraps, 0, j + 1), state)

        start = at(jnp.zeros_like(rows), jnp.zeros_like(rows), state)
        return lax.while_loop(lambda c: ((c[0] < rows) & (columns > 0)).any(), step, start)[-1]

    def unrolled(
        self, body: Callable[[Sample, Any, Any], Any], state: Any, *, options: Options
    ) -> Any:
        """The same without a loop, for very few samples."""
        (down, across), limit = self.field(2), options.sample_limit
        in_place = options.mapping == Channels.BINS_INSIDE
        ys, xs = (
            materialize(jnp.stack([self.position(axis, s) for s in range(limit)]))
            for axis in range(2)
        )
        for i, j in itertools.product(range(limit), repeat=2):
            state = body(Sample(ys[i], xs[j], (i < down) & (j < across), in_place), i, state)
        return state


def _index(table: jax.Array, pixel: jax.Array) -> tuple:
    """Rows of one image's table, or single values where each channel has a pixel of its own."""
    _, bins, outputs = table.shape
    own = 0 if bins == 1 else jnp.arange(bins, dtype=jnp.int32).reshape(pixel.shape[1:3])
    if pixel.shape[-1] == 1:
        return pixel[..., 0], own
    return pixel, jnp.expand_dims(own, -1), jnp.arange(outputs, dtype=jnp.int32)


def _read(table: jax.Array, boxes: Boxes, at: Sample, absent: float = 0) -> jax.Array:
    """The samples' values, and `absent` where there is none."""

    @jax.vmap
    def get(own: jax.Array, pixel: jax.Array) -> jax.Array:
        index = _index(own, pixel)
        if at.in_place:  # Undoes the transpose that made the table, so XLA need not copy the map.
            own, index = own.swapaxes(1, 2), (index[0], slice(None), index[1])
        return own.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    pixels, down, across = boxes.corners(at)
    a, b, c, d = (get(table, pixel).astype(down.dtype) for pixel in pixels)
    top, bottom = a + (b - a) * across, c + (d - c) * across
    return jnp.where(at.held, top + (bottom - top) * down, absent)


def _write(table: jax.Array, boxes: Boxes, at: Sample, cotangent: jax.Array) -> jax.Array:
    """Adds the transpose of `_read`."""
    add = jax.vmap(lambda own, p, term: own.at[_index(own, p)].add(term, mode="promise_in_bounds"))
    pixels, down, across = boxes.corners(at)
    weights = itertools.product((1 - down, down), (1 - across, across))
    for pixel, (v, h) in zip(pixels, weights, strict=True):
        table = add(table, pixel, jnp.where(at.held, cotangent * (v * h), 0))
    return table


def _over_samples(boxes: Boxes, sums: jax.Array) -> jax.Array:
    down, across = map(jnp.nan_to_num, boxes.field(3))
    return sums * down * across


def _mean(boxes: Boxes, table: jax.Array, loop: Callable = Boxes.loop) -> jax.Array:
    zeros = boxes.result_like(table, 0)
    return _over_samples(boxes, loop(boxes, lambda at, _, s: s + _read(table, boxes, at), zeros))


def _mean_transposed(boxes: Boxes, cotangent: jax.Array, gradient: jax.Array) -> jax.Array:
    share = _over_samples(boxes, cotangent)
    return boxes.loop(lambda at, _, gradient: _write(gradient, boxes, at, share), gradient)


def _stands(boxes: Boxes, best: jax.Array) -> jax.Array:
    """Whether a bin has samples on the map, and none off it whose 0 exceeds their `best`."""
    (down, across), (above, beside) = boxes.field(2), boxes.field(3)
    return (down > 0) & (across > 0) & ~((best < 0) & (above + beside > 0))


def _largest(boxes: Boxes, table: jax.Array, loop: Callable = Boxes.loop) -> jax.Array:
    def compare(at: Sample, _: Any, best: jax.Array) -> jax.Array:
        return jnp.maximum(best, _read(table, boxes, at, -jnp.inf))

    best = loop(boxes, compare, boxes.result_like(table, -jnp.inf))
    return jnp.where(_stands(boxes, best), best, 0)


def _winners(boxes: Boxes, table: jax.Array) -> Sample:
    """For each bin and channel, the sample on the map that has the largest value."""

    def compare(at: Sample, row: jax.Array, state: tuple) -> tuple:
        value, best = _read(table, boxes, at), state[0]
        wins = at.held & ~(value <= best) & ~jnp.isnan(best)
        pairs = zip((value, at.y, at.x, row > 0), state, strict=True)
        return tuple(jnp.where(wins, new, old) for new, old in pairs)

    lowest, no = boxes.result_like(table, -jnp.inf), boxes.result_like(table, False, bool)
    first = (jnp.zeros_like(lowest) + boxes.position(axis, 0) for axis in range(2))
    best, y, x, lower = boxes.loop(compare, (lowest, *first, no))
    # A sample off the map has the value 0, and wins a tie if it comes first.
    above, beside = boxes.field(3)
    earlier = (above % 2 == 1) | (beside % 2 == 1) | ((beside > 0) & lower)
    return Sample(y, x, _stands(boxes, best) & ~((best == 0) & earlier))


def _at_winners(boxes: Boxes, tangent: jax.Array, table: jax.Array) -> jax.Array:
    return _read(tangent, boxes, _winners(boxes, table))


def _at_winners_transposed(
    boxes: Boxes, cotangent: jax.Array, gradient: jax.Array, table: jax.Array
) -> jax.Array:
    return _write(gradient, boxes, _winners(boxes, table), cotangent)


def _take(array: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda own, index: own.at[index].get(mode="promise_in_bounds"))(array, places)


def _has_at_most(options: Options, samples: int) -> bool:
    return isinstance(options.sample_limit, int) and options.sample_limit <= samples


def _for_each_chunk(
    options: Options, boxes: Boxes, elements: int, visit: Callable, state: Any
) -> Any:
    """Runs `state = visit(state, chunk, its places among the boxes)`."""

    def of_places(state: Any, places: jax.Array, active: jax.Array) -> Any:
        down, across, maps = (_take(array, places) for array in boxes)
        # Without rows of samples a box gives zeros, and no gradient.
        return visit(
            state, Boxes(jnp.where(active[..., None, None], down, 0), across, maps), places
        )

    samples = jnp.multiply(*boxes.grid()).reshape(boxes.maps.shape[:2])
    even = _has_at_most(options, FEW_SAMPLES)
    return chunks.for_each(samples, elements, even, of_places, state)


def _pooled(
    function: Callable, options: Options, table: jax.Array, *constants: jax.Array
) -> jax.Array:
    """`function(chunk, table, *others)` of all chunks. The constants are `Boxes`, then others."""
    boxes, others = Boxes(*constants[:3]), constants[3:]
    result = boxes.result_like(table, 0)
    elements = math.prod(result.shape[2:])
    if not chunks.are_needed(result.shape[1], elements):
        return function(boxes, table, *others)
    add = jax.vmap(lambda own, index, part: own.at[index].add(part, mode="promise_in_bounds"))

    def visit(result: jax.Array, chunk: Boxes, places: jax.Array) -> jax.Array:
        return add(result, places, function(chunk, table, *others))

    return _for_each_chunk(options, boxes, elements, visit, result)


def _spread(
    function: Callable, options: Options, shape: tuple, cotangent: jax.Array, *constants: jax.Array
) -> jax.Array:
    """The transpose of `_pooled`, from `function(chunk, its cotangent, gradient, *others)`."""
    boxes, others = Boxes(*constants[:3]), constants[3:]
    gradient = jnp.zeros_like(cotangent, shape=(cotangent.shape[0], *shape))
    elements = math.prod(cotangent.shape[2:])
    if not chunks.are_needed(cotangent.shape[1], elements):
        return function(boxes, cotangent, gradient, *others)

    def visit(gradient: jax.Array, chunk: Boxes, places: jax.Array) -> jax.Array:
        return function(chunk, _take(cotangent, places), gradient, *others)

    return _for_each_chunk(options, boxes, elements, visit, gradient)


def _forward(
    function: Callable, options: Options, table: jax.Array, *boxes: jax.Array
) -> jax.Array:
    if not _has_at_most(options, UNROLLED_SAMPLES):
        return _pooled(function, options, table, *boxes)
    return function(Boxes(*boxes), table, functools.partial(Boxes.unrolled, options=options))


def _linear(
    function: Callable,
    transpose: Callable,
    options: Options,
    table: jax.Array,
    *constants: jax.Array,
) -> jax.Array:
    spread = functools.partial(_spread, transpose, options, table.shape[1:])
    return linear(function, spread, table, *constants)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max(options: Options, table: jax.Array, boxes: Boxes) -> jax.Array:
    return _forward(_largest, options, table, *boxes)


@_max.defjvp
def _max_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    table, boxes = lax.stop_gradient(primals)
    read = functools.partial(_pooled, _at_winners, options)
    tangent = _linear(read, _at_winners_transposed, options, tangents[0], *boxes, table)
    return _max(options, *primals), tangent


def _table(options: Options, maps: list[jax.Array]) -> jax.Array:
    rows = [m.reshape(m.shape[0], math.prod(m.shape[1:-1]), m.shape[-1]) for m in maps]
    table, bins = jnp.concatenate(rows, 1), math.prod(options.bins) if options.mapping else 1
    *pixels, channels = table.shape
    if options.mapping == Channels.BINS_INSIDE:
        return table.reshape(*pixels, channels // bins, bins).swapaxes(2, 3)
    return table.reshape(*pixels, bins, channels // bins)


def _pool(
    options: Options, maps: list[jax.Array], spans: jax.Array, sources: jax.Array
) -> jax.Array:
    """For maps `(images, N, H, W, C)`, where a box's source names one of the `N`."""
    table, rows = _table(options, maps), options.bins[0]
    image, level = jnp.unstack(sources, axis=-1)

    def of_level(values: Any) -> jax.Array:
        return lax.select_n(level, *(jnp.zeros_like(level) + jnp.int32(value) for value in values))

    height, width = (of_level([m.shape[axis] for m in maps]) for axis in (2, 3))
    starts = of_level(itertools.accumulate((math.prod(m.shape[1:4]) for m in maps[:-1]), initial=0))
    boxes = Boxes(
        spans[:, :, :rows],
        spans[:, :, rows:],
        jnp.stack([starts + image * height * width, height, width], -1),
    )
    if 0 in (*level.shape, *table.shape):
        pooled = boxes.result_like(table, 0)
    elif options.max:
        pooled = _max(options, table, boxes)
    else:
        mean = functools.partial(_forward, _mean, options)
        pooled = _linear(mean, _mean_transposed, options, table, *boxes)
    return jnp.where(jnp.isnan(spans[:, :, :1, 3:, None]), jnp.nan, pooled)


def pool(options: Options, *args: jax.Array) -> tuple[jax.Array]:
    *maps, spans, sources = sharding.vary_like(args, args)
    dtype, spans = options.result_dtype(maps[0]), lax.stop_gradient(spans)
    if dtype == maps[0].dtype:  # Bytes have no gradient to sum, and are widened as they are read.
        maps = [m.astype(checks.compute_dtype(m)) for m in maps]
    maps = [m if options.channels_last else jnp.moveaxis(m, 1, -1) for m in maps]
    if options.batched:
        result = _pool(options, [m[:, None] for m in maps], spans, sources)
    else:
        result = _pool(options, [m[None] for m in maps], spans[None], sources[None])[0]
    return ((result if options.channels_last else jnp.moveaxis(result, -1, -3)).astype(dtype),)
