import functools
import itertools
import math

import numpy as np

import jax_ops
from tests.helpers import normal
from tests.hinge.data import mixed_forest, trees
from tests.paths.case import Case

# Outputs of a group, window size, depth and extra axes.
CONVOLUTIONS = [
    (1, 3, 4, ()),  # Tiled, with 32 copies of one tree.
    (3, 3, 4, ()),
    (16, 3, 5, ()),
    (37, 3, 6, ()),  # Several chunks of trees, the last one short.
    (64, 5, 7, ()),  # Few warps fit.
    (6, 3, 10, ()),  # Tiled forward. Direct backward, since there are fewer pixels than leaves.
    (11, 3, 9, ()),  # Backward with atomics in shared memory, and a short last chunk.
    (20, 11, 7, ()),  # A window that leaves room for one block.
    (37, 3, 5, (3,)),  # Two pairs of values, the last one short. Tiled if deterministic.
    (9, 5, 8, (2,)),
    (5, 19, 3, ()),  # A window that fits in no shared memory.
    (13, 3, 4, (11,)),  # Values whose cotangents load after the walks.
    (35, 3, 4, (17,)),  # Direct, with two bands of outputs.
    (3, 3, 4, (5, 7)),  # Several spans of a leaf.
]
# The shape of x, outputs, inputs of a group, depth and the window's options. These paths depend on
# how many pixels or groups there are.
LAYERS = [
    ((5, 4, 4, 9), 70, 9, 6, {"kernel_size": (3, 3)}),  # Few pixels, so few trees a block,
    ((3, 10, 10, 2 * 37), 2 * 35, 37, 4, {"kernel_size": (3, 3)}),  # and a part of the channels.
    ((9, 63, 63, 1), 61, 1, 3, {"kernel_size": (3, 3)}),  # Enough for 32 trees a block.
    ((1, 5, 6, 7, 2), 33, 2, 6, {"kernel_size": (5, 5, 5)}),  # A wide window.
    ((3, 21, 21, 4), 2 * 135, 2, 10, {"kernel_size": (3, 3)}),  # Several tiles for deep trees.
    ((1, 1100, 1), 267, 1, 12, {"kernel_size": (5,)}),  # Room for one block of those.
    ((1, 4200, 2), 5, 2, 12, {"kernel_size": (5,)}),  # Room for the gradients of two trees.
    ((1, 2100, 2), 5, 2, 11, {"kernel_size": (5,)}),  # For reproducible ones of two.
    # The windows that cover an element, when reproducible sums gather them.
    (
        (2, 9, 20, 23, 3),
        35,
        3,
        3,
        {"kernel_size": (2, 3, 4), "stride": (3, 2, 2), "dilation": (1, 2, 3)},
    ),
    ((2, 200, 200, 7), 7, 1, 2, {"kernel_size": (11, 11)}),  # Their partial sums in two slabs.
    # Lanes along the channels: with a short last strip, with several trees and inputs a group, on
    # several strips a warp, and with a patch so wide that the direct kernel takes over.
    ((3, 13, 19, 37), 37, 1, 6, {"kernel_size": (3, 3)}),
    (
        (2, 5, 8, 37, 14),
        21,
        2,
        7,
        {"kernel_size": (2, 3, 4), "stride": (2, 1, 3), "dilation": (2, 3, 2)},
    ),
    ((9, 70, 1100), 1100, 1, 2, {"kernel_size": (5,)}),
    # The terms of reproducible sums: in several bands of groups, and in two unequal slabs.
    ((2, 9, 11, 2 * 83), 5 * 83, 2, 3, {"kernel_size": (2, 3), "stride": (1, 2)}),
    ((3, 93, 93, 43), 8 * 43, 1, 2, {"kernel_size": (2, 2)}),
    ((2, 700, 9), 18, 1, 3, {"kernel_size": (3,), "dilation": 300}),
]
# Channels, trees, depth and extra axes.
FORESTS = [(300, 301, 6, ()), (784, 100, 12, (10,)), (1400, 515, 4, (3,)), (5, 3, 2, (300,))]
# Pixels, channels, trees, depth, extra axes and mixes.
MIXED = [
    (77, 300, 301, 6, (10,), 1),  # Staged features, and several parts.
    (4200, 9, 150, 3, (), 3),  # One part of several rounds.
    (77, 2100, 70, 4, (), 1),  # Features that stay in global memory.
    (45, 5, 3, 2, (37,), 5),  # Several spans of a leaf, and several values a thread.
]


def arrays(shape, channel_axis, count, depth, features, **options):
    thresholds, ordinals, weights = trees(1, count, depth, features, **options)
    ordinals.flat[1], ordinals.flat[-1] = -1, 2**31 - 1
    return np.moveaxis(normal(0, shape), -1, channel_axis), thresholds, ordinals, weights


def mixed_arrays(pixels, channels, count, depth, extra, mixes, kind):
    """Only the walks that meet one NaN are bad, since a bad ordinal would spoil most results."""
    x = normal(0, (pixels, channels))
    x[3, 1] = np.nan
    parameters = trees(1, (count,), depth, channels, kind=kind, extra=extra)
    return x, *parameters, normal(2, (count, mixes))


def cases():
    for row, (kind, deterministic) in itertools.product(MIXED, [("tree", False), ("fern", True)]):
        yield Case(
            f"hinge mixed {row} {kind} {deterministic}",
            functools.partial(mixed_forest, kind=kind, deterministic=deterministic),
            functools.partial(mixed_arrays, *row, kind),
            reproducible=deterministic,
            in_float64=False,
        )
    variants = ("tree", -1, False), ("fern", 1, False), ("tree", 1, True), ("fern", -1, True)
    for row, (kind, axis, deterministic) in itertools.product(CONVOLUTIONS + FORESTS, variants):
        options = {"kind": kind, "channel_axis": axis, "deterministic": deterministic}
        first, second, depth, extra = row
        if row in FORESTS:
            op, sizes = jax_ops.hinge_forest, ((77, first), axis, (second,), depth, first)
        else:
            op = functools.partial(jax_ops.hinge_conv, kernel_size=second, padding="SAME")
            sizes = (3, 13, 19, 4), axis, (2 * first, 2), depth, second**2
        yield Case(
            f"hinge {row} {kind} {axis} {deterministic}",
            functools.partial(op, **options),
            functools.partial(arrays, *sizes, kind=kind, extra=extra),
            reproducible=deterministic,
            in_float64=False,
        )
    for row, (kind, axis, deterministic) in itertools.product(LAYERS, variants):
        options = {"kind": kind, "channel_axis": axis, "deterministic": deterministic}
        shape, outputs, fan_in, depth, window = row
        sizes = shape, axis, (outputs, fan_in), depth, math.prod(window["kernel_size"])
        yield Case(
            f"hinge layer {shape} {outputs} {depth} {kind} {axis} {deterministic}",
            functools.partial(jax_ops.hinge_conv, **{"padding": "SAME", **window, **options}),
            functools.partial(arrays, *sizes, kind=kind),
            reproducible=deterministic,
            in_float64=False,
        )
