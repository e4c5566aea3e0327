import functools

import numpy as np

from tests import expect
from tests.cross_entropy.data import classes, cross_entropy, positive
from tests.helpers import normal
from tests.paths.case import Case
from tests.paths.softmax import shapes_and_dtypes

SMOOTHING, SOFTCAP = 0.1, 3.0


def indices(shape, dtype):
    labels = classes(1, shape[:1] + shape[2:], shape[1])
    labels.flat[1:3] = [-100, 2**31 - 1][: labels.size - 1]
    return normal(0, shape, dtype), labels


def probabilities(shape, dtype):
    x = normal(0, shape, dtype)
    return x, positive(1, shape, dtype) * np.array(2.0**-10, x.dtype)


def soft_terms(x, labels, *, cotangent, truth):
    """The cap rounds each logit, and its slope is 1 minus a square."""
    loss, (d_x, d_labels) = values = truth(x, labels, cotangent=cotangent)
    target = (1 - SMOOTHING) * np.float64(labels) + SMOOTHING / x.shape[1]
    uncapped = np.abs(d_x) * np.cosh(np.float64(x) / SOFTCAP) ** 2
    g = np.abs(np.float64(cotangent))
    return expect.summed(values, (loss, uncapped + 2 * g * target, np.abs(d_labels) + g * SOFTCAP))


def cases():
    soft = {"label_smoothing": SMOOTHING, "softcap": SOFTCAP, "reduction": "sum"}
    for name, turn, options, make, terms in (
        ("rows", 2, {"reduction": "none"}, indices, expect.plain_cross_entropy),
        ("soft", 0, soft, probabilities, soft_terms),
    ):
        for shape, dtype in shapes_and_dtypes(turn):
            yield Case(
                f"cross_entropy {name} {shape} {dtype}",
                functools.partial(cross_entropy, axis=1, **options),
                functools.partial(make, shape, dtype),
                terms=terms,
            )
