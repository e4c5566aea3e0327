import jax
import numpy as np

import jax_ops
from tests.helpers import normal


def classes(seed, shape, count):
    return np.random.default_rng(seed).integers(count, size=shape, dtype=np.int32)


def positive(seed, shape, dtype="float32"):
    return (0.1 + np.abs(normal(seed, shape))).astype(normal(0, (), dtype).dtype)


def assert_each_close(got, expected, rtol=1e-5):
    """Judges each element by its own size."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.shape == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, np.float64), np.asarray(b, np.float64), rtol=rtol)


def cross_entropy(logits, labels, weights=None, class_weights=None, **options):
    """With every array positional, as the oracle takes them."""
    return jax_ops.cross_entropy(
        logits, labels, weights=weights, class_weights=class_weights, **options
    )


def linear_cross_entropy(hidden, kernel, labels, bias, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)
