"""The stand-ins, against Optax itself."""

import functools

import jax
import numpy as np
import optax
import pytest

from jax_ops import losses
from tests.cross_entropy.data import classes, positive
from tests.helpers import assert_close, measure, normal, with_gradients

SHAPE = (3, 4, 5)


def compare(name, implementation, labels, axis, where, dtype="float32", shape=SHAPE):
    x = normal(0, shape, dtype)
    where = None if where is None else normal(2, where) < 0.3
    theirs = functools.partial(getattr(optax, name), labels=labels, axis=axis, where=where)
    ours = functools.partial(
        getattr(losses, name), labels=labels, axis=axis, where=where, implementation=implementation
    )
    cotangent = normal(3, jax.eval_shape(theirs, x).shape)
    got = jax.jit(with_gradients(ours))(cotangent, x)
    assert got[0].dtype == "float32"
    assert_close(got, measure(jax.jit(with_gradients(theirs)), cotangent, x))


@pytest.mark.parametrize(
    ("labels", "axis", "where"),
    [
        (SHAPE, -1, None),
        ((5,), -1, (3, 4)),
        ((2, *SHAPE), -1, None),
        (SHAPE, 1, SHAPE),
        (SHAPE, (0, 2), (1, 4, 5)),
        (SHAPE, (2, 1), (3,)),
        (SHAPE, None, None),
    ],
)
def test_probabilities(implementation, labels, axis, where):
    compare("softmax_cross_entropy", implementation, positive(1, labels), axis, where)


@pytest.mark.parametrize(
    ("logits", "axis", "where"),
    [
        ((4, 4), -1, (4, 4)),
        ((4, 4), -1, (4,)),
        ((4, 4), -2, (4,)),
        ((4, 4), 1, (4, 4)),
        ((4, 4), 0, None),
        ((4, 4), None, (4, 4)),
        ((4, 1), -1, None),
    ],
)
def test_labels_with_more_axes(implementation, logits, axis, where):
    """`axis` and `where` are read against the logits."""
    labels = positive(1, (4, 4, 4))
    compare("softmax_cross_entropy", implementation, labels, axis, where, shape=logits)


def test_one_hot_integers(implementation):
    compare(
        "softmax_cross_entropy", implementation, np.eye(5, dtype="int32")[:4], -1, None, "bfloat16"
    )


@pytest.mark.parametrize(
    ("labels", "axis", "where"),
    [
        ((3, 4), -1, None),
        ((1, 4), -1, (3, 4)),
        ((3, 5), 1, SHAPE),
        ((4, 5), 0, SHAPE),
        ((4,), (2, 0), SHAPE),
        ((3,), (1, 2), (3,)),
    ],
)
def test_integer_labels(implementation, labels, axis, where):
    """Some are negative, and some are masked."""
    name = "softmax_cross_entropy_with_integer_labels"
    compare(name, implementation, classes(1, labels, 6) - 3, axis, where)


@pytest.mark.parametrize(
    "change",
    [
        {"labels": np.ones(3, int)},
        {"axis": (1, 1)},
        {"axis": 2},
        {"where": np.ones((1, 1, 1), bool)},
    ],
    ids=["labels", "twice", "axis", "where"],
)
def test_mistakes(change):
    arguments = {"logits": np.ones((2, 3)), "labels": np.ones(2, int)} | change
    with pytest.raises(ValueError, match=next(iter(change))):
        losses.softmax_cross_entropy_with_integer_labels(**arguments)
