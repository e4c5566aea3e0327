"""Logits of more than 2**32 elements."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes
from tests.helpers import assert_close, measure, normal, with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize(
    ("shape", "repeated"),
    [((3, 1001), 0), ((3, 50_257), 0), ((3, 19, 301), 0), ((1, 19, 301), 2)],
    ids=["short", "long", "planes", "one-huge-plane"],
)
def test_more_than_2_to_the_32(shape, repeated):
    few, labels = normal(0, shape, "bfloat16"), classes(1, shape[:1] + shape[2:], shape[1])
    repeats = 2**32 // few.size + 100

    def tiled(array):
        times = [1] * array.ndim
        times[-1 if repeated else 0] = repeats
        return jnp.tile(array, times)

    def ends(array, like):
        array, count = (array.T, like.shape[-1]) if repeated else (array, len(like))
        return [part.T if repeated else part for part in (array[:count], array[-count:])]

    def step(op, cotangent, *arrays):
        result, (gradient,) = with_gradients(op)(*map(tiled, (cotangent, *arrays)))
        return list(zip(ends(result, cotangent), ends(gradient, few), strict=True))

    cotangent = normal(2, shape, "bfloat16")
    for log, function in enumerate((jax_ops.softmax, jax_ops.log_softmax)):
        op = functools.partial(function, axis=1, implementation="cuda")
        got = jax.jit(step, static_argnums=0)(op, cotangent, few)
        assert_close(got, [expect.softmax(few, axis=1, log=log, cotangent=cotangent)] * 2)

    options, cotangent = {"axis": 1, "reduction": "none"}, normal(2, labels.shape)
    op = functools.partial(jax_ops.cross_entropy, implementation="cuda", **options)
    got = jax.jit(step, static_argnums=0)(op, cotangent, few, labels)
    assert_close(got, [expect.cross_entropy(few, labels, cotangent=cotangent, **options)] * 2)


def test_linear_cross_entropy():
    hidden, kernel, labels = normal(0, (4, 8)), normal(1, (8, 50_257)), classes(2, (4,), 50_257)

    @functools.partial(jax.jit, static_argnums=0)
    @functools.partial(jax.value_and_grad, argnums=(1, 2))
    def step(repeats, hidden, kernel):
        rows = jnp.tile(hidden, (repeats, 1)), kernel, jnp.tile(labels, repeats)
        return jax_ops.linear_cross_entropy(*rows, implementation="cuda")

    expected = expect.repeated(measure(functools.partial(step, 1), hidden, kernel))
    assert_close(step(2**32 // (4 * 50_257) + 100, hidden, kernel), expected)
