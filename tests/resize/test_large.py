"""Arrays of more than 2**32 elements."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal, with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize(
    "shape", [(2**11 + 1, 64, 64, 128), (1, 2**16 + 8, 128, 129), (1, 2**21 + 8, 1024)], ids=str
)
def test_the_last_rows(shape):
    """All else is zero, so a small image that ends in them has the same results."""
    tail = (1, 8, *shape[2:])
    x = normal(0, tail, "bfloat16")
    cotangent = normal(1, (1, *(2 * n for n in tail[1:-1]), tail[-1]), "bfloat16")

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def last_rows(implementation, batch, rows, x, cotangent):
        def at_the_end(own, rows):
            edges = (batch - 1, 0), (rows - own.shape[1], 0), *[(0, 0)] * (own.ndim - 2)
            return jnp.pad(own, edges)

        size = 2 * rows, *cotangent.shape[2:-1]
        op = functools.partial(jax_ops.resize, size=size, implementation=implementation)
        y, (d_x,) = with_gradients(op)(at_the_end(cotangent, 2 * rows), at_the_end(x, rows))
        return y[-1, -16:], d_x[-1, -8:]

    expected = last_rows("xla", 1, 16, x.astype("float32"), cotangent.astype("float32"))
    assert_close(last_rows("cuda", *shape[:2], x, cotangent), expect.alike(expected))
