import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jax_ops
from tests import expect, oracles
from tests.cross_entropy.data import divergence, in_blocks, positive
from tests.helpers import assert_close, kernel_calls, normal, with_gradients

KINDS, DTYPES = ["kl", "reverse_kl", "js"], ["float32", "bfloat16", "float16", "float64"]
each_kind = pytest.mark.parametrize("kind", KINDS)
whole_and_split = pytest.mark.parametrize(
    "op", [divergence, in_blocks(divergence, 2)], ids=["whole", "split"]
)


def check(op, implementation, *arrays, **options):
    """Checks the logits' gradient alone, which is another path, and then all of them."""
    op = functools.partial(op, implementation=implementation, **options)
    result = jax.eval_shape(op, *arrays)
    cotangent = positive(9, result.shape, result.dtype)

    @jax.jit
    def step(cotangent, *arrays):
        alone = with_gradients(lambda logits: op(logits, *arrays[1:]))(cotangent, arrays[0])
        return alone, with_gradients(op)(cotangent, *arrays)

    alone, got = step(cotangent, *arrays)
    loss, gradients = expect.divergence(*arrays, cotangent=cotangent, **options)
    assert_close(alone, (loss, gradients[:1]))
    assert_close(got, (loss, gradients))
    return got


@given(
    rows=st.lists(st.integers(1, 7), max_size=2),
    count=st.integers(2, 40) | st.integers(41, 2000),
    weighted=st.booleans(),
    padded=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    other_teacher=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "kind": st.sampled_from(KINDS),
            "beta": st.sampled_from([0.5, 0.01, 0.9]),
            "reduction": st.sampled_from(["none", "sum", "mean"]),
            "softcap": st.sampled_from([None, 2.0]),
            "teacher_softcap": st.sampled_from([None, 3.0]),
            "temperature": st.sampled_from([1.0, 0.7]),
        }
    ),
)
def test_any_options(implementation, rows, count, weighted, padded, dtype, other_teacher, options):
    shape, wide = (*rows, count), "float64" if dtype == "float64" else "float32"
    arrays = normal(0, shape, dtype), normal(1, shape, "float16" if other_teacher else dtype)
    weights = positive(2, tuple(rows), wide) if weighted else None
    with jax.enable_x64(dtype == "float64"):
        check(
            divergence,
            implementation,
            *arrays,
            weights,
            num_classes=count - 1 if padded else None,
            **options,
        )


@whole_and_split
@each_kind
@pytest.mark.parametrize("count", [8, 40_000])
def test_masks_and_bad_logits(implementation, op, kind, count):
    x, teacher, weights = normal(0, (12, count)), normal(1, (12, count)), positive(2, (12,))
    x[0, count // 2 :] = teacher[0, count // 2 :] = x[1, 1] = teacher[2, 1] = -np.inf
    x[3] = teacher[4] = x[5] = teacher[5] = teacher[8] = -np.inf
    x[6, 2], teacher[7, 2], x[9, 0], teacher[10, 1], weights[8:] = np.nan, np.inf, np.nan, np.nan, 0
    loss, (gradient, *_) = check(
        op, implementation, x, teacher, weights, kind=kind, reduction="none"
    )
    infinite = {"kl": [1, 3], "reverse_kl": [2, 4], "js": []}[kind]
    assert np.flatnonzero(np.isinf(loss)).tolist() == infinite
    assert np.flatnonzero(np.isnan(gradient).any(1)).tolist() == [6, 7]
    assert not loss[8:].any()


@each_kind
def test_a_probability_that_underflows(implementation, kind):
    x = np.float32([0, -200])
    op = functools.partial(jax_ops.divergence, kind=kind, implementation=implementation)
    loss, gradient = jax.value_and_grad(op)(x, x)
    assert loss == 0
    assert not gradient.any()
    check(divergence, implementation, x, x[::-1], kind=kind)


def fused(x, teacher, **options):
    same = jnp.eye(x.shape[-1], dtype=x.dtype), jnp.eye(teacher.shape[-1], dtype=x.dtype)
    options |= {"chunk_size": 3, "chunk_axis": "classes"}
    return jax_ops.linear_divergence(x, same[0], teacher, same[1], **options)


@each_kind
@pytest.mark.sampled
@pytest.mark.parametrize(
    "op", [divergence, in_blocks(divergence, 2), fused], ids=["whole", "split", "fused"]
)
def test_nearly_equal_rows(implementation, op, kind):
    """Their divergence is less than the rounding of its terms, and their gradient is not."""
    teacher = normal(0, (64, 6))
    x = teacher + 1e-4 * normal(1, teacher.shape)
    options = {"kind": kind, "reduction": "none"}
    step = with_gradients(lambda x: op(x, teacher, implementation=implementation, **options))
    loss, (gradient,) = jax.jit(step)(np.ones(64, "float32"), x)
    assert loss.min() >= 0
    assert loss.max() < 1e-6
    _, (expected, _) = oracles.divergence.divergence(x, teacher, cotangent=1, **options)
    np.testing.assert_allclose(gradient, expected, atol=4e-7)
    assert np.abs(gradient).max(1).min() > 0


@pytest.mark.parametrize("op", [divergence, fused], ids=["whole", "fused"])
@pytest.mark.parametrize("width", [5, 11])
def test_a_teacher_padded_to_another_width(implementation, op, width):
    x, teacher = normal(0, (3, 8)), normal(1, (3, width))
    step = jax.value_and_grad(
        lambda x: op(x, teacher, num_classes=5, implementation=implementation)
    )
    loss, (gradient, _) = expect.divergence(
        x, np.pad(teacher[:, :5], ((0, 0), (0, 3))), cotangent=1, num_classes=5
    )
    assert_close(jax.jit(step)(x), (loss, gradient))


@pytest.mark.parametrize(("op", "name"), [(divergence, "logits"), (fused, "kernel")])
@pytest.mark.parametrize("num_classes", [None, 6])
def test_a_teacher_must_have_every_class(op, name, num_classes):
    with pytest.raises(ValueError, match=f"^teacher_{name} must.*num_classes"):
        op(normal(0, (3, 8)), normal(1, (3, 5)), num_classes=num_classes)


@whole_and_split
@each_kind
def test_check_grads(x64, implementation, op, kind):
    def function(x, weights, softcap, teacher_softcap, temperature):
        options = {
            "softcap": softcap,
            "teacher_softcap": teacher_softcap,
            "temperature": temperature,
        }
        options |= {"kind": kind, "beta": 0.3, "num_classes": 5, "implementation": implementation}
        return op(x, normal(1, (3, 6), "float64"), weights, **options)

    arrays = normal(0, (3, 6), "float64"), positive(2, (3,), "float64"), *jnp.float64([3, 2, 0.7])
    check_grads(jax.jit(function), arrays, 1, ["rev"])


@whole_and_split
@each_kind
@pytest.mark.costly(1)
def test_second_derivatives(x64, op, kind):
    function = jax.jit(lambda x: op(x, normal(1, (3, 6), "float64"), kind=kind))
    check_grads(function, (normal(0, (3, 6), "float64"),), 2, ["rev"])


@pytest.mark.parametrize(("kind", "calls"), [("kl", 1), ("reverse_kl", 1), ("js", 2)])
def test_a_training_step_has_no_backward_kernel(as_if_built, kind, calls):
    x = normal(0, (4, 8), "bfloat16")
    step = jax.value_and_grad(functools.partial(jax_ops.divergence, kind=kind))
    assert kernel_calls(step, x, x) == ["divergence"] * calls


@pytest.mark.parametrize(
    "change",
    [
        {"teacher_logits": np.ones((1, 3))},
        {"kind": "hellinger"},
        {"beta": 1, "kind": "js"},
        {"beta": 0, "kind": "js"},
        {"teacher_softcap": 0},
        {"weights": np.ones(3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_mistakes(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        jax_ops.divergence(
            **{"logits": np.ones((2, 3)), "teacher_logits": np.ones((2, 3))} | change
        )
