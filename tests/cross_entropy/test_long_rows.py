"""Enough long rows in a half type for each to get a block of its own: see long_rows.cuh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests import expect
from tests.cross_entropy import data
from tests.helpers import assert_close, normal, with_gradients

# Copies of a few rows. With an odd number of classes, each copy has another alignment.
ROWS, COPIES, CHECKED = 11, 48, (0, 3, 47)
# On an H100 a multiprocessor gets three blocks, and at the last size two, or one for a divergence.
SIZES = [(50_257, "bfloat16"), (65_536, "float16"), (128_257, "bfloat16")]
SMOOTHED = {"label_smoothing": 0.1}  # Without such an option, the backward pass splits the rows.
MIXED = SMOOTHED | {"softcap": 3.0, "temperature": 0.7, "z_loss": 1e-3}
OPTIONS = {
    "plain": {},
    "smoothed": SMOOTHED,
    "mixed": MIXED,
    "padded": {"num_classes": 50_003},
    "mostly-padded": {"num_classes": 3},
    "mixed-padded": MIXED | {"num_classes": 50_003},
    "smoothed-mostly-padded": SMOOTHED | {"num_classes": 3},
}


def logits(count, dtype, seed=0):
    x = normal(seed, (ROWS, count), dtype)
    x[1, :5], x[2, -5:], x[3, 1::2] = -np.inf, -np.inf, -np.inf
    x[4, [0, count // 2]], x[5, [count // 2, -1]], x[6, -1] = 9, 9, 9
    return x


def labels(count):
    return np.int32([0, 5, count - 6, 2, count - 1, 1, 7, -100, count, count // 2, 8])


def copies(array):
    return jnp.tile(array, (COPIES,) + (1,) * (array.ndim - 1))


def check(op, expected, arrays, implementation, **options):
    op = functools.partial(op, implementation=implementation, **options)
    cotangent = normal(7, jax.eval_shape(op, *arrays).shape)

    @jax.jit
    def step(*given):  # The program makes the logits, so their gradient overwrites them.
        found = with_gradients(op)(*map(copies, given))
        return [jax.tree.map(lambda a, i=i: a[i * ROWS :][:ROWS], found) for i in CHECKED]

    wanted = expected(*arrays, cotangent=cotangent, **options)
    for got in step(cotangent, *arrays):
        assert_close(got, wanted)
    alone = jax.jit(lambda *given: op(*map(copies, given))[-ROWS:])
    assert_close(alone(*arrays), wanted[0])


@pytest.mark.costly(1)
@pytest.mark.parametrize(("count", "dtype"), SIZES)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_cross_entropy(count, dtype, options, implementation):
    arrays = logits(count, dtype), labels(count)
    options = {"reduction": "none", **options}
    check(data.cross_entropy, expect.cross_entropy, arrays, implementation, **options)


@pytest.mark.costly(1)
@pytest.mark.parametrize(("count", "dtype"), SIZES)
def test_the_first_largest_class_is_the_prediction(count, dtype, implementation):
    x = logits(count, dtype)

    def loss(x, labels):
        return jax_ops.cross_entropy(x, labels, return_stats=True, implementation=implementation)

    _, stats = jax.jit(jax.grad(loss, has_aux=True))(copies(x), copies(labels(count)))
    np.testing.assert_array_equal(stats.prediction, np.tile(np.float32(x).argmax(1), COPIES))


@pytest.mark.costly(1)
@pytest.mark.parametrize(("count", "dtype"), SIZES)
def test_log_probs(count, dtype, implementation):
    arrays = logits(count, dtype), labels(count)[:, None]
    check(data.log_probs, expect.log_probs, arrays, implementation, temperature=0.7)


@pytest.mark.costly(1)
@pytest.mark.parametrize(("count", "dtype"), SIZES)
@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "js"])
def test_divergence(count, dtype, kind, implementation):
    arrays = logits(count, dtype), logits(count, dtype, seed=1)
    check(data.divergence, expect.divergence, arrays, implementation, kind=kind, reduction="none")
