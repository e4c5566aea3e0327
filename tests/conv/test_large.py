"""Columns of more than 2**32 elements."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    ("batch", "rows", "width"), [(1, 2**21 + 9, 256), (2**17 + 9, 16, 256), (1, 2**23 + 9, 257)]
)
def test_columns(axis, batch, rows, width):
    """Many images, one large image, and one with more than 2**31 pixels."""
    size = (3, 3) if width == 256 else (2, 1)
    options = {"kernel_size": size, "padding": "SAME", "channel_axis": axis}

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def last_rows(implementation, batch, rows):
        row = jnp.arange(rows)[::-1, None] + 5 * jnp.arange(batch)[::-1, None, None]
        x = jnp.expand_dims(((row % 61 + jnp.arange(width)) % 61).astype("float16"), axis)
        columns = jax_ops.im2col(x, implementation=implementation, **options)
        image = jax_ops.col2im(columns, (rows, width), implementation=implementation, **options)
        return [a[-1, -4:] if axis == -1 else a[-1, :, -4:] for a in (columns, image)]

    assert_close(last_rows("cuda", batch, rows), last_rows("xla", 1, 8))


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convolution_of_many_images(name):
    x, kernel = normal(0, (1, 16, 16, 8), "bfloat16"), normal(1, (3, 3, 8, 8), "bfloat16")

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def last_image(implementation, images):
        many = jnp.broadcast_to(x, (images, *x.shape[1:]))
        return getattr(jax_ops, name)(many, kernel, padding=1, implementation=implementation)[-1]

    assert_close(
        last_image("cuda", 2**32 // x.size + 3), expect.alike(last_image("xla", 1), "bfloat16")
    )
