import functools

import jax_ops
from tests import expect
from tests.helpers import normal
from tests.paths.case import Case

# The images, the window's size, the channel multiplier, the dtype and the options. All depthwise.
ROWS = [
    ((3, 9, 13, 16), (3, 3), 1, "bfloat16", {"padding": 1}),  # One run of taps: of 3,
    ((3, 37, 200), (4,), 1, "float32", {"padding": ((3, 0),)}),  # of 4,
    ((2, 15, 17, 12), (7, 7), 1, "bfloat16", {"padding": 3}),  # and of 7.
    ((2, 70, 24), (31,), 1, "float16", {"padding": 15}),  # Several runs.
    ((2, 11, 14, 8), (3, 5), 1, "bfloat16", {"stride": 2, "padding": 2}),  # Phases of taps,
    ((2, 41, 6), (9,), 1, "float32", {"stride": 4, "dilation": 6, "padding": 9}),  # and of targets.
    ((2, 5, 6, 7, 8), (3, 2, 3), 1, "float32", {"stride": (1, 2, 1), "padding": 1}),
    ((2, 19, 3, 8), (5, 1), 1, "float32", {"dilation": 2}),  # The window slides down a column.
    ((2, 9, 10, 7), (3, 3), 1, "bfloat16", {}),  # Single channels.
    ((2, 9, 10, 3), (2, 3), 5, "float32", {"stride": 2}),
    ((60, 67, 64, 64), (3, 3), 1, "float32", {"padding": 1}),  # Tiles of several rows.
]


def arrays(shape, size, multiplier, dtype):
    return normal(0, shape, dtype), normal(1, (*size, 1, shape[-1] * multiplier), dtype)


def cases():
    for *sizes, options in ROWS:
        yield Case(
            f"conv depthwise {sizes}",
            functools.partial(jax_ops.conv, groups=sizes[0][-1], **options),
            functools.partial(arrays, *sizes),
            terms=expect.multilinear,
        )
