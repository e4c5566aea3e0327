"""The comparison that every numerical test relies on has to be able to fail."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests import expect
from tests.cross_entropy.data import classes
from tests.helpers import assert_close, assert_equal, measure, normal


def test_a_cross_entropy_with_only_the_labels_gradient_fails():
    x, labels = normal(0, (4, 50_000), "bfloat16"), classes(1, (4,), 50_000)
    _, (expected,) = expect.cross_entropy(x, labels, cotangent=1)
    right = expected.value.astype(x.dtype)
    assert_close(right, expected)
    only_the_label = right * (np.arange(50_000) == labels[:, None]).astype(x.dtype)
    with pytest.raises(AssertionError, match="wrong in 199996 of 200000 elements"):
        assert_close(only_the_label, expected)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("float64", 2e-12), ("float32", 2e-5), ("float16", 2**-8), ("bfloat16", 2**-5)],
)
def test_a_small_element_is_judged_by_its_own_size(dtype, error):
    expected = np.array([1000, 0.001])
    assert_close(expected.astype(jnp.dtype(dtype)), expected)
    with pytest.raises(AssertionError, match=r"The worst, at \(1,\), .* times its bound"):
        assert_close((expected * [1, 1 + error]).astype(jnp.dtype(dtype)), expected)


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (np.float32([np.nan]), np.ones(1)),
        (np.ones(1), np.float32([np.nan])),
        (np.float32([np.inf]), np.float32([-np.inf])),
        (np.float32([3e38]), np.float32([np.inf])),
        (np.float32([1e-30]), np.zeros(1)),
        (np.int32([10**6]), np.int32([10**6 + 1])),
        (np.ones((1, 1)), np.ones(1)),
        ([np.ones(1)], [np.ones(1)] * 2),
        ([], []),
    ],
)
def test_what_never_matches(got, expected):
    with pytest.raises(AssertionError):
        assert_close(got, expected)


@pytest.mark.parametrize("other", [np.float32([-0.0]), np.float32([1e-45]), np.float64([0])])
def test_equal_means_the_same_bits(other):
    with pytest.raises(AssertionError):
        assert_equal(np.float32([0]), other)


def test_a_sum_that_cancels_is_judged_by_its_terms():
    half = normal(0, (361,))
    terms = np.concatenate([half, -half[::-1]])
    expected = measure(lambda terms: np.float64(terms).sum(), terms)
    assert_close(np.cumsum(terms)[-1], expected)
    with pytest.raises(AssertionError):
        assert_close(np.float32(0.005), expected)


def test_a_half_type_adds_only_the_rounding_of_the_element_itself():
    terms = np.array([[100, -100, 1]], jnp.bfloat16)
    off = np.array([1.25], jnp.bfloat16)
    assert_close(off, measure(lambda terms: terms.sum(1), terms, rounded="bfloat16"))
    with pytest.raises(AssertionError):
        assert_close(off, measure(lambda terms: terms.sum(1), terms))


def test_a_jump_nearby_does_not_widen_the_bound():
    expected = measure(np.floor, np.full(50, 1.99, "float32"))
    assert expected.terms.max() <= 1
