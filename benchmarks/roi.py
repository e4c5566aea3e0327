"""The region pooling workloads, and their peers."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.workload import COPY_BYTES_PER_MS, LOWERING, OURS, Pair, Workload

BINS = 7


@dataclasses.dataclass(frozen=True)
class Row:
    """Float32 maps, and boxes whose sides are log-uniform from 4% to 50% of the image."""

    name: str
    op: str
    images: int
    channels: int
    size: tuple[int, int]
    boxes: int
    ratio: int = 2
    target: Pair | None = None
    mode: str = "mean"
    axis: int = -1
    levels: int = 1
    speedup: float = 1

    @property
    def scales(self) -> list[float]:
        return [0.25 / 2**level for level in range(self.levels)]

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [
            (-(-self.size[0] >> level), -(-self.size[1] >> level)) for level in range(self.levels)
        ]


LIGHT_HEAD = Row("roi/light-head", "ps_roi_align", 8, 490, (50, 76), 1000, target=(0.10, 0.30))
R_FCN = Row("roi/r-fcn", "ps_roi_align", 2, 3969, (38, 63), 300, target=(0.06, 0.25))
MASK_RCNN = Row("roi/mask-rcnn", "roi_align", 2, 256, (200, 304), 512, target=(0.13, 0.50))
FPN = dataclasses.replace(
    MASK_RCNN, name="roi/fpn", op="multiscale_roi_align", levels=4, target=None
)


def _variant(row: Row, suffix: str, **changes: Any) -> Row:
    return dataclasses.replace(row, name=f"{row.name}-{suffix}", **changes)


def workloads() -> Iterator[Workload]:
    for row in (LIGHT_HEAD, R_FCN, MASK_RCNN):
        yield _workload(row)
        yield _workload(
            _variant(
                row, "adaptive", ratio=-1, target=(0.8, 2.5) if row is MASK_RCNN else row.target
            )
        )
        yield _workload(_variant(row, "planar", axis=1, target=None))
    for mode in ("max", "mean"):
        yield _workload(_variant(LIGHT_HEAD, mode, op="light_head_roi_align", mode=mode, ratio=-1))
    yield _workload(dataclasses.replace(FPN, speedup=3))


def nearby(rng: random.Random, index: int) -> Workload:
    def near(size: int) -> int:
        return max(round(size * rng.uniform(0.6, 1.4)), 1)

    row = (LIGHT_HEAD, R_FCN, MASK_RCNN)[index % 3]
    unit = 8 if row is MASK_RCNN else BINS**2
    row = dataclasses.replace(
        row,
        name=f"{row.name}~{index}",
        images=near(row.images),
        channels=near(row.channels // unit) * unit,
        size=(near(row.size[0]), near(row.size[1])),
        boxes=near(row.boxes),
        ratio=rng.choice((2, -1)),
        target=None,
    )
    return _workload(row)


def _arrays(row: Row, key: jax.Array) -> tuple[jax.Array, ...]:
    keys, shape = jax.random.split(key, 2 + row.levels), (row.images, row.boxes, 2)
    sides = jnp.exp(jax.random.uniform(keys[0], shape, minval=math.log(0.04), maxval=math.log(0.5)))
    starts = jax.random.uniform(keys[1], shape) * (1 - sides)
    if row.op == "light_head_roi_align":
        boxes = jnp.concatenate([starts + sides / 2, sides], -1)
    else:
        boxes = (
            jnp.concatenate([starts, starts + sides], -1)
            * jnp.array(row.size[::-1] * 2)
            / row.scales[0]
        )
    maps = [
        jax.random.normal(k, (row.images, *size, row.channels))
        for k, size in zip(keys[2:], row.sizes, strict=True)
    ]
    return *(jnp.moveaxis(m, -1, row.axis) for m in maps), boxes


def _workload(row: Row) -> Workload:
    options: dict[str, Any] = {"output_size": BINS, "mode": row.mode, "channel_axis": row.axis}
    if row.op != "light_head_roi_align":
        options["sampling_ratio"] = row.ratio
        options |= (
            {"spatial_scales": row.scales} if row.levels > 1 else {"spatial_scale": row.scales[0]}
        )

    def op(*arrays: jax.Array, **more: Any) -> jax.Array:
        maps = arrays[:-1] if row.levels > 1 else arrays[0]
        return getattr(jax_ops, row.op)(maps, arrays[-1], **options, **more)

    contenders: dict[str, Callable[..., jax.Array]] = {
        OURS: op,
        f"{OURS} deterministic": functools.partial(op, deterministic=True),
        LOWERING: functools.partial(op, implementation="xla"),
    }
    if row.ratio > 0 and row.levels == 1:
        contenders["jnp"] = functools.partial(_gather, row, False)
        contenders["jnp, one gather"] = functools.partial(_gather, row, True)
    outputs = row.channels * (BINS**2 if row.op in ("roi_align", "multiscale_roi_align") else 1)
    values = row.images * (row.boxes * outputs + row.channels * sum(map(math.prod, row.sizes)))
    details = (
        f"{row.op}, {row.images}, {row.channels}, {row.size[0]} x {row.size[1]}, {row.boxes} boxes"
    )
    return Workload(
        name=row.name,
        description=details + f", s = {row.ratio}" * (row.op != "light_head_roi_align"),
        arrays=functools.partial(_arrays, row),
        differentiate=tuple(range(row.levels)),
        contenders=contenders,
        torch_contenders={}
        if row.op == "light_head_roi_align"
        else {"torchvision": _Torchvision(row)},
        floor=(4 * values / COPY_BYTES_PER_MS, 8 * values / COPY_BYTES_PER_MS),
        target=row.target,
        speedup=row.speedup,
    )


@dataclasses.dataclass(frozen=True)
class _Torchvision:
    row: Row

    def arrange(self, tensor: Any) -> Any:
        """The same tensor, with the channels first in memory: torchvision's layout."""
        if tensor.ndim < 4 or self.row.axis == 1:
            return tensor
        return tensor.movedim(-1, -3).contiguous().movedim(-3, -1)

    def __call__(self, *tensors: Any) -> Any:
        row, (*maps, boxes) = self.row, tensors
        maps = [m.movedim(row.axis, 1) for m in maps]
        y = self.pool(maps, boxes).unflatten(0, boxes.shape[:2])
        return y if row.axis == 1 else y.movedim(2, -1)

    @functools.cached_property
    def pool(self) -> Callable[[list, Any], Any]:
        import torch
        from torchvision import ops

        row = self.row
        if row.levels > 1:
            names = [str(level) for level in range(row.levels)]
            module = ops.MultiScaleRoIAlign(names, BINS, row.ratio)
            shapes = [tuple(4 * side for side in row.size)] * row.images
            return lambda maps, boxes: module(
                dict(zip(names, maps, strict=True)), list(boxes), shapes
            )
        index = (
            torch.arange(row.images, device="cuda").repeat_interleave(row.boxes)[:, None].float()
        )
        return lambda maps, boxes: getattr(ops, row.op)(
            maps[0], torch.cat([index, boxes.flatten(0, 1)], 1), BINS, row.scales[0], row.ratio
        )


def _gather(row: Row, stacked: bool, features: jax.Array, boxes: jax.Array) -> jax.Array:
    """A fixed number of samples in one expression, without checks, for XLA to fuse."""
    sensitive, n = row.op == "ps_roi_align", row.ratio
    low, length = boxes[..., :2] * row.scales[0], (boxes[..., 2:] - boxes[..., :2]) * row.scales[0]
    low, length = (low - 0.5, length) if sensitive else (low, jnp.maximum(length, 1))

    def taps(axis: int) -> Iterator[tuple[jax.Array, jax.Array]]:
        size = row.size[1 - axis]
        for s in range(n):
            at = low[..., axis, None] + length[..., axis, None] / BINS * (
                jnp.arange(BINS) + (s + 0.5) / n
            )
            at = jnp.clip(at, 0, size - 1)
            pixel = at.astype("int32")
            yield pixel, 1 - (at - pixel)
            yield jnp.minimum(pixel + 1, size - 1), at - pixel

    bins, plane = BINS**2 if sensitive else 1, math.prod(row.size)
    outputs, own = row.channels // bins, jnp.arange(BINS**2).reshape(BINS, BINS) % bins
    # Planes can be read as they lie. Else a row of the table is what one bin reads at one pixel.
    in_place = row.axis == 1 and not stacked
    regrouped = jnp.moveaxis(features, row.axis, -1).reshape(-1, outputs, bins).swapaxes(1, 2)
    table = features.ravel() if in_place else regrouped.reshape(-1, outputs)
    image = jnp.arange(row.images)[:, None, None, None]

    def term(y: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
        pixel = y[..., :, None] * row.size[1] + x[..., None, :]
        index = (image * plane + pixel) * bins + own
        if in_place:
            channel = jnp.arange(outputs)[:, None, None] * bins + own
            index = (image * row.channels * plane + pixel)[:, :, None] + channel * plane
        values = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return values * jnp.expand_dims(weight, 2 if in_place else -1)

    terms = [
        (y, x, u[..., :, None] * v[..., None, :] / n**2)
        for (y, u), (x, v) in itertools.product(taps(1), taps(0))
    ]
    if stacked:
        y = jax.vmap(term)(*map(jnp.stack, zip(*terms, strict=True))).sum(0)
    else:
        y = functools.reduce(jnp.add, itertools.starmap(term, terms))
    return y if row.axis == -1 or in_place else jnp.moveaxis(y, -1, 2)
