"""The public region pooling ops."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import checks, sharding
from jax_ops._core.dispatch import Implementation
from jax_ops._core.windows import batch_hint
from jax_ops.roi import geometry, pooling
from jax_ops.roi.options import MAX_LEVELS, MAX_SCALE, Channels, Pooling

OutputSize = int | Sequence[int]


def roi_align(
    features: ArrayLike,
    boxes: ArrayLike,
    output_size: OutputSize,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "mean",
    valid: ArrayLike | None = None,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Pools each box to a grid of bins, as `torchvision.ops.roi_align` does.

    Along y, and alike along x, a box starts at `y1 * spatial_scale`, less 0.5 if `aligned`. Its
    size is `(y2 - y1) * spatial_scale`, and at least 1 unless `aligned`. A bin has evenly spaced
    bilinear samples. One more than a pixel off the map has the value 0, and a bin without samples
    gives 0. A box that is not finite, or whose image does not exist, gives NaN and no gradient.

    Args:
      features: `(N, H, W, C)`.
      boxes: `x1, y1, x2, y2` in input pixels: `(N, R, 4)`, or `(K, 5)` with the image index first,
        where -1 marks padding. Boxes get a zero gradient.
      output_size: The number of bins along each axis: an int, or `(gh, gw)`.
      spatial_scale: Pixels of the map for each input pixel, at most 1e20.
      sampling_ratio: A bin's samples along each axis. Unless positive, its size rounded up.
      aligned: Whether pixels have their centres at halves, as in Detectron2.
      mode: `"mean"` or `"max"` over a bin's samples. The first wins a tie.
      valid: One flag for each box. False marks padding, which gives zeros whatever it holds.
      channel_axis: -1, or 1 for `(N, C, H, W)`.
      deterministic: Whether gradients must be bitwise reproducible. None follows `XLA_FLAGS`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      `(N, R, gh, gw, C)` or `(K, gh, gw, C)`. With `channel_axis=1`, `C` comes before `gh`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> ramp = jnp.arange(16.0).reshape(1, 4, 4, 1)
      >>> boxes = jnp.array([[[0.0, 0.0, 4.0, 4.0]]])
      >>> print(jax_ops.roi_align(ramp, boxes, 2, aligned=True)[0, 0, :, :, 0])
      [[ 2.5  4.5]
       [10.5 12.5]]
    """
    options = pooling.options(
        "roi_align", output_size, mode, Channels.SAME, channel_axis, deterministic
    )
    maps = pooling.check_maps(options, "features", [features])
    scale = checks.number("spatial_scale", spatial_scale, 0, MAX_SCALE)
    rule = _Rule.of([scale], sampling_ratio, aligned)
    return _align(options, rule, implementation, maps, boxes, valid, None)


def ps_roi_align(
    features: ArrayLike,
    boxes: ArrayLike,
    output_size: OutputSize,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    mode: str = "mean",
    valid: ArrayLike | None = None,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Position-sensitive `roi_align`, as in R-FCN and `torchvision.ops.ps_roi_align`.

    `features` has `C' * gh * gw` channels, and the result `C'`. Bin `(i, j)` of output channel `k`
    reads channel `(k * gh + i) * gw + j`. A bin without samples gives 0, where torchvision has NaN.
    """
    options = pooling.options(
        "ps_roi_align", output_size, mode, Channels.BINS_INSIDE, channel_axis, deterministic
    )
    maps = pooling.check_maps(options, "features", [features])
    scale = checks.number("spatial_scale", spatial_scale, 0, MAX_SCALE)
    rule = _Rule.of([scale], sampling_ratio, aligned)
    return _align(options, rule, implementation, maps, boxes, valid, None)


def multiscale_roi_align(
    pyramid: Sequence[ArrayLike],
    boxes: ArrayLike,
    output_size: OutputSize,
    *,
    spatial_scales: Sequence[float],
    levels: ArrayLike | None = None,
    canonical_size: float = 224,
    canonical_level: float = 4,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "mean",
    valid: ArrayLike | None = None,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`roi_align` on a feature pyramid, in one kernel call. The other arguments are as there.

    Args:
      pyramid: Up to 8 maps, finest first, with the same images and channels.
      spatial_scales: One for each map.
      levels: For each box the map to read, counted from 0. One out of range gives NaN. By default,
        as in torchvision's `MultiScaleRoIAlign`, the map whose scale is `2**-k`, with
        `k = floor(canonical_level + log2(sqrt(area) / canonical_size) + 1e-6)` clamped to the
        pyramid.
    """
    options = pooling.options(
        "multiscale_roi_align", output_size, mode, Channels.SAME, channel_axis, deterministic
    )
    for name, value in (("pyramid", pyramid), ("spatial_scales", spatial_scales)):
        if not isinstance(value, Sequence):
            raise TypeError(f"{name} must be a list or tuple, got {type(value).__name__}")
    checks.integer("the number of maps in pyramid", len(pyramid), 1, MAX_LEVELS)
    maps = pooling.check_maps(options, "pyramid", pyramid)
    scales = [checks.number("spatial_scales", scale, 1e-30, MAX_SCALE) for scale in spatial_scales]
    if len(scales) != len(maps) or (levels is None and scales != sorted(scales, reverse=True)):
        raise ValueError(
            f"spatial_scales must have one entry for each of the {len(maps)} maps, largest first, "
            f"got {spatial_scales}"
        )
    canonical = (
        checks.number("canonical_size", canonical_size, 1e-30),
        checks.number("canonical_level", canonical_level),
    )
    rule = dataclasses.replace(_Rule.of(scales, sampling_ratio, aligned), canonical=canonical)
    return _align(options, rule, implementation, maps, boxes, valid, levels)


def light_head_roi_align(
    features: ArrayLike,
    rois: ArrayLike,
    output_size: OutputSize,
    *,
    mode: str = "max",
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The position-sensitive pooling of Light-Head R-CNN, as HiKapok's `PSROIAlign` computes it.

    A box is at least one pixel large, and is cut to the map. A bin has `floor(its size) + 1`
    bilinear samples along each axis, with no half-pixel shift. A box that misses the map, or whose
    height or width is not positive, gives zeros. Any other that is not finite gives NaN.

    Args:
      features: `(N, H, W, gh * gw * bank)`. Bin `(i, j)` of output channel `k` reads channel
        `(i * gw + j) * bank + k`.
      rois: `(N, R, 4)`: centre y, centre x, height and width, as fractions of the map.
      output_size, mode, channel_axis, deterministic, implementation: As for `roi_align`.

    Returns:
      `(N, R, gh, gw, bank)`, or `(N, R, bank, gh, gw)` with `channel_axis=1`.
    """
    options = pooling.options(
        "light_head_roi_align",
        output_size,
        mode,
        Channels.BINS_OUTSIDE,
        channel_axis,
        deterministic,
    )
    (features,) = pooling.check_maps(options, "features", [features])
    rois = checks.floating("rois", rois)
    if rois.ndim != 3 or rois.shape[::2] != (features.shape[0], 4):
        raise ValueError(
            f"rois must have shape ({features.shape[0]}, R, 4), got {rois.shape}"
            + batch_hint("rois", rois.shape[1:] == (4,))
        )
    options = dataclasses.replace(options, sample_limit=_longest_side(options, [features]) + 1)
    return _light_head(options, checks.implementation(implementation), features, rois)


def _longest_side(options: Pooling, maps: Sequence[jax.Array]) -> int:
    return functools.reduce(jax.core.max_dim, (n for m in maps for n in options.size(m)))


# The checkpoints keep the boxes for the backward pass, and not their larger spans.
@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.checkpoint, static_argnums=(0, 1), prevent_cse=False)
def _light_head(
    options: Pooling, implementation: Implementation, features: jax.Array, rois: jax.Array
) -> jax.Array:
    rois = pooling.as_constants(rois, features)
    down, across = (
        geometry.light_head_extent(rois[..., axis], rois[..., axis + 2], options.bins[axis], size)
        for axis, size in enumerate(options.size(features))
    )
    padding = (rois[..., 2] <= 0) | (rois[..., 3] <= 0)
    spans = geometry.spans(options, down, across, padding, ~jnp.isfinite(rois).all(-1))
    zeros = jnp.zeros_like(padding, jnp.int32)
    return pooling.run(options, implementation, [features], spans, zeros, zeros)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The static geometry of torchvision's ops."""

    scales: tuple[float, ...]
    ratio: int
    aligned: bool
    canonical: tuple[float, float] = (224, 4)

    @classmethod
    def of(cls, scales: Sequence[float], sampling_ratio: int, aligned: bool) -> "_Rule":
        ratio = checks.integer("sampling_ratio", sampling_ratio, -checks.INT32_MAX, 2**12)
        return cls(tuple(scales), ratio, checks.flag("aligned", aligned))


def _align(
    options: Pooling,
    rule: _Rule,
    implementation: Implementation,
    maps: Sequence[jax.Array],
    boxes: ArrayLike,
    valid: ArrayLike | None,
    levels: ArrayLike | None,
) -> jax.Array:
    boxes, images = checks.floating("boxes", boxes), maps[0].shape[0]
    batched = boxes.ndim == 3 and boxes.shape[::2] == (images, 4)
    if not batched and boxes.shape[1:] != (5,):
        raise ValueError(
            f"boxes must have shape (K, 5) or ({images}, R, 4), got {boxes.shape}"
            + batch_hint("boxes", boxes.shape[1:] == (4,))
        )
    if not batched and boxes.dtype.itemsize < 4:
        raise TypeError(
            f"boxes must be float32 or float64 to hold an image index, got {boxes.dtype}"
        )
    flags = None if valid is None else checks.array("valid", valid)
    if flags is not None and flags.dtype != bool:
        raise TypeError(f"valid must have dtype bool, got {flags.dtype}")
    chosen = None if levels is None else checks.indices("levels", levels)
    for name, array in (("valid", flags), ("levels", chosen)):
        if array is not None and array.shape != boxes.shape[:-1]:
            raise ValueError(f"{name} must have shape {boxes.shape[:-1]}, got {array.shape}")
    limit = geometry.torchvision_limit(rule.ratio, _longest_side(options, maps))
    options = dataclasses.replace(options, batched=batched, sample_limit=limit)
    return _aligned(
        options, rule, checks.implementation(implementation), maps, boxes, flags, chosen
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@functools.partial(jax.checkpoint, static_argnums=(0, 1, 2), prevent_cse=False)
def _aligned(
    options: Pooling,
    rule: _Rule,
    implementation: Implementation,
    maps: Sequence[jax.Array],
    boxes: jax.Array,
    valid: jax.Array | None,
    level: jax.Array | None,
) -> jax.Array:
    boxes = pooling.as_constants(boxes, maps[0])
    corners, each = boxes[..., -4:], boxes[..., 0]
    bad, image = ~jnp.isfinite(corners).all(-1), jnp.zeros_like(each, jnp.int32)
    padding = jnp.zeros_like(bad) if valid is None else ~sharding.like(valid, each)
    if not options.batched:
        index = jnp.trunc(each)
        known = (index >= 0) & (index < jnp.asarray(maps[0].shape[0]).astype(index.dtype))
        padding, bad = padding | (index == -1), bad | ~known
        image = jnp.where(known, index, 0).astype(jnp.int32)
    if level is None:
        exponents = [round(-math.log2(max(scale, 1e-30))) for scale in rule.scales]
        level = geometry.default_levels(corners, exponents, *rule.canonical)
    level = sharding.like(level, each)
    bad |= (level < 0) | (level >= len(maps))
    level = jnp.clip(level, 0, len(maps) - 1)

    def of_level(values: Sequence[float]) -> Any:
        return lax.select_n(level, *(jnp.full_like(each, value) for value in values))

    down, across = (
        geometry.torchvision_extent(
            corners[..., 1 - axis],
            corners[..., 3 - axis],
            options.bins[axis],
            of_level([options.size(m)[axis] for m in maps]),
            of_level(rule.scales),
            rule.ratio,
            rule.aligned,
        )
        for axis in range(2)
    )
    spans = geometry.spans(options, down, across, padding, bad)
    return pooling.run(options, implementation, maps, spans, image, level)
