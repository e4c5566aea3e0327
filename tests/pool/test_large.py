"""Arrays of more than 2**32 elements."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("channels", [64, 63])
@pytest.mark.parametrize(("images", "rows"), [(2**20 + 2**15, 8), (1, 2**23 + 2**18)])
def test_many_images_and_one_huge_image(name, channels, images, rows):
    op = functools.partial(getattr(jax_ops, name), kernel_size=3, stride=2, padding=1)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def last_rows(images, rows, tile):
        x = jnp.tile(tile, (images, rows // 4, 1, 1))
        y, pullback = jax.vjp(functools.partial(op, implementation="cuda"), x)
        return y[-1, -2:], pullback(y)[0][-1, -4:]

    tile = normal(0, (1, 4, 8, channels), "bfloat16")
    assert_close(last_rows(images, rows, tile), expect.alike(last_rows(1, 8, tile), "bfloat16"))
