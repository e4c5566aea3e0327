"""The calls of the pooling kernels. They see one list of images and one list of boxes."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, vmap_size_of
from jax_ops._src.roi.geometry import MAX_SIDE
from jax_ops._src.roi.options import Channels, Options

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


def _path(options: Options, maps: Arrays, backward: bool) -> Path:
    if options.mapping == Channels.SAME:
        return Path.TILES if backward and not options.max else Path.GENERAL
    banked = options.mapping == Channels.BINS_OUTSIDE and options.outputs(maps[0]) >= LEAST_BANK
    if banked and options.channels_last and not (backward and options.deterministic):
        return Path.GENERAL
    itemsize = maps[0].dtype.itemsize
    cell = (10 if options.deterministic else max(itemsize, 4)) + itemsize * options.max
    size = math.prod(options.size(maps[0])) * (cell if backward else itemsize)
    return Path.PLANES if isinstance(size, int) and size <= PLANE_BYTES else Path.GENERAL


class _Launch:
    """One call in the kernels' form.

    Args:
      vmap_size: The length of the vmap axis, which becomes more boxes.
      apart: Whether it also becomes more images, or else they are shared.
    """

    def __init__(
        self, options: Options, backward: bool, vmap_size: int, apart: bool, *args: jax.Array
    ) -> None:
        *maps, spans, sources = args
        self.path = path = _path(options, maps, backward)
        self.options, self.vmap_size, self.copies = options, vmap_size, vmap_size if apart else 1
        outputs = options.outputs(maps[0])
        rgb = options.mapping == Channels.SAME and outputs == 3 and not backward
        in_place = rgb or path == Path.PLANES
        self.planar_maps = self.planar_result = not options.channels_last and in_place
        if path == Path.PLANES and options.mapping == Channels.BINS_INSIDE:
            # Where each of a block's results would lie in a line of its own, XLA transposes faster.
            self.planar_result |= outputs * maps[0].dtype.itemsize >= LINE_BYTES
        own_images, self.boxes = maps[0].shape[1], spans.shape[1:-2]
        self.maps = [self.to_kernel(self.folded(m, self.copies, 1), self.planar_maps) for m in maps]
        self.spans = self.folded(spans, vmap_size, len(self.boxes))
        images, count = self.copies * own_images, self.spans.shape[0]
        if isinstance(count * images, int):
            checks.integer("the number of bins of all boxes", count * math.prod(options.bins), 0)
            checks.integer("the number of images", images, 0)

        self.sources, self.ranges = jnp.zeros(0, jnp.int32), jnp.zeros((images, 0), jnp.int32)
        if not (options.batched and self.copies == vmap_size and len(maps) == 1):
            self.locate(sources, own_images, apart)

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

    def locate(self, sources: jax.Array, own_images: int, apart: bool) -> None:
        """Finds each box's image and level, and each image's range of boxes."""
        images, count = self.copies * own_images, self.spans.shape[0]
        sources = jnp.broadcast_to(sources, (self.vmap_size, *self.boxes, 2))
        image, level = jnp.moveaxis(sources, -1, 0)
        if self.options.batched:
            image = jax.lax.broadcasted_iota(jnp.int32, image.shape, 1)
        if apart:
            image += own_images * jax.lax.broadcasted_iota(jnp.int32, image.shape, 0)
        self.sources = jnp.stack([image.ravel(), level.ravel()], 1)
        if self.options.batched and self.copies == self.vmap_size:
            ends = (
                jnp.arange(images, dtype=jnp.int32)[:, None] + jnp.arange(2, dtype=jnp.int32)[None]
            )
            self.ranges = ends * self.boxes[1]
        else:
            box, none = jnp.arange(count, dtype=jnp.int32), jnp.zeros(images, jnp.int32)
            first = (none + count).at[image.ravel()].min(box)
            self.ranges = jnp.stack([first, none.at[image.ravel()].max(box + 1)], 1)

    @staticmethod
    def folded(array: jax.Array, vmap_size: int, rank: int) -> jax.Array:
        """With the vmap axis and the next `rank` axes as one."""
        count = vmap_size * math.prod(array.shape[1 : rank + 1])
        return fold(array, vmap_size, (count, *array.shape[rank + 1 :]))

    def to_kernel(self, array: jax.Array, planar: bool) -> jax.Array:
        return jnp.moveaxis(array, -1 if self.options.channels_last else 1, 1 if planar else -1)

    def from_kernel(self, array: jax.Array, planar: bool, leading: Sequence[int]) -> jax.Array:
        array = jnp.moveaxis(array, 1 if planar else -1, -1 if self.options.channels_last else 1)
        return array.reshape(*leading, *array.shape[1:])


def forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    maps = args[:-2]
    apart = any(m.shape[0] != 1 for m in maps)
    launch = _Launch(options, False, vmap_sizes[0], apart, *args)
    dtype = options.result_dtype(maps[0])
    if launch.empty:  # Without images, every box is padding or bad.
        result = jnp.broadcast_to(launch.spans[:, :1, 3:, None].astype(dtype), launch.shape)
    else:
        (result,) = extension.call(
            "roi_forward",
            [jax.ShapeDtypeStruct(launch.shape, dtype)],
            launch.spans,
            launch.sources,
            launch.ranges,
            *launch.maps,
            **launch.attributes,
        )
    return (launch.from_kernel(result, launch.planar_result, (*vmap_sizes, *launch.boxes)),)


def _bounds(options: Options, spans: jax.Array) -> jax.Array:
    """For each box, the first and the last row and column that it may touch."""
    first, step, count = (spans[..., field] for field in range(3))
    # The margins are for the clamp to the map, and for rounding.
    low = jnp.where(count > 0, jnp.floor(first) - 1, 2**30)
    high = jnp.where(count > 0, jnp.ceil(first + step * (count - 1)) + 1, -1)
    axes = slice(options.bins[0]), slice(options.bins[0], None)
    ends = [end for axis in axes for end in (low[:, axis].min(1), high[:, axis].max(1))]
    return jnp.stack(ends, 1).astype(jnp.int32)


def backward(options: Options, wanted: Sequence[int | None], *args: jax.Array) -> Arrays:
    *inputs, cotangent = args
    maps, wanted = inputs[:-2], wanted[:-2]
    vmap_size = vmap_size_of(args)
    apart = any(n not in (1, None) for n in (*wanted, *(m.shape[0] for m in maps)))
    launch = _Launch(options, True, vmap_size, apart, *inputs)
    path = launch.path
    dtype = checks.compute_dtype(cotangent) if path == Path.GENERAL else cotangent.dtype
    types = [
        jax.ShapeDtypeStruct((0, *m.shape[1:]) if n is None else m.shape, dtype)
        for n, m in zip(wanted, launch.maps, strict=True)
    ]
    if launch.empty:
        gradients = [jnp.zeros(t.shape, t.dtype) for t in types]
    else:
        exact = options.deterministic and path == Path.GENERAL
        _, *gradients = extension.call(
            "roi_backward",
            [extension.scratch(8 * sum(t.size for t in types) if exact else 0), *types],
            launch.spans,
            launch.sources,
            launch.ranges,
            _bounds(options, launch.spans) if path == Path.TILES else jnp.zeros(0, jnp.int32),
            launch.to_kernel(
                launch.folded(cotangent, vmap_size, len(launch.boxes)), launch.planar_result
            ),
            *(launch.maps if options.max else ()),
            **launch.attributes,
        )
    results = []
    for n, m, gradient in zip(wanted, maps, gradients, strict=True):
        if n is not None:
            copies = launch.from_kernel(gradient, launch.planar_maps, (launch.copies, m.shape[1]))
            results.append((copies if n == launch.copies else copies.sum(0)[None]).astype(m.dtype))
    return tuple(results)
