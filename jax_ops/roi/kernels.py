"""The calls of the pooling kernels. They see one list of images and one list of boxes."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import checks, extension
from jax_ops._core.groups import fold, group_count
from jax_ops._core.op import Arrays
from jax_ops.roi.options import MAX_SIDE, Channels, Pooling

# Planes up to this size are faster through shared memory. On a card with less of it, the handler
# goes through them in bands.
PLANE_BYTES = 96 * 1024
LINE_BYTES = 128
LEAST_BANK = 4  # With so many neighbouring channels for a bin, reading the array itself is faster.


class Path(enum.IntEnum):
    """As in ffi/roi/roi.h."""

    GENERAL = 0
    PLANES = 1
    TILES = 2


def _path(options: Pooling, maps: Arrays, backward: bool) -> Path:
    if options.mapping == Channels.SAME:
        return Path.TILES if backward and not options.max else Path.GENERAL
    banked = options.mapping == Channels.BINS_OUTSIDE and options.outputs(maps[0]) >= LEAST_BANK
    if banked and options.channels_last and not (backward and options.deterministic):
        return Path.GENERAL
    itemsize = maps[0].dtype.itemsize
    cell = (10 if options.deterministic else max(itemsize, 4)) + itemsize * options.max
    size = math.prod(options.size(maps[0])) * (cell if backward else itemsize)
    return Path.PLANES if isinstance(size, int) and size <= PLANE_BYTES else Path.GENERAL


class _Problem:
    """One call in the kernels' form.

    Args:
      groups: The length of the group axis. Its groups become more boxes.
      apart: Whether they also become more images, or else share theirs.
    """

    def __init__(
        self, options: Pooling, path: Path, groups: int, apart: bool, *args: jax.Array
    ) -> None:
        *maps, spans, sources = args
        self.options, self.groups, self.copies = options, groups, groups if apart else 1
        outputs = options.outputs(maps[0])
        self.planar_maps = self.planar_result = not options.channels_last and path == Path.PLANES
        if path == Path.PLANES and options.mapping == Channels.BINS_INSIDE:
            # Where each of a block's results would lie in a line of its own, XLA transposes faster.
            self.planar_result |= outputs * maps[0].dtype.itemsize >= LINE_BYTES
        per_group, self.boxes = maps[0].shape[1], spans.shape[1:-2]
        self.maps = [self.to_kernel(self.folded(m, self.copies, 1), self.planar_maps) for m in maps]
        self.spans = self.folded(spans, groups, len(self.boxes))
        images, count = self.copies * per_group, self.spans.shape[0]
        if isinstance(count * images, int):
            checks.integer("the number of bins of all boxes", count * math.prod(options.bins), 0)
            checks.integer("the number of images", images, 0)

        self.sources, self.ranges = jnp.zeros(0, jnp.int32), jnp.zeros((images, 0), jnp.int32)
        if not (options.batched and self.copies == groups and len(maps) == 1):
            self.locate(sources, per_group, apart)

        # The spans keep to their limit, so for a symbolic one any bound will do.
        limit = options.sample_limit if isinstance(options.sample_limit, int) else 4 * MAX_SIDE
        self.attributes: dict[str, Any] = {
            "channels": np.int32(options.channels(maps[0])),
            "sample_limit": np.int32(limit),
            "mapping": np.int32(options.mapping),
            "path": np.int32(path),
            "max": options.max,
            "planar_maps": self.planar_maps,
            "planar_result": self.planar_result,
            "deterministic": options.deterministic,
        }
        inner = (outputs, *options.bins) if self.planar_result else (*options.bins, outputs)
        self.shape = (count, *inner)
        self.empty = 0 in (images, *self.shape)

    def locate(self, sources: jax.Array, per_group: int, apart: bool) -> None:
        """Finds each box's image and level, and each image's range of boxes."""
        images, count = self.copies * per_group, self.spans.shape[0]
        sources = jnp.broadcast_to(sources, (self.groups, *self.boxes, 2))
        image, level = jnp.moveaxis(sources, -1, 0)
        if self.options.batched:
            image = jax.lax.broadcasted_iota(jnp.int32, image.shape, 1)
        if apart:
            image += per_group * jax.lax.broadcasted_iota(jnp.int32, image.shape, 0)
        self.sources = jnp.stack([image.ravel(), level.ravel()], 1)
        if self.options.batched and self.copies == self.groups:
            ends = (
                jnp.arange(images, dtype=jnp.int32)[:, None] + jnp.arange(2, dtype=jnp.int32)[None]
            )
            self.ranges = ends * self.boxes[1]
        else:
            box, none = jnp.arange(count, dtype=jnp.int32), jnp.zeros(images, jnp.int32)
            first = (none + count).at[image.ravel()].min(box)
            self.ranges = jnp.stack([first, none.at[image.ravel()].max(box + 1)], 1)

    @staticmethod
    def folded(array: jax.Array, groups: int, rank: int) -> jax.Array:
        """With the groups and the next `rank` axes as one."""
        count = groups * math.prod(array.shape[1 : rank + 1])
        return fold(array, groups, (count, *array.shape[rank + 1 :]))

    def to_kernel(self, array: jax.Array, planar: bool) -> jax.Array:
        return jnp.moveaxis(array, -1 if self.options.channels_last else 1, 1 if planar else -1)

    def from_kernel(self, array: jax.Array, planar: bool, leading: Sequence[int]) -> jax.Array:
        array = jnp.moveaxis(array, 1 if planar else -1, -1 if self.options.channels_last else 1)
        return array.reshape(*leading, *array.shape[1:])


def forward(options: Pooling, groups: Sequence[int], *args: jax.Array) -> Arrays:
    maps = args[:-2]
    apart = any(m.shape[0] != 1 for m in maps)
    problem = _Problem(options, _path(options, maps, False), groups[0], apart, *args)
    if problem.empty:  # Without images, every box is padding or bad.
        result = jnp.broadcast_to(
            problem.spans[:, :1, 3:, None].astype(maps[0].dtype), problem.shape
        )
    else:
        (result,) = extension.call(
            "roi_forward",
            [jax.ShapeDtypeStruct(problem.shape, maps[0].dtype)],
            problem.spans,
            problem.sources,
            problem.ranges,
            *problem.maps,
            **problem.attributes,
        )
    return (problem.from_kernel(result, problem.planar_result, (*groups, *problem.boxes)),)


def _bounds(options: Pooling, spans: jax.Array) -> jax.Array:
    """For each box, the first and the last row and column that it may touch."""
    first, step, count = (spans[..., field] for field in range(3))
    # The margins are for the clamp to the map, and for rounding.
    low = jnp.where(count > 0, jnp.floor(first) - 1, 2**30)
    high = jnp.where(count > 0, jnp.ceil(first + step * (count - 1)) + 1, -1)
    axes = slice(options.bins[0]), slice(options.bins[0], None)
    ends = [end for axis in axes for end in (low[:, axis].min(1), high[:, axis].max(1))]
    return jnp.stack(ends, 1).astype(jnp.int32)


def backward(options: Pooling, wanted: Sequence[int | None], *args: jax.Array) -> Arrays:
    *inputs, cotangent = args
    maps, wanted = inputs[:-2], wanted[:-2]
    groups = group_count(args)
    apart = any(n not in (1, None) for n in (*wanted, *(m.shape[0] for m in maps)))
    path = _path(options, maps, True)
    problem = _Problem(options, path, groups, apart, *inputs)
    dtype = checks.compute_dtype(cotangent) if path == Path.GENERAL else cotangent.dtype
    types = [
        jax.ShapeDtypeStruct((0, *m.shape[1:]) if n is None else m.shape, dtype)
        for n, m in zip(wanted, problem.maps, strict=True)
    ]
    if problem.empty:
        gradients = [jnp.zeros(t.shape, t.dtype) for t in types]
    else:
        exact = options.deterministic and path == Path.GENERAL
        _, *gradients = extension.call(
            "roi_backward",
            [extension.scratch(8 * sum(t.size for t in types) if exact else 0), *types],
            problem.spans,
            problem.sources,
            problem.ranges,
            _bounds(options, problem.spans) if path == Path.TILES else jnp.zeros(0, jnp.int32),
            problem.to_kernel(
                problem.folded(cotangent, groups, len(problem.boxes)), problem.planar_result
            ),
            *(problem.maps if options.max else ()),
            **problem.attributes,
        )
    results = []
    for n, m, gradient in zip(wanted, maps, gradients, strict=True):
        if n is not None:
            copies = problem.from_kernel(
                gradient, problem.planar_maps, (problem.copies, m.shape[1])
            )
            results.append((copies if n == problem.copies else copies.sum(0)[None]).astype(m.dtype))
    return tuple(results)
