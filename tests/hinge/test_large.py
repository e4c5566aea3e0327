"""Arrays of more than 2**32 elements. The batch repeats a few images, which the oracle can do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal, with_gradients
from tests.hinge.data import trees

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize(
    ("channels", "outputs", "extra", "stride", "channel_axis"),
    [
        (1, 64, (), 1, -1),
        (1, 64, (), 1, 1),
        (1, 8, (8,), 1, -1),
        (1, 8, (8,), 1, 1),
        (64, 2, (), 8, 1),
        (64, 1, (2,), 8, 1),
    ],
    ids=[
        "tiled-result",
        "tiled-result-planar",
        "forest-result",
        "direct-result",
        "tiled-input",
        "direct-input",
    ],
)
def test_conv(channels, outputs, extra, stride, channel_axis):
    few = np.moveaxis(normal(0, (3, 32, 32, channels)), -1, channel_axis)
    parameters = trees(1, (outputs, channels), 4, 9, extra=extra)
    op = functools.partial(
        jax_ops.hinge_conv, kernel_size=3, padding=1, stride=stride, channel_axis=channel_axis
    )
    cotangent = normal(2, jax.eval_shape(op, few, *parameters).shape)
    xla = with_gradients(functools.partial(op, implementation="xla"))
    y, (d_x, *sums) = expect.alike(xla(cotangent, few, *parameters))
    repeats = 2**32 // max(few.size, cotangent.size) + 100

    def repeated(array):
        return jnp.broadcast_to(array, (repeats, *array.shape))

    axes = (0, None, None, None)
    kernel = jax.vmap(functools.partial(op, implementation="cuda"), axes)
    got = jax.jit(lambda x, *p: kernel(repeated(x), *p))(few, *parameters)
    assert_close([got[0], got[repeats // 2], got[-1]], [y] * 3)
    del got

    @jax.jit
    def gradients(cotangent, x, *parameters):
        return with_gradients(kernel)(repeated(cotangent), repeated(x), *parameters)[1]

    got, *got_sums = gradients(cotangent, few, *parameters)
    assert_close([got[0], got[repeats // 2], got[-1]], [d_x] * 3)
    assert_close([total / repeats for total in got_sums], sums)


def test_forest_with_a_huge_input():
    few, parameters = normal(0, (3, 4096)), trees(1, (5,), 4, 4096)
    repeats = 2**32 // few.size + 100
    huge = jax.jit(lambda x: jax_ops.hinge_forest(jnp.tile(x, (repeats, 1, 1)), *parameters))(few)
    expected = jax_ops.hinge_forest(few, *parameters, implementation="xla")
    assert_close(huge, np.broadcast_to(expected, huge.shape))
