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
from jax import lax

import jax_ops
from benchmarks.harness.workload import COPY_BYTES_PER_MS, OURS, REFERENCE, Target, Workload, near

BINS = 7
BYTES = "bool", "uint8"
SIDES = 0.04, 0.5  # The least and the largest side of a box, as fractions of the image.


@dataclasses.dataclass(frozen=True)
class Row:
    """Maps, and float32 boxes whose width and height are log-uniform between `least` and `most`."""

    name: str
    op: str
    images: int
    channels: int
    size: tuple[int, int]
    boxes: int
    ratio: int = 2
    target: Target | None = None
    mode: str = "mean"
    axis: int = -1
    levels: int = 1
    bins: int = BINS
    dtype: str = "float32"
    least: tuple[float, float] = (SIDES[0],) * 2
    most: tuple[float, float] = (SIDES[1],) * 2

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

# Square boxes of about 15% of the height, as a proposal network gives them for small objects.
C4 = Row(
    "roi/c4-14",
    "roi_align",
    2,
    1024,
    (50, 76),
    512,
    -1,
    bins=14,
    least=(0.066, 0.1),
    most=(0.145, 0.22),
)
CROP = Row("roi/rgb-crop", "roi_align", 8, 3, (720, 1280), 16, bins=224)


def _variant(row: Row, suffix: str, **changes: Any) -> Row:
    return dataclasses.replace(row, name=f"{row.name}-{suffix}", **changes)


def workloads() -> Iterator[Workload]:
    for row in (LIGHT_HEAD, R_FCN, MASK_RCNN):
        yield _workload(dataclasses.replace(row, target=(0.08, 0.22)) if row is LIGHT_HEAD else row)
        target = (None, 0.70) if row is MASK_RCNN else row.target
        yield _workload(_variant(row, "adaptive", ratio=-1, target=target))
        yield _workload(_variant(row, "planar", axis=1, target=None))
    for mode in ("max", "mean"):
        yield _workload(_variant(LIGHT_HEAD, mode, op="light_head_roi_align", mode=mode, ratio=-1))
    yield _workload(FPN)


def grids() -> Iterator[Workload]:
    """Rows with more bins than a box head's 7 x 7. Bytes have no backward pass."""
    rows = (
        _variant(C4, "f32", target=(None, 1.3)),
        _variant(C4, "bf16", dtype="bfloat16", target=(None, 0.7 * 1.3)),
        dataclasses.replace(CROP, target=(None, 0.60)),
        _variant(CROP, "bf16", dtype="bfloat16", target=(None, 0.7 * 0.60)),
        _variant(CROP, "uint8", dtype="uint8"),
        _variant(CROP, "adaptive", ratio=-1, bins=112, boxes=40),
        _variant(CROP, "planar", axis=1),
        Row("roi/thin-crop", "roi_align", 4, 16, (360, 640), 32, bins=56),
        Row("roi/mask-targets", "roi_align", 40, 1, (800, 1216), 6, -1, bins=28, dtype="bool"),
    )
    return map(_workload, rows)


def nearby() -> Iterator[Workload]:
    rng = random.Random(0)
    return (_random(rng, index) for index in range(12))


def _random(rng: random.Random, index: int) -> Workload:
    row = (LIGHT_HEAD, R_FCN, MASK_RCNN)[index % 3]
    unit = 8 if row is MASK_RCNN else BINS**2
    row = dataclasses.replace(
        row,
        name=f"{row.name}~{index}",
        images=near(rng, row.images),
        channels=near(rng, row.channels // unit) * unit,
        size=(near(rng, row.size[0]), near(rng, row.size[1])),
        boxes=near(rng, row.boxes),
        ratio=rng.choice((2, -1)),
        target=None,
    )
    return _workload(row)


def _arrays(row: Row, key: jax.Array) -> tuple[jax.Array, ...]:
    keys, shape = jax.random.split(key, 2 + row.levels), (row.images, row.boxes, 2)
    least, most = (jnp.log(jnp.array(sides)) for sides in (row.least, row.most))
    sides = jnp.exp(jax.random.uniform(keys[0], shape, minval=least, maxval=most))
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
    if row.dtype in BYTES:
        maps = [m > 0 if row.dtype == "bool" else jnp.clip(128 + 50 * m, 0, 255) for m in maps]
    return *(jnp.moveaxis(m, -1, row.axis).astype(row.dtype) for m in maps), boxes


def _workload(row: Row) -> Workload:
    options: dict[str, Any] = {"output_size": row.bins, "mode": row.mode, "channel_axis": row.axis}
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
        REFERENCE: functools.partial(op, implementation="xla"),
    }
    if row.ratio > 0 and row.levels == 1:
        contenders["jnp"] = functools.partial(_gather, row, False)
        contenders["jnp, one gather"] = functools.partial(_gather, row, True)
    if row.op == "light_head_roi_align":
        peer = _light_head_max if row.mode == "max" else _light_head_mean
        contenders["jnp"] = functools.partial(peer, row, False)
        contenders["jnp, one gather"] = functools.partial(peer, row, True)
    outputs = row.channels * (row.bins**2 if row.op in ("roi_align", "multiscale_roi_align") else 1)
    itemsize, passes = jnp.dtype(row.dtype).itemsize, 1 if row.dtype in BYTES else 2
    map_bytes = row.channels * sum(map(math.prod, row.sizes)) * itemsize
    result_bytes = row.boxes * outputs * (4 if row.dtype in BYTES else itemsize)
    pass_ms = row.images * (map_bytes + result_bytes) / COPY_BYTES_PER_MS
    details = (
        f"{row.op}, {row.images}, {row.channels}, {row.size[0]} x {row.size[1]}, {row.boxes} boxes"
    )
    details += f", {row.bins} x {row.bins} bins, {row.dtype}" * (row.bins != BINS)
    in_torch = row.op != "light_head_roi_align" and row.dtype == "float32"
    return Workload(
        name=row.name,
        description=details + f", s = {row.ratio}" * (row.op != "light_head_roi_align"),
        arrays=functools.partial(_arrays, row),
        differentiate=() if row.dtype in BYTES else tuple(range(row.levels)),
        contenders=contenders,
        torch_contenders={"torchvision": _Torchvision(row)} if in_torch else {},
        floor=(pass_ms, passes * pass_ms),
        target=row.target,
        # Where two samples tie but for rounding, either may get a maximum's gradient.
        tolerance=1e-2 if row.mode == "max" else Workload.tolerance,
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
            module = ops.MultiScaleRoIAlign(names, row.bins, row.ratio)
            shapes = [tuple(4 * side for side in row.size)] * row.images
            return lambda maps, boxes: module(
                dict(zip(names, maps, strict=True)), list(boxes), shapes
            )
        index = (
            torch.arange(row.images, device="cuda").repeat_interleave(row.boxes)[:, None].float()
        )
        return lambda maps, boxes: getattr(ops, row.op)(
            maps[0], torch.cat([index, boxes.flatten(0, 1)], 1), row.bins, row.scales[0], row.ratio
        )


def _gather(row: Row, stacked: bool, features: jax.Array, boxes: jax.Array) -> jax.Array:
    """A fixed number of samples in one expression, without checks, for XLA to fuse."""
    dtype = "float32" if row.dtype in BYTES else row.dtype
    if row.dtype not in BYTES:  # The gradient is summed in float32.
        features = features.astype("float32")
    sensitive, n = row.op == "ps_roi_align", row.ratio
    low, length = boxes[..., :2] * row.scales[0], (boxes[..., 2:] - boxes[..., :2]) * row.scales[0]
    low, length = (low - 0.5, length) if sensitive else (low, jnp.maximum(length, 1))

    def taps(axis: int) -> Iterator[tuple[jax.Array, jax.Array]]:
        size = row.size[1 - axis]
        for s in range(n):
            at = low[..., axis, None] + length[..., axis, None] / row.bins * (
                jnp.arange(row.bins) + (s + 0.5) / n
            )
            at = jnp.clip(at, 0, size - 1)
            pixel = at.astype("int32")
            yield pixel, 1 - (at - pixel)
            yield jnp.minimum(pixel + 1, size - 1), at - pixel

    bins, plane = row.bins**2 if sensitive else 1, math.prod(row.size)
    outputs, own = row.channels // bins, jnp.arange(row.bins**2).reshape(row.bins, -1) % bins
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
    return (y if row.axis == -1 or in_place else jnp.moveaxis(y, -1, 2)).astype(dtype)


def _light_head_samples(row: Row, boxes: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Positions `(samples, N, R, bins)` along an axis, and which of them a box has.

    There are as many samples as the largest box in `SIDES` needs. The op knows no such bound.
    """
    size = row.size[axis]
    middle, half = (
        boxes[..., axis, None] * size,
        jnp.maximum(boxes[..., axis + 2, None] * size, 1) / 2,
    )
    start = jnp.maximum(middle - half, 0)
    length = (jnp.minimum(middle + half, size) - start) / BINS
    count = jnp.floor(length) + 1
    sample = jnp.arange(int(SIDES[1] * size / BINS) + 1)[:, None, None, None]
    at = start + length * jnp.arange(BINS) + length / count * (sample + 0.5)
    return jnp.minimum(at, size - 1), sample < count


def _light_head_index(row: Row, y: jax.Array, x: jax.Array) -> jax.Array:
    """`(N, R, bins, bins)`: each bin's bank at a pixel, in a table of all banks."""
    height, width = row.size
    image = jnp.arange(row.images)[:, None, None, None]
    pixel = (image * height + jnp.minimum(y, height - 1)) * width + jnp.minimum(x, width - 1)
    return pixel * BINS**2 + jnp.arange(BINS**2).reshape(BINS, BINS)


def _light_head_mean(row: Row, stacked: bool, features: jax.Array, boxes: jax.Array) -> jax.Array:
    """Sums the samples' weights along each axis first, so that a bin reads a pixel once."""
    table = features.reshape(-1, row.channels // BINS**2)

    def taps(axis: int) -> list[tuple[jax.Array, jax.Array]]:
        at, used = _light_head_samples(row, boxes, axis)
        pixels = at[0].astype("int32") + jnp.arange(len(at) + 1)[:, None, None, None]
        weights = (used * jnp.maximum(1 - abs(at - pixels[:, None]), 0)).sum(1) / used.sum(0)
        return list(zip(pixels, weights, strict=True))

    def term(y: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
        # Most weights are 0. An index out of bounds spares them the gradient's atomic sum.
        index = jnp.where(weight > 0, _light_head_index(row, y, x), len(table))
        values = table.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return values * weight[..., None]

    terms = [
        (y[..., :, None], x[..., None, :], u[..., :, None] * v[..., None, :])
        for (y, u), (x, v) in itertools.product(taps(0), taps(1))
    ]
    if stacked:
        return jax.vmap(term)(*map(jnp.stack, zip(*terms, strict=True))).sum(0)
    return functools.reduce(jnp.add, itertools.starmap(term, terms))


def _light_head_max(row: Row, stacked: bool, features: jax.Array, boxes: jax.Array) -> jax.Array:
    """Finds each largest sample without a gradient, so that only its four pixels get one."""
    bank = row.channels // BINS**2

    def take(table: jax.Array, index: jax.Array) -> jax.Array:
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def corners(y: jax.Array, x: jax.Array) -> Iterator[tuple[jax.Array, ...]]:
        top, left = y.astype("int32"), x.astype("int32")
        for i, j in itertools.product(range(2), repeat=2):
            yield top + i, left + j, abs(1 - i - (y - top)) * abs(1 - j - (x - left))

    def of_bank(y: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
        table = lax.stop_gradient(features).reshape(-1, bank)
        return take(table, _light_head_index(row, y[..., 0], x[..., 0])) * weight

    def of_channel(y: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
        index = jax.vmap(functools.partial(_light_head_index, row), -1, -1)(y, x)
        return take(features.ravel(), index * bank + jnp.arange(bank)) * weight

    def sample(y: jax.Array, x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, itertools.starmap(of_bank, corners(y, x)))

    # Spare samples repeat the first, which changes no maximum and finds its pixels in the cache.
    ys, xs = (
        jnp.where(used, at, at[0])
        for at, used in (_light_head_samples(row, boxes, axis) for axis in range(2))
    )
    ys, xs = ys[..., :, None, None], xs[..., None, :, None]
    if stacked:
        values = sample(ys[:, None], xs[None])
        best = values.reshape(-1, *values.shape[2:]).argmax(0)
    else:
        largest, best = jnp.float32(-jnp.inf), jnp.int32(0)
        for place, (y, x) in enumerate(itertools.product(ys, xs)):
            value = sample(y, x)
            largest, best = jnp.maximum(largest, value), jnp.where(value > largest, place, best)
    y, x = (
        lax.select_n(which, *(jnp.broadcast_to(at, best.shape) for at in positions))
        for which, positions in zip(jnp.divmod(best, len(xs)), (ys, xs), strict=True)
    )
    return jax.vmap(of_channel)(*map(jnp.stack, zip(*corners(y, x), strict=True))).sum(0)
