import numpy as np

import jax_ops
from tests.helpers import normal


def classes(seed, shape, count):
    return np.random.default_rng(seed).integers(count, size=shape, dtype=np.int32)


def positive(seed, shape, dtype="float32"):
    return (0.1 + np.abs(normal(seed, shape))).astype(normal(0, (), dtype).dtype)


def cross_entropy(logits, labels, weights=None, class_weights=None, **options):
    """With every array positional, as the oracle takes them."""
    return jax_ops.cross_entropy(
        logits, labels, weights=weights, class_weights=class_weights, **options
    )


def linear_cross_entropy(hidden, kernel, labels, bias, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)
