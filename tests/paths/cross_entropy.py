import functools

import numpy as np
from jax import lax

from tests import expect
from tests.cross_entropy.data import (
    classes,
    cross_entropy,
    divergence,
    in_blocks,
    log_probs,
    positive,
)
from tests.helpers import normal
from tests.paths.case import Case
from tests.paths.softmax import shapes_and_dtypes

SMOOTHING, SOFTCAP = 0.1, 3.0
# Shapes with the classes last, from those of softmax.
LAST = (5001, 2), (301, 64), (37, 1001), (3, 8192), (3, 50_257), (1, 3_000_001)


def indices(shape, dtype):
    labels = classes(1, shape[:1] + shape[2:], shape[1])
    labels.flat[1:3] = [-100, 2**31 - 1][: labels.size - 1]
    return normal(0, shape, dtype), labels


def probabilities(shape, dtype):
    x = normal(0, shape, dtype)
    return x, positive(1, shape, dtype) * np.array(2.0**-10, x.dtype)


def picks(shape, dtype):
    return normal(0, shape, dtype), classes(1, (shape[0], 3), shape[1])


def pair(shape, dtype):
    return normal(0, shape, dtype), normal(1, shape, dtype)


def _made(name, op, make, shape, dtype, **options):
    """The program makes the logits, so that their gradient overwrites them."""

    def of_copy(logits, *others, implementation):
        return op(
            -lax.optimization_barrier(-logits), *others, implementation=implementation, **options
        )

    def terms(*arrays, cotangent, truth):
        return getattr(expect, name.split()[0])(*arrays, cotangent=cotangent, **options)

    return Case(
        f"{name} {shape} {dtype}", of_copy, functools.partial(make, shape, dtype), terms=terms
    )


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
    options = {"label_smoothing": SMOOTHING, "softcap": SOFTCAP, "temperature": 0.7}
    for shape in LAST:
        yield _made(
            "cross_entropy options",
            cross_entropy,
            indices,
            shape,
            "bfloat16",
            reduction="none",
            **options,
        )
    for shape in (37, 1001), (3, 50_257):
        uncapped = {"label_smoothing": SMOOTHING, "reduction": "sum"}
        yield _made("cross_entropy smoothed", cross_entropy, indices, shape, "bfloat16", **uncapped)
        yield _made("log_probs capped", log_probs, picks, shape, "bfloat16", softcap=SOFTCAP)
        for kind in "kl", "js":
            capped = {"kind": kind, "teacher_softcap": SOFTCAP}
            yield _made(f"divergence {kind} capped", divergence, pair, shape, "bfloat16", **capped)
        where = normal(3, shape) < 1
        where[np.arange(shape[0]), indices(shape, "float32")[1] % shape[1]] = True
        yield _made(
            "cross_entropy where",
            cross_entropy,
            indices,
            shape,
            "bfloat16",
            where=where,
            reduction="none",
        )
    for i, shape in enumerate(LAST):
        dtype = "bfloat16" if i % 3 else "float32"
        yield _made("log_probs", log_probs, picks, shape, dtype, temperature=0.7)
        kind = ("kl", "reverse_kl", "js")[i // 2 % 3]
        yield _made(
            f"divergence {kind}", divergence, pair, shape, dtype, kind=kind, reduction="sum"
        )
    # A block for each row, which is longer than its shared memory.
    options["reduction"] = "none"
    yield _made("cross_entropy long", cross_entropy, indices, (270, 47_001), "bfloat16", **options)
    yield _made("log_probs long", log_probs, picks, (200, 48_000), "bfloat16")
    yield _made("divergence long", divergence, pair, (200, 30_001), "bfloat16", reduction="sum")
    for kind in ("kl", "js"):
        yield _made(
            f"divergence {kind} in blocks",
            in_blocks(divergence, 2),
            pair,
            (3, 100_514),
            "float32",
            kind=kind,
        )
