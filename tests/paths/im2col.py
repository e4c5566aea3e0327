import functools
import itertools

import numpy as np

import jax_ops
from tests import expect
from tests.helpers import normal
from tests.paths.case import Case

WINDOWS = {
    "plain": ((9, 11), {"kernel_size": 3, "padding": 1}),
    "dilated": ((5, 6, 13), {"kernel_size": (2, 2, 5), "stride": (2, 3, 4), "dilation": (2, 2, 3)}),
    "tiled": ((7, 11), {"kernel_size": (2, 3), "stride": (2, 3), "padding": ((1, 0), (2, 2))}),
    "merged": ((24,), {"kernel_size": 20, "stride": 2, "padding": 6}),  # Pixels move in pairs.
}
# Each width of an access, and a patch that is longer than a block.
PIXELS = [(3, "float16"), (6, "bfloat16"), (2, "float32"), (140, "float32"), (4, "bfloat16")]


def arrays(image, channels, dtype, axis):
    return (np.moveaxis(normal(0, (5, *image, channels), dtype), -1, axis),)


def cases():
    layouts = [(*pixel, -1) for pixel in PIXELS] + [(*pixel, 1) for pixel in PIXELS[:3:2]]
    for (name, (image, window)), (channels, dtype, axis) in itertools.product(
        WINDOWS.items(), layouts
    ):
        yield Case(
            f"im2col {name} {channels} {dtype} {axis}",
            functools.partial(jax_ops.im2col, channel_axis=axis, **window),
            functools.partial(arrays, image, channels, dtype, axis),
            terms=expect.multilinear,
        )
