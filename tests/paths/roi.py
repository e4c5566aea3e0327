import functools
import itertools

import numpy as np

import jax_ops
from tests.helpers import normal
from tests.paths.case import Case
from tests.roi.data import corners, fractions, photograph, pyramid, with_images

in_float32 = functools.partial(Case, in_float64=False)

# The op, the map's side and channels, and the bins.
ROWS = [
    ("roi_align", 21, 3, 3),
    ("roi_align", 21, 6, 3),
    ("roi_align", 37, 6, (11, 35)),  # Strips, with two slices of channels and two runs of columns.
    ("roi_align", 21, 140, (2, 11)),  # Several slices of channels, and more than 8 bins.
    ("ps_roi_align", 21, 27, 3),  # Planes.
    ("ps_roi_align", 9, 260, 2),  # The kernel's result is planar.
    ("ps_roi_align", 80, 8, 2),  # Few planes fit.
    ("ps_roi_align", 97, 8, 2),  # With 64 KB of shared memory, sums go through a plane in bands,
    ("ps_roi_align", 150, 8, 2),  # and the forward pass reads this one in place.
    ("ps_roi_align", 170, 8, 2),  # No plane fits.
]


def arrays(side, channels, channel_axis, dtype):
    boxes = with_images(2, corners(1, (45,), side, side + 1), 3)
    boxes[:, 1:3] += 1 / 32
    boxes[:4, 0], boxes[4, 1], boxes[5, 3] = (-1, 3, -7, 1e20), np.nan, 1e30
    return np.moveaxis(normal(0, (3, side, side + 1, channels), dtype), -1, channel_axis), boxes


def light_head_arrays(bank, size=(11, 12), count=20):
    return normal(0, (3, *size, 4 * bank)), fractions(1, (3, count))


def small_boxes(count):
    """Of many sizes, yet with few enough samples for racecheck to finish."""
    features, boxes = light_head_arrays(3, (32, 64), count)
    return features, boxes * np.float32([1, 1, 0.25, 0.25])


def crowded_arrays():
    """So many boxes that their gradients are summed in float64."""
    return normal(0, (1, 4, 5, 36)), corners(1, (1, 2**14 + 1), 4, 5)


def queued_arrays(channels, dtype):
    """A tile has several rounds of 32 boxes, and some wait from one round to the next."""
    boxes = corners(1, (2, 150), 13, 18) + np.float32([1 / 32, 1 / 32, 0, 0])
    return normal(0, (2, 13, 18, channels), dtype), boxes


def byte_arrays(channels, dtype):
    features, boxes = arrays(21, channels, -1, "float32")
    return photograph(features, dtype), boxes


def wide_arrays():
    """Columns whose list is nearly full, full and too short. Their samples' places are exact."""
    widths = np.float32([2, 122, 124, 126, 128, 130, 150, 400])[:, None]
    boxes = np.float32([-0.75, 0.25, -0.75, 4.25]) + widths * np.float32([0, 0, 1, 0])
    return normal(0, (1, 5, 160, 32)), boxes[None]


def column_cases():
    """The mean of many channels, by the map's side, the channels, the bins and the samples."""
    for side, channels, bins, ratio, dtype in (
        (21, 72, (9, 3), -1, "bfloat16"),  # Nine threads a column, which do not fill a block.
        (21, 264, 2, 3, "float16"),  # The last slice is partial, and samples lie far apart.
        (21, 256, 15, -1, "float32"),  # A thread has several bins, and fewer in the last run.
    ):
        op = functools.partial(jax_ops.roi_align, output_size=bins, sampling_ratio=ratio)
        make = functools.partial(arrays, side, channels, -1, dtype)
        yield in_float32(f"roi columns {side} {channels}", op, make)
    op = functools.partial(jax_ops.roi_align, output_size=2)
    yield in_float32("roi columns wide", op, wide_arrays)
    op = functools.partial(jax_ops.roi_align, output_size=2, sampling_ratio=1)
    yield in_float32("roi unshared samples", op, functools.partial(arrays, 21, 64, -1, "float32"))
    op = functools.partial(pyramid, output_size=3)
    yield in_float32("roi columns pyramid", op, functools.partial(arrays, 21, 40, -1, "float32"))


def cases():
    yield from column_cases()
    for channels, dtype, mode in (
        (1, "bool", "mean"),
        (2, "bool", "max"),
        (3, "uint8", "mean"),
        (8, "uint8", "max"),
    ):
        op = functools.partial(jax_ops.roi_align, output_size=5, mode=mode)
        yield in_float32(
            f"roi {dtype} {channels}", op, functools.partial(byte_arrays, channels, dtype)
        )
    op = functools.partial(jax_ops.roi_align, output_size=5, channel_axis=1)
    image, boxes = byte_arrays(3, "uint8")
    yield in_float32("roi uint8 planar", op, lambda: (np.moveaxis(image, -1, 1), boxes))
    for bank, mode in ((3, "max"), (5, "mean"), (10, "max")):
        op = functools.partial(jax_ops.light_head_roi_align, output_size=2, mode=mode)
        make = functools.partial(light_head_arrays, bank)
        yield in_float32(f"roi light head {bank}", op, make, reproducible=False)
    # Quads: with 16 planes a block, with 8 on an H100, and with 8 in 64 KB of shared memory.
    for side, ratio, dtype in ((20, 1, "float16"), (66, 2, "float32"), (37, 2, "bfloat16")):
        op = functools.partial(jax_ops.ps_roi_align, output_size=(2, 1), sampling_ratio=ratio)
        make = functools.partial(arrays, side, 18, -1, dtype)
        yield in_float32(f"roi quads {side}", op, make, reproducible=False)
    for mode, count in (("max", 2100), ("mean", 300)):  # A block sorts only the first 2048 boxes.
        options = {"output_size": 2, "mode": mode, "deterministic": True}
        op = functools.partial(jax_ops.light_head_roi_align, **options)
        make = functools.partial(small_boxes, count)
        yield in_float32(f"roi light head sorted {mode}", op, make)
    op = functools.partial(jax_ops.roi_align, output_size=1, sampling_ratio=1)
    yield Case("roi crowded", op, crowded_arrays)
    for channels, ratio, dtype in ((44, -1, "bfloat16"), (37, 2, "float16"), (132, 2, "float32")):
        op = functools.partial(jax_ops.roi_align, output_size=(3, 5), sampling_ratio=ratio)
        make = functools.partial(queued_arrays, channels, dtype)
        yield in_float32(f"roi tiles {channels}", op, make)
    for mode in ("mean", "max"):
        op = functools.partial(pyramid, output_size=3, mode=mode, deterministic=True)
        yield in_float32(f"roi pyramid {mode}", op, functools.partial(arrays, 21, 8, -1, "float32"))
    variants = [
        ("mean", -1, False, "float32"),
        ("mean", 1, True, "bfloat16"),
        ("max", -1, True, "float32"),
        ("max", 1, False, "float32"),
    ]
    for (name, side, channels, bins), (mode, axis, deterministic, dtype) in itertools.product(
        ROWS, variants
    ):
        options = {"mode": mode, "channel_axis": axis, "deterministic": deterministic}
        yield in_float32(
            f"roi {name} {side} {channels} {mode} {axis}",
            functools.partial(
                getattr(jax_ops, name),
                output_size=bins,
                sampling_ratio=-1 if side < 50 else 2,
                **options,
            ),
            functools.partial(arrays, side, channels, axis, dtype),
            reproducible=deterministic,
        )
