"""Arrays of more than 2**32 elements, and what XLA makes of a large reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src.activations.formulas import NAMES
from tests import expect
from tests.helpers import assert_close, normal, with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.large]
SCALE = normal(1, (64,))
OPS = {
    "plain": functools.partial(jax_ops.activation, name="mish"),
    "gated": functools.partial(jax_ops.gated_activation, name="swish"),
    "scaled": functools.partial(jax_ops.scale_bias_activation, scale=SCALE, bias=SCALE, name="elu"),
    "normalized": jax_ops.normalize_channels,
    "powers": jax_ops.normalize_channels_softmax,
}
ROWS = 2**26 + 3


@pytest.mark.parametrize("name", OPS)
def test_many_rows(name):
    op, x = functools.partial(OPS[name], implementation="cuda"), normal(0, (1, 64), "bfloat16")

    @functools.partial(jax.jit, static_argnums=0)
    def last_row(rows, x):
        y, pullback = jax.vjp(op, jnp.broadcast_to(x, (rows, 64)))
        return y[-1], pullback(y)[0][-1]

    # The cotangent is the rounded result.
    assert_close(last_row(ROWS, x), expect.alike(last_row(1, x), "bfloat16"))


def test_long_sums_stay_accurate():
    op = functools.partial(jax_ops.scale_bias_activation, name="linear", implementation="cuda")

    @jax.jit
    def sums(row):
        x = jnp.broadcast_to(row, (ROWS, 64))
        return with_gradients(op)(x, x, SCALE, SCALE)[1][1:]

    row = normal(0, (64,), "bfloat16")
    assert_close(sums(row), expect.repeated((ROWS * np.float64(row) ** 2, ROWS * np.float64(row))))


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_stores_nothing_between_its_steps(name):
    x = jax.ShapeDtypeStruct((32, 304, 304, 64), "bfloat16")
    scale = jax.ShapeDtypeStruct((64,), "float32")
    op = jax.jit(lambda *a: jax_ops.scale_bias_activation(*a, name, implementation="xla"))
    assert op.lower(x, scale, scale).compile().memory_analysis().temp_size_in_bytes < 2**20
