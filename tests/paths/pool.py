import functools
import itertools

import jax_ops
from tests.paths.case import Case
from tests.pool import data

WINDOWS = {
    "runs-3-1": ((11, 4, 3), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "runs-3-2": ((10, 9), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "runs-2-2": ((9, 7), {"kernel_size": 2, "padding": ((1, 0), (0, 1))}),
    "general": ((9, 11), {"kernel_size": (4, 5), "stride": (1, 2), "padding": 2}),
    "separable": ((8, 9), {"kernel_size": 7, "stride": 1, "padding": 3}),
    "long": ((330,), {"kernel_size": 300, "stride": 20, "padding": 5}),
}
# Channels in packs, in chunks of packs and one by one, and planes.
PIXELS = [(8, "float32", -1), (128, "bfloat16", -1), (3, "float16", -1), (3, "float32", 1)]


def cases():
    for op, (name, (image, window)), (channels, dtype, axis) in itertools.product(
        data.TERMS, WINDOWS.items(), PIXELS
    ):
        yield Case(
            f"{op} {name} {channels} {dtype} {axis}",
            functools.partial(getattr(jax_ops, op), channel_axis=axis, **window),
            functools.partial(data.image, (5, *image, channels), dtype, axis),
            terms=data.TERMS[op],
        )
