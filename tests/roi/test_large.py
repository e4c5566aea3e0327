"""Maps and results of more than 2**32 elements."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal, with_gradients
from tests.roi.data import corners, fractions, pyramid

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize(
    ("name", "mode", "count"),
    # The maximum needs the maps and a float32 gradient as well, so its result is kept small.
    [
        ("roi_align", "mean", 4),
        ("roi_align", "max", 1),
        ("ps_roi_align", "mean", 4),
        ("light_head_roi_align", "mean", 4),
        ("multiscale_roi_align", "mean", 1),
    ],
)
def test_many_images(name, mode, count):
    features, boxes = normal(0, (1, 8, 8, 256), "float16"), corners(1, (1, count), 8, 8)
    boxes = fractions(1, (1, count)) if name == "light_head_roi_align" else boxes
    op = pyramid if name == "multiscale_roi_align" else getattr(jax_ops, name)
    op = functools.partial(op, output_size=4, mode=mode, implementation="cuda")
    cotangent = normal(2, jax.eval_shape(op, features, boxes).shape, "float16")

    @functools.partial(jax.jit, static_argnums=0)
    def ends(images, *arrays):
        many = (jnp.broadcast_to(array, (images, *array.shape[1:])) for array in arrays)
        y, (gradient, _) = with_gradients(op)(*many)
        return [(y[i], gradient[i]) for i in (0, images // 2, -1)]

    arrays = cotangent, features, boxes
    # The gradients of the pyramid's two maps are rounded, and then added.
    expected = expect.alike(ends(1, *arrays), "float16" if name == "multiscale_roi_align" else None)
    assert_close(ends(2**32 // features.size + 100, *arrays), expected)
