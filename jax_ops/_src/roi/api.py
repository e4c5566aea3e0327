"""The public region pooling ops."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import (
    batch_hint,
)
from jax_ops._src.roi import geometry, op
from jax_ops._src.roi.geometry import MAX_LEVELS, MAX_SCALE, MAX_SIDE
from jax_ops._src.roi.options import BYTES, Channels, Options, Rule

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
    bilinear samples. A sample that is over a pixel off the map has the value 0, and a bin without
    samples gives 0. A box that is not finite, or whose image does not exist, gives NaN and no
    gradient.

    Args:
      features: `(N, H, W, C)`. A `bool` or `uint8` one is read as it is, and gives float32.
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
    options = _check_options(
        "roi_align", output_size, mode, Channels.SAME, channel_axis, deterministic
    )
    maps = _check_maps(options, "features", [features])
    scale = checks.number("spatial_scale", spatial_scale, 0, MAX_SCALE)
    rule = _check_rule([scale], sampling_ratio, aligned)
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
    The arguments are those of `roi_align`, but `aligned` is True by default.
    """
    options = _check_options(
        "ps_roi_align", output_size, mode, Channels.BINS_INSIDE, channel_axis, deterministic
    )
    maps = _check_maps(options, "features", [features])
    scale = checks.number("spatial_scale", spatial_scale, 0, MAX_SCALE)
    rule = _check_rule([scale], sampling_ratio, aligned)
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
    options = _check_options(
        "multiscale_roi_align", output_size, mode, Channels.SAME, channel_axis, deterministic
    )
    for name, value in (("pyramid", pyramid), ("spatial_scales", spatial_scales)):
        if not isinstance(value, Sequence):
            raise TypeError(f"{name} must be a list or tuple, got {type(value).__name__}")
    checks.integer("the number of maps in pyramid", len(pyramid), 1, MAX_LEVELS)
    maps = _check_maps(options, "pyramid", pyramid)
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
    rule = dataclasses.replace(_check_rule(scales, sampling_ratio, aligned), canonical=canonical)
    return _align(options, rule, implementation, maps, boxes, valid, levels)


def light_head_roi_align(
    features: ArrayLike,
    rois: ArrayLike,
    output_size: OutputSize,
    *,
    mode: str = "max",
    valid: ArrayLike | None = None,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The position-sensitive pooling of Light-Head R-CNN, as HiKapok's `PSROIAlign` computes it.

    A box is at least one pixel large, and is cut to the map. A bin has `floor(its size) + 1`
    bilinear samples along each axis, with no half-pixel shift. A box that misses the map, or whose
    height or width is not positive, gives zeros. Any other that is not finite gives NaN.
    The arguments from `output_size` on are those of `roi_align`, but `mode` is `"max"` by default.

    Args:
      features: `(N, H, W, gh * gw * bank)`. Bin `(i, j)` of output channel `k` reads channel
        `(i * gw + j) * bank + k`.
      rois: `(N, R, 4)`: centre y, centre x, height and width, as fractions of the map.
        `light_head_rois` makes these from corners.

    Returns:
      `(N, R, gh, gw, bank)`, or `(N, R, bank, gh, gw)` with `channel_axis=1`.
    """
    options = _check_options(
        "light_head_roi_align",
        output_size,
        mode,
        Channels.BINS_OUTSIDE,
        channel_axis,
        deterministic,
    )
    (features,) = _check_maps(options, "features", [features])
    rois = checks.floating("rois", rois)
    if rois.ndim != 3 or rois.shape[::2] != (features.shape[0], 4):
        raise ValueError(
            f"rois must have shape ({features.shape[0]}, R, 4), got {rois.shape}"
            + batch_hint("rois", rois.shape[1:] == (4,))
        )
    options = dataclasses.replace(options, sample_limit=_longest_side(options, [features]) + 1)
    flags = _check_valid(valid, rois)
    return op.light_head(options, checks.implementation(implementation), features, rois, flags)


def light_head_rois(boxes: ArrayLike, image_size: int | Sequence[int]) -> jax.Array:
    """Boxes in the form that `light_head_roi_align` takes, from that of `nms` and `roi_align`.

    Args:
      boxes: `(..., 4)`: `x1, y1, x2, y2` in pixels of the image.
      image_size: An int, or the image's `(height, width)`.

    Returns:
      Centre y, centre x, height and width as fractions of the image, in at least float32.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.light_head_rois(jnp.array([0.0, 16, 64, 32]), (64, 128)))
      [0.375 0.25  0.25  0.5  ]
    """
    boxes = checks.floating("boxes", boxes)
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"boxes must have shape (..., 4), got {boxes.shape}")
    sizes = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
    if len(sizes) != 2:
        raise ValueError(f"image_size must be an int or (height, width), got {image_size}")
    height, width = (checks.size("image_size", size, 1) for size in sizes)
    return op.light_head_rois(boxes, height, width)


def _check_valid(valid: ArrayLike | None, boxes: jax.Array) -> jax.Array | None:
    flags = None if valid is None else checks.array("valid", valid)
    if flags is not None and flags.dtype != bool:
        raise TypeError(f"valid must have dtype bool, got {flags.dtype}")
    if flags is not None and flags.shape != boxes.shape[:-1]:
        raise ValueError(f"valid must have shape {boxes.shape[:-1]}, got {flags.shape}")
    return flags


def _longest_side(options: Options, maps: Sequence[jax.Array]) -> int:
    return functools.reduce(jax.core.max_dim, (n for m in maps for n in options.size(m)))


def _align(
    options: Options,
    rule: Rule,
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
    flags = _check_valid(valid, boxes)
    chosen = None if levels is None else checks.indices("levels", levels)
    if chosen is not None and chosen.shape != boxes.shape[:-1]:
        raise ValueError(f"levels must have shape {boxes.shape[:-1]}, got {chosen.shape}")
    limit = geometry.torchvision_limit(rule.ratio, _longest_side(options, maps))
    options = dataclasses.replace(options, batched=batched, sample_limit=limit)
    return op.align(
        options, rule, checks.implementation(implementation), maps, boxes, flags, chosen
    )


def _check_options(
    name: str,
    output_size: int | Sequence[int],
    mode: str,
    mapping: Channels,
    channel_axis: int,
    deterministic: bool | None,
) -> Options:
    sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(sizes) != 2:
        raise ValueError(f"output_size must be an int or (gh, gw), got {output_size}")
    rows, columns = (checks.integer("output_size", size, 1, 2**15) for size in sizes)
    return Options(
        name,
        (rows, columns),
        checks.choice("mode", mode, ("mean", "max")) == "max",
        mapping,
        checks.channels_last(channel_axis),
        checks.deterministic(deterministic),
    )


def _check_dtypes(options: Options, name: str, maps: Sequence[jax.Array]) -> None:
    dtypes = list(dict.fromkeys(m.dtype for m in maps))
    if options.mapping != Channels.SAME:
        checks.float_dtype(name, dtypes[0])
    elif not (set(dtypes) <= set(checks.FLOATS) or (len(dtypes) == 1 and dtypes[0] in BYTES)):
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, or else all bool or all uint8, "
            f"got {' and '.join(map(str, dtypes))}"
        )


def _check_maps(options: Options, name: str, maps: Sequence[ArrayLike]) -> list[jax.Array]:
    """The maps, in the dtype of the first."""
    arrays = [checks.array(name, features) for features in maps]
    _check_dtypes(options, name, arrays)
    first, layout = arrays[0], "(N, H, W, C)" if options.channels_last else "(N, C, H, W)"
    for array in arrays:
        if array.ndim != 4 or any(
            n == 0 or checks.exceeds(n, MAX_SIDE) for n in options.size(array)
        ):
            raise ValueError(
                f"{name} must have shape {layout} with sides from 1 to {MAX_SIDE}, "
                f"got {array.shape}"
                + batch_hint(name if name != "pyramid" else "pyramid[i]", array.ndim == 3)
            )
        if (array.shape[0], options.channels(array)) != (first.shape[0], options.channels(first)):
            raise ValueError(
                f"{name} must have the same N and C in each map {layout}, "
                f"got {first.shape} and {array.shape}"
            )
    pixels = first.shape[0] * sum(math.prod(options.size(array)) for array in arrays)
    if isinstance(pixels, int):
        checks.integer(f"the number of pixels in {name}", pixels, 0)
    bins = math.prod(options.bins)
    if options.mapping and options.channels(first) % bins:
        raise ValueError(
            f"{name} must have a multiple of the {bins} bins of output_size as C in {layout}, "
            f"got {first.shape}"
        )
    return [array.astype(first.dtype) for array in arrays]


def _check_rule(scales: Sequence[float], sampling_ratio: int, aligned: bool) -> Rule:
    ratio = checks.integer("sampling_ratio", sampling_ratio, -checks.INT32_MAX, 2**12)
    return Rule(tuple(scales), ratio, checks.flag("aligned", aligned))
