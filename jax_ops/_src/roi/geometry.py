"""From boxes to spans of samples. Both implementations take these, so they agree on every count.

A span is the samples of one row or column of bins that lie on the map, as the four numbers of
`Span` in ffi/roi/roi.h: first, step, count and factor. A box has one for each row and then each
column. Its source is the two integers image and level.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.roi.options import Options

MAX_LEVELS = 8
MAX_SIDE = 2**22  # Positions and counts of samples are float32.
MAX_SCALE = 1e20  # A box within 1e15 of the origin stays finite in float32.


class Extent(NamedTuple):
    """A box along one axis, in pixels of its map."""

    start: jax.Array
    length: jax.Array
    samples: jax.Array  # Of each bin.
    size: Any  # Of the map.


def _corrected(guess: jax.Array, too_low: jax.Array, too_high: jax.Array) -> jax.Array:
    return guess + (too_low.astype(guess.dtype) - too_high.astype(guess.dtype))


def _floor_quotient(length: jax.Array, bins: int) -> jax.Array:
    """Exact, although XLA turns a division by a constant into a product."""
    guess = jnp.floor(length / bins)
    return _corrected(guess, (guess + 1) * bins <= length, guess * bins > length)


def torchvision_extent(
    low: jax.Array, high: jax.Array, bins: int, size: Any, scale: Any, ratio: int, aligned: bool
) -> Extent:
    length = (high - low) * scale
    length = length if aligned else jnp.maximum(length, 1)
    adaptive = jnp.maximum(-_floor_quotient(-length, bins), 0)
    samples = jnp.full_like(length, ratio) if ratio > 0 else adaptive
    return Extent(low * scale - 0.5 * aligned, length, samples, size)


def torchvision_limit(ratio: int, side: int) -> int:
    """Adaptive samples lie more than half a pixel apart, from -1 to the side."""
    return ratio if ratio > 0 else 2 * side + 4


def light_head_extent(centre: jax.Array, fraction: jax.Array, bins: int, side: int) -> Extent:
    size = jnp.full_like(centre, side)
    half = jnp.maximum(fraction * size, 1) / 2
    # The clip also keeps the product out of a multiply-add. If XLA fused only some copies of it,
    # the fields of a span could disagree on the number of samples.
    most = jnp.finfo(centre.dtype).max
    middle = jnp.clip(centre * size, -most, most)
    start = jnp.maximum(middle - half, 0)
    length = jnp.minimum(middle + half, size) - start
    samples = jnp.where((fraction > 0) & (length > 0), _floor_quotient(length, bins) + 1, 0)
    return Extent(start, length, samples, size)


def default_levels(
    boxes: jax.Array, exponents: Sequence[int], size: float, level: float
) -> jax.Array:
    """For each box the coarsest map whose scale is at least `2**-k`, or the finest."""
    area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    k = jnp.floor(level + jnp.log2(jnp.sqrt(jnp.maximum(area, 0)) / size) + 1e-6)
    return sum(((k >= e).astype(jnp.int32) for e in exponents[1:]), jnp.zeros_like(k, jnp.int32))


def _spans(options: Options, extent: Extent, index: jax.Array, bins: Any) -> list[jax.Array]:
    start, length, samples, size = extent
    bin_length = length / bins
    base, step = start + bin_length * index, bin_length / jnp.maximum(samples, 1)
    # A box of negative size runs backwards. Its mirror image has the same range of -1 to size.
    backwards = step < 0
    base, step = jnp.where(backwards, size - 1 - base, base), jnp.abs(step)
    divisor = jnp.maximum(step, 1e-30)

    # Samples off the map are counted and not visited. Each quotient is right to within one.
    def position(s: jax.Array) -> jax.Array:
        return base + step * (s + 0.5)

    skipped = jnp.ceil((-1 - base) / divisor - 0.5)
    skipped = _corrected(skipped, position(skipped) < -1, position(skipped - 1) >= -1)
    skipped = jnp.where(position(0 * base) >= -1, 0, jnp.clip(skipped, 1, samples))
    first = position(skipped)
    first = jnp.where(skipped > 0, jnp.clip(first, -1, step - 1), first)  # Far away it is rounded.
    fitting = jnp.floor((size - first) / divisor) + 1
    fitting = _corrected(
        fitting, first + step * fitting <= size, first + step * (fitting - 1) > size
    )
    left = jnp.minimum(samples - skipped, jnp.full_like(samples, options.sample_limit))
    fitting = jnp.where(first + step * (left - 1) <= size, left, fitting)
    count = jnp.maximum(jnp.minimum(fitting, left), 0)

    if options.max:
        factor, step = (
            (skipped > 0).astype(step.dtype) + 2 * (count < samples - skipped).astype(step.dtype),
            jnp.where(backwards, -step, step),
        )
        first = jnp.where(backwards, size - 1 - first, first)
    else:
        factor = 1 / jnp.maximum(samples, 1)
        first = jnp.where(backwards, size - 1 - (first + step * (count - 1)), first)
    return [first, step, count, factor]


def spans(
    options: Options, down: Extent, across: Extent, padding: Any, bad: jax.Array
) -> jax.Array:
    """`(*boxes, rows + columns, 4)`. A box that is padding gives zeros, and else if bad NaN."""
    rows, columns = options.bins
    place = jnp.expand_dims(jnp.arange(rows + columns), range(bad.ndim))
    is_row = place < rows
    extent = Extent(
        *(
            jnp.where(is_row, jnp.expand_dims(a, -1), jnp.expand_dims(b, -1))
            for a, b in zip(down, across, strict=True)
        )
    )
    real = extent.start.dtype
    index, bins = jnp.where(is_row, place, place - rows), jnp.where(is_row, rows, columns)
    first, step, count, factor = _spans(options, extent, index.astype(real), bins.astype(real))
    overflow = ~jnp.isfinite(down.start + down.length) | ~jnp.isfinite(across.start + across.length)
    bad = ((bad | overflow) & jnp.logical_not(padding))[..., None]
    idle = bad | jnp.expand_dims(padding, -1) | (count == 0)
    fields = [jnp.where(idle, 0, field) for field in (first, step, count)]
    return jnp.stack([*fields, checks.nan_where(bad, jnp.where(idle, 0, factor))], -1).astype(real)
