import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import expect
from tests.helpers import assert_close, assert_equal, measure, normal, with_gradients

both = pytest.mark.parametrize("log", [False, True])


def check(x, axis, log, implementation, cotangent=None):
    op = jax_ops.log_softmax if log else jax_ops.softmax
    cotangent = normal(1, x.shape, x.dtype) if cotangent is None else cotangent
    step = with_gradients(functools.partial(op, axis=axis, implementation=implementation))
    got = jax.jit(step)(cotangent, x)
    assert_close(got, expect.softmax(x, axis=axis, log=log, cotangent=cotangent))
    return got


@given(
    before=st.lists(st.integers(1, 9), max_size=2),
    classes=st.integers(1, 40) | st.integers(41, 3000),
    after=st.lists(st.integers(1, 12), max_size=2),
    log=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
)
def test_any_shape(implementation, before, classes, after, log, dtype):
    with jax.enable_x64(dtype == "float64"):
        check(normal(0, (*before, classes, *after), dtype), len(before), log, implementation)


@both
@pytest.mark.parametrize("axis", [(0, 2), (2, 1), (), None])
def test_several_axes_and_where(implementation, log, axis):
    x, where = normal(0, (3, 4, 5)), normal(1, (4, 1)) < 1
    ours, theirs = (getattr(m, "log_softmax" if log else "softmax") for m in (jax_ops, jax.nn))
    cotangent = normal(2, x.shape) * where
    ours = functools.partial(ours, axis=axis, where=where, implementation=implementation)
    got = jax.jit(with_gradients(ours))(cotangent, x)
    theirs = jax.jit(with_gradients(functools.partial(theirs, axis=axis, where=where)))
    assert_close(got, measure(theirs, cotangent, x))


@both
@pytest.mark.parametrize(("classes", "axis"), [(9, 1), (9, 0), (40_000, 1)])
def test_masks_bad_values_and_huge_logits_stay_in_their_rows(implementation, log, classes, axis):
    x, cotangent = normal(0, (8, classes)), normal(1, (8, classes))
    x[0], x[1, :-2], x[2, 3], x[3, 4] = -np.inf, -np.inf, np.nan, np.inf
    x[4], x[5, 1:] = 1e8, np.finfo("float32").min if not log else -50
    cotangent[:2, 0] = np.inf
    y, (gradient,) = check(
        np.moveaxis(x, 1, axis), axis, log, implementation, np.moveaxis(cotangent, 1, axis)
    )
    y, gradient = (np.moveaxis(a, axis, 1) for a in (y, gradient))
    assert np.all(y[0] == (-np.inf if log else 0))
    assert not gradient[0].any()
    assert np.isnan(y).all(1).tolist() == np.isnan(y).any(1).tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("op", [jax_ops.softmax, jax_ops.log_softmax])
@pytest.mark.parametrize(("shape", "axis"), [((3, 0), -1), ((0, 0), 0), ((2, 3, 0), (0, 2))])
def test_an_empty_axis_gives_an_empty_result(implementation, op, shape, axis):
    x = np.ones(shape, "float16")
    step = with_gradients(functools.partial(op, axis=axis, implementation=implementation))
    assert_equal(jax.jit(step)(x, x), (x, (x,)))


def test_small_probabilities_are_accurate(implementation):
    x = -np.arange(80, dtype="float32")
    expected, _ = expect.softmax(x, cotangent=x)
    assert_close(jax_ops.softmax(x, implementation=implementation), expected, rtol=5e-7)


@pytest.mark.parametrize("second", [0, -1e-30, -1e-8, -0.3, -0.5, -1, -18])
def test_log_softmax_counts_ties_and_near_ties_once(implementation, second):
    x = np.float32([second, 0, second, -30])
    rest = np.exp(np.float64(x[[0, 2, 3]])).sum()
    got = jax_ops.log_softmax(x, implementation=implementation)
    # The kernels' sum takes powers of two, whose exponent is rounded.
    exponent = abs(second) * 2**-24 if implementation == "cuda" else 0
    np.testing.assert_allclose(got, x - np.log1p(rest), rtol=5e-7 + exponent)


@both
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the fusions of a CPU")
def test_the_reference_keeps_no_copy(log):
    x = normal(0, (64, 4096))
    op = functools.partial(jax_ops.log_softmax if log else jax_ops.softmax, implementation="xla")
    plain = jax.nn.log_softmax if log else jax.nn.softmax
    ours, theirs = (
        jax.jit(with_gradients(f)).lower(x, x).compile().memory_analysis().temp_size_in_bytes
        for f in (op, plain)
    )
    assert ours < theirs + x.nbytes / 2


def test_softmax_keeps_its_result(route):
    x = jnp.asarray(normal(0, (4, 8)))
    y, pullback = jax.vjp(functools.partial(jax_ops.softmax, implementation=route), x)
    (kept,) = jax.tree.leaves(pullback)
    assert np.array_equal(kept, y)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(3), 1), ValueError, "x must have an axis 1"),
        ((np.ones(3), (0, -1)), ValueError, "axis must not name an axis twice"),
        ((np.ones(3), 0.0), TypeError, "axis must be a static integer"),
        ((np.ones(3), 0, np.ones(3)), TypeError, "where must have dtype bool"),
        ((np.ones(3), 0, np.ones(2, bool)), ValueError, "where must broadcast"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_ops.softmax(*arguments)


def test_a_slice_at_an_odd_offset(implementation):
    """XLA passes it in place, 40 bytes into its buffer."""
    x = normal(0, (65, 10))
    got = jax.jit(lambda x: jax_ops.softmax(x[1:], implementation=implementation))(x)
    assert_close(got, expect.softmax(x[1:], cotangent=x[1:])[0])
