import functools
import itertools

import jax_ops
from tests.cross_entropy.data import classes, positive
from tests.helpers import normal
from tests.paths.case import Case

# Between them, their two passes have each number of taps that has a kernel.
RESIZINGS = {
    "doubled": ((9, 12), (18, 24), "linear"),
    "quadrupled": ((5, 7), (20, 27), "linear"),
    "cubic": ((5, 4, 6), (7, 9, 17), "cubic"),
    "stretched": ((4, 45), (9, 7), "linear"),
    "many taps": ((2, 3), (30, 40), "linear"),  # The gradient takes a call for each axis.
    "many cubic taps": ((3, 2), (20, 21), "cubic"),
    "nearest": ((300,), (700,), "nearest"),
}
# Each width of an access.
PIXELS = [(16, "bfloat16"), (6, "float16"), (3, "bfloat16"), (4, "float32"), (3, "float32")]
# The logits' size, the labels', the classes, the dtype and the options.
LOSSES = {
    "plain": ((9, 35), (36, 140), 19, "bfloat16", {"reduction": "none"}),
    "smoothed": ((5, 6), (33, 7), 8, "float16", {"label_smoothing": 0.1, "reduction": "none"}),
    "volume": ((3, 4, 5), (7, 3, 11), 5, "float32", {"align_corners": True, "reduction": "none"}),
    "signal": ((20,), (90,), 3, "float32", {"label_smoothing": 0.1}),
}


def _image(shape, channels, dtype):
    return (normal(0, (3, *shape, channels), dtype),)


def _logits_and_labels(shape, size, count, dtype):
    return *_image(shape, count, dtype), classes(1, (3, *size), count + 1)


def _loss(logits, labels, *, count, **options):
    options |= {"class_weights": positive(2, (count,)), "ignore_index": count}
    return jax_ops.resized_cross_entropy(logits, labels, **options)


def cases():
    for (name, (shape, size, method)), pixel in itertools.product(RESIZINGS.items(), PIXELS):
        yield Case(
            f"resize {name} {pixel[0]} {pixel[1]}",
            functools.partial(jax_ops.resize, size=size, method=method),
            functools.partial(_image, shape, *pixel),
        )
    for name, (shape, size, count, dtype, options) in LOSSES.items():
        yield Case(
            f"resized_cross_entropy {name}",
            functools.partial(_loss, count=count, **options),
            functools.partial(_logits_and_labels, shape, size, count, dtype),
        )
