import functools
import math

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jax_ops import col2im, im2col
from tests import expect
from tests.helpers import (
    assert_close,
    assert_equal,
    kernel_calls,
    lowered_text,
    normal,
    with_gradients,
)
from tests.im2col import data


@hypothesis.given(
    data.windows(),
    st.sampled_from([3, 1, 2, 8, 12, 72]),
    st.sampled_from([5, 1, 2]),
    st.sampled_from([-1, 1]),
    st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
)
def test_against_the_oracle(implementation, geometry, channels, batch, axis, dtype):
    image, size, window = geometry
    options = {"kernel_size": size, "implementation": implementation, **window}
    x = normal(0, (batch, *image, channels), dtype)
    columns = normal(1, jax.eval_shape(functools.partial(im2col, **options), x).shape, dtype)
    unfolded, (folded,) = expect.im2col(x, cotangent=columns, size=size, **window)
    if axis == 1:
        planar_columns = functools.partial(data.planar_columns, taps=math.prod(size))
        x, folded = data.planar(x), folded.map(data.planar)
        columns, unfolded = planar_columns(columns), unfolded.map(planar_columns)
    forward = functools.partial(im2col, channel_axis=axis, **options)
    adjoint = functools.partial(col2im, output_size=image, channel_axis=axis, **options)
    with jax.enable_x64(dtype == "float64"):
        got = jax.jit(
            lambda: (with_gradients(forward)(columns, x), with_gradients(adjoint)(x, columns))
        )()
    assert_close(got, (unfolded, folded, folded, unfolded))
    assert_equal(got[0][0], unfolded.value.astype(x.dtype))


@pytest.mark.parametrize("axis", [-1, 1])
def test_col2im_takes_flattened_positions(axis):
    columns = im2col(normal(0, (2, 5, 4, 5)), (2, 3), channel_axis=axis)
    flat = columns.reshape((2, -1, 30) if axis == -1 else (2, 30, -1))
    fold = functools.partial(
        col2im, output_size=(5, 4) if axis == -1 else (4, 5), kernel_size=(2, 3), channel_axis=axis
    )
    assert_equal(fold(flat), fold(columns))


def test_values_that_are_not_finite_stay_in_their_place(implementation):
    x = np.float32([1, np.nan, 2, np.inf, 3]).reshape(1, 5, 1)
    columns = im2col(x, 2, padding=1, implementation=implementation)
    np.testing.assert_array_equal(columns[0].T, [[0, *x.ravel()], [*x.ravel(), 0]])
    np.testing.assert_array_equal(
        col2im(columns, (5,), 2, padding=1, implementation=implementation), 2 * x
    )


@pytest.mark.parametrize("size", [16, 600])
def test_half_types_are_summed_in_float32(implementation, size):
    image, ones = (
        (2 * size,) * (2 if size == 16 else 1),
        functools.partial(jnp.ones, dtype="bfloat16"),
    )
    unfold = functools.partial(im2col, kernel_size=size, implementation=implementation)
    columns = ones(jax.eval_shape(unfold, ones((1, *image, 1))).shape) * 1.5
    _, (gradient,) = jax.jit(with_gradients(unfold))(columns, ones((1, *image, 1)))
    assert gradient.max() == 1.5 * size ** len(image)


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 4, 0)])
def test_empty_images(implementation, shape):
    options = {"kernel_size": 2, "padding": 2, "implementation": implementation}
    columns = im2col(np.ones(shape, "float32"), **options)
    assert_equal(columns, np.zeros((2, shape[1] + 3, 2 * shape[2]), "float32"))
    assert col2im(columns, shape[1:2], **options).shape == shape


def test_derivatives_of_any_order_run_on_the_kernels(as_if_built):
    def energy(x):
        return jnp.sum(im2col(x, 2, implementation="cuda") ** 4)

    third = jax.jacfwd(jax.jacrev(jax.grad(energy)))
    assert set(kernel_calls(third, normal(0, (1, 3, 1)))) == {"im2col", "col2im"}
    assert "stablehlo.pad" not in lowered_text(third, normal(0, (1, 3, 1)))


@pytest.mark.parametrize(("shape", "size"), [((1, 32, 32, 1), 16), ((1, 4096, 1), 1024)])
def test_the_reference_stays_short_for_large_windows(shape, size):
    op = functools.partial(im2col, kernel_size=size, implementation="xla")
    step = with_gradients(op), jax.eval_shape(op, normal(0, shape)), normal(0, shape)
    assert len(lowered_text(*step).splitlines()) < 350


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: im2col(x, 6), ValueError, r"spans \(6, 6\).*only \(4, 5\)"),
        (lambda x: im2col(x[0, 0], 2), ValueError, r"x must have shape \(N, \*spatial, C\)"),
        (lambda x: im2col(x, 2**15, padding=2**14), ValueError, "channels of x times"),
        (lambda x: col2im(x, 5, 2), TypeError, "output_size must be a tuple"),
        (lambda x: col2im(x, (), 2), ValueError, "output_size must have 1 to 3"),
        (lambda x: col2im(x, (5, -6), 2), ValueError, "output_size must be between"),
        (lambda x: col2im(x, (6, 5), 2), ValueError, r"\(N, 5, 4, 4 \* C\).*got \(1, 4, 5, 8\)"),
        (lambda x: col2im(x, (6, 7), 3), ValueError, r"\(N, 4, 5, 9 \* C\)"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(0, (1, 4, 5, 8)))
