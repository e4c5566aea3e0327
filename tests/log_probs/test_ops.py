import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes, in_blocks, linear_log_probs, log_probs
from tests.helpers import assert_close, kernel_calls, normal, with_gradients

whole_and_split = pytest.mark.parametrize(
    "op", [log_probs, in_blocks(log_probs, 1)], ids=["whole", "split"]
)


def check(op, implementation, x, indices, **options):
    cotangent = normal(
        9, (*x.shape[:-1], indices.shape[-1] + 2), "float64" if x.dtype == "float64" else "float32"
    )
    step = with_gradients(functools.partial(op, implementation=implementation, **options))
    got = jax.jit(step)(cotangent, x, indices)
    assert_close(got, expect.log_probs(x, indices, cotangent=cotangent, **options))
    return got


@given(
    rows=st.lists(st.integers(1, 7), max_size=2),
    count=st.integers(2, 40) | st.integers(41, 2000),
    picks=st.integers(0, 9),
    padded=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    softcap=st.sampled_from([None, 2.0]),
    temperature=st.sampled_from([1.0, 0.7]),
)
def test_any_options(implementation, rows, count, picks, padded, dtype, softcap, temperature):
    options = {
        "softcap": softcap,
        "temperature": temperature,
        "num_classes": count - 1 if padded else None,
    }
    with jax.enable_x64(dtype == "float64"):
        x, indices = normal(0, (*rows, count), dtype), classes(1, (*rows, picks), count)
        check(log_probs, implementation, x, indices, **options)


@whole_and_split
@pytest.mark.parametrize("count", [8, 60_000])
def test_masks_ignored_rows_and_bad_indices(implementation, op, count):
    x, indices = normal(0, (9, count)), np.tile(np.int32([1, count - 1, 1]), (9, 1))
    x[0, 1], x[1, count // 2 :], x[2], x[3:6, 2], x[6, 3] = (
        -np.inf,
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
    )
    indices[3], indices[4, 0], indices[7, 1], indices[8] = -100, count, -1, -100
    _, (gradient,) = check(op, implementation, x, indices, temperature=0.5)
    assert np.isfinite(gradient).all(1).tolist() == [1, 1, 1, 1, 1, 0, 0, 1, 1]
    assert gradient.any(1).tolist() == [1, 1, 0, 0, 0, 1, 1, 0, 1]


def test_a_masked_class_adds_nothing_to_the_entropy(implementation):
    def entropy(x):
        return jax_ops.log_probs(x, np.int32(0), implementation=implementation).entropy

    value, gradient = jax.value_and_grad(entropy)(np.float32([0, 0, -np.inf]))
    assert_close(value, np.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-7)


def test_a_temperature_rounds_no_logit(implementation):
    x = 8 * np.round(normal(0, (5, 300))) + np.float32(1e8)
    found = jax_ops.log_probs(
        x, np.zeros(5, "int8"), temperature=7.0, implementation=implementation
    )
    shifted = np.float64(x) - x.max(1, keepdims=True)
    expected, _ = expect.log_probs(
        shifted, np.zeros((5, 1), int), cotangent=np.ones((5, 3)), temperature=7.0
    )
    assert_close((found.log_probs, found.entropy), (expected[:, 0], expected[:, 2]))


@whole_and_split
def test_check_grads(x64, implementation, op):
    def function(x, softcap, temperature):
        options = {"softcap": softcap, "temperature": temperature, "num_classes": 5}
        return op(x, classes(1, (3, 2), 5), implementation=implementation, **options)

    arrays = normal(0, (3, 6), "float64"), jnp.float64(3), jnp.float64(0.7)
    check_grads(jax.jit(function), arrays, 1 if implementation == "cuda" else 2, ["rev"])


def test_each_pass_is_one_kernel_call(as_if_built):
    step = with_gradients(functools.partial(log_probs, temperature=0.7))
    arrays = normal(0, (4, 3)), normal(1, (4, 8), "bfloat16"), classes(2, (4, 1), 8)
    assert kernel_calls(step, *arrays) == ["log_probs"] * 2


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"logits": np.ones(())}, ValueError),
        ({"logits": np.ones((2, 0))}, ValueError),
        ({"indices": np.ones(3, int)}, ValueError),
        ({"indices": np.ones((2, 1, 1), int)}, ValueError),
        ({"indices": np.ones(2)}, TypeError),
        ({"temperature": -1}, ValueError),
        ({"num_classes": 4}, ValueError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_mistakes(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} must"):
        jax_ops.log_probs(**{"logits": np.ones((2, 3)), "indices": np.ones(2, int)} | change)


def fused(x, indices, **options):
    return linear_log_probs(x, jnp.eye(6), indices, None, chunk_size=4, **options)


@pytest.mark.parametrize(
    "op", [log_probs, in_blocks(log_probs, 1), fused], ids=["whole", "split", "fused"]
)
@pytest.mark.parametrize("ignore_index", [0, 7, None])
@pytest.mark.sampled
def test_ignore_index(implementation, op, ignore_index):
    """It may be a class, and -100 is then out of range like any other."""
    x, indices = normal(0, (4, 6)), np.int32([[0, 1], [0, 0], [7, 2], [-100, 3]])
    cotangent, options = normal(1, (4, 4)), {"ignore_index": ignore_index}
    step = with_gradients(functools.partial(op, implementation=implementation, **options))
    usual = np.where(indices == ignore_index, -100, np.where(indices == -100, -1, indices))
    expected = expect.log_probs(x, usual, cotangent=cotangent)
    assert_close(jax.jit(step)(cotangent, x, indices), expected)
