import functools
import re

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import jax_ops
from jax_ops import conv, conv_transpose
from jax_ops._src.conv import rule
from tests import expect
from tests.helpers import assert_close, assert_equal, lowered_text, measure, normal, with_gradients
from tests.im2col import data

each_op = pytest.mark.parametrize("name", ["conv", "conv_transpose"])


@pytest.fixture(params=["xla", *(pytest.param(i, marks=pytest.mark.gpu) for i in ("cuda", None))])
def implementation(request, monkeypatch):
    """On a GPU the default is a body of code of its own, also for these small images."""
    monkeypatch.setattr(rule, "SMALL", 0)
    return request.param


def check(name, implementation, x, kernel, axis=-1, **options):
    op = functools.partial(getattr(jax_ops, name), implementation=implementation, **options)
    shape = jax.eval_shape(op, x, kernel).shape
    bias, cotangent = normal(2, shape[-1:], x.dtype), normal(3, shape, x.dtype)
    y, (d_x, d_kernel, d_bias) = expect.convolution(
        name, x, kernel, bias, cotangent=cotangent, **options
    )
    if axis == 1:
        x, cotangent, kernel = data.planar(x), data.planar(cotangent), data.planar_kernel(kernel)
        y, d_x, d_kernel = (
            y.map(data.planar),
            d_x.map(data.planar),
            d_kernel.map(data.planar_kernel),
        )
    step = jax.jit(with_gradients(functools.partial(op, channel_axis=axis)))
    assert_close(step(cotangent, x, kernel, bias), (y, d_x, d_kernel, d_bias))


@each_op
@hypothesis.given(
    data.windows(),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([-1, 1]),
    st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    st.integers(0, 3),
)
def test_against_the_oracle(implementation, name, geometry, groups, axis, dtype, more):
    image, size, options = geometry
    kernel, channels = normal(1, (*size, 3, 2 * groups), dtype), 3 * groups
    if name == "conv_transpose":
        axes = zip(options["stride"], options["dilation"], strict=True)
        options |= {"output_padding": tuple(more % max(pair) for pair in axes)}
        image = tuple(
            sum(pair) // s + 2
            for pair, s in zip(options["padding"], options["stride"], strict=True)
        )
        channels = 2 * groups
    with jax.enable_x64(dtype == "float64"):
        x = normal(0, (2, *image, channels), dtype)
        check(name, implementation, x, kernel, axis, groups=groups, **options)


@each_op
@pytest.mark.parametrize(("size", "axis"), [(1, 1), (3, -1)])
def test_for_optimizer_changes_no_result(implementation, name, size, axis):
    op = functools.partial(getattr(jax_ops, name), channel_axis=axis, implementation=implementation)
    x, kernel = normal(0, (2, 64, 64)), normal(1, (size, 64, 64) if axis == -1 else (64, 64, size))
    arrays = normal(2, jax.eval_shape(op, x, kernel).shape), x, kernel
    step = jax.jit(with_gradients(functools.partial(op, for_optimizer=True)))
    assert_close(step(*arrays), measure(jax.jit(with_gradients(op)), *arrays))


@each_op
def test_padding_in_front_that_is_as_long_as_the_window(implementation, name):
    """On a CPU, the gradient of `lax` reads past the end of its array."""
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": ((2, 0), (1, 1))}
    options = window if name == "conv" else window | {"output_padding": (0, 0)}
    x, kernel = normal(0, (2, 8, 12, 3)), normal(1, (2, 2, 3, 3))
    check(name, implementation, x, kernel, groups=1, **options)


@pytest.mark.parametrize(("size", "low"), [(2, 0), (1, 4)])
def test_output_padding_past_the_last_window(implementation, size, low):
    window = {"stride": (1,), "dilation": (5,), "padding": ((low, 0),), "output_padding": (4,)}
    x, kernel = normal(0, (1, 3, 2)), normal(1, (size, 3, 2))
    check("conv_transpose", implementation, x, kernel, groups=1, **window)


@pytest.mark.parametrize("padding", ["SAME", "valid"])
@pytest.mark.parametrize(("size", "dilation"), [((1, 2, 3), 1), ((4, 5, 6), 1), ((2, 3, 4), 2)])
def test_named_padding_is_that_of_lax(padding, size, dilation):
    x, kernel, stride = normal(0, (1, 2, 3, 2, 2)), normal(1, (*size, 1, 2)), (3, 2, 3)
    got = conv_transpose(x, kernel, stride=stride, padding=padding, dilation=dilation)
    options = stride, padding.upper(), (dilation,) * 3, None, True
    assert_close(got, measure(lambda *arrays: lax.conv_transpose(*arrays, *options), x, kernel))


@each_op
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_summed_in_float32(implementation, name, dtype):
    op = functools.partial(getattr(jax_ops, name), implementation=implementation)
    x, kernel = np.ones((4096, 1, 1), dtype), np.ones((1, 1, 1), dtype)
    _, (_, d_kernel, d_bias) = jax.jit(with_gradients(op))(x, x, kernel, np.ones(1, dtype))
    wide = op(x.reshape(1, 1, -1), x.reshape((1, -1, 1) if name == "conv" else (1, 1, -1)))
    assert d_kernel.item() == d_bias.item() == wide.item() == 4096


@each_op
@pytest.mark.parametrize(("given", "made"), [(0, 2), (2, 0)])
def test_no_channels(implementation, name, given, made):
    x = normal(0, (1, 4, given))
    kernel = normal(1, (1, given, made) if name == "conv" else (1, made, given))
    op = functools.partial(getattr(jax_ops, name), implementation=implementation)
    y = np.zeros((1, 4, made), "float32")
    assert_equal(with_gradients(op)(y + 1, x, kernel), (y, np.zeros_like(x), kernel))


@pytest.mark.parametrize("implementation", [None, "cuda", "xla"])
def test_precision_is_read_where_the_op_is_called(implementation, as_if_built):
    def step(precision, x, kernel):
        def loss(x, kernel):
            with jax.default_matmul_precision(precision):
                return conv_transpose(x, kernel, stride=2, implementation=implementation).sum()

        return jax.value_and_grad(loss, (0, 1))(x, kernel)

    for precision, name in (("highest", "HIGHEST"), ("bfloat16", "DEFAULT")):
        text = lowered_text(
            functools.partial(step, precision), normal(0, (1, 4, 2)), normal(1, (3, 2, 2))
        )
        # The narrow kernels have only the default precision.
        assert set(re.findall("HIGHEST|DEFAULT", text.replace("narrow_conv", "DEFAULT"))) == {name}


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (
            conv,
            {"kernel": (3, 3, 2, 4)},
            r"kernel must have shape \(\*size, 4, O\).*got \(3, 3, 2, 4\)",
        ),
        (conv, {"kernel": (3, 4, 4)}, "with 2 positive sizes"),
        (conv, {"kernel": (0, 3, 4, 4)}, "with 2 positive sizes"),
        (conv, {"kernel": (3, 3, 2, 3), "groups": 2}, "a multiple of groups=2"),
        (conv, {"groups": 3}, "groups must divide the 4 channels of x, got 3"),
        (conv, {"bias": (3,)}, r"bias must have shape \(4,\), got \(3,\)"),
        (conv, {"dilation": 3}, r"spans \(7, 7\).*only \(5, 6\)"),
        (conv, {"precision": "exact"}, "precision must be"),
        (conv_transpose, {"channel_axis": 1}, r"kernel must have shape \(5, O // 1, \*size\)"),
        (conv_transpose, {"groups": 2, "bias": (4,)}, r"bias must have shape \(8,\)"),
        (conv_transpose, {"padding": 4}, r"size \(5, 6\).*gives \(-1, 0\)"),
        (conv_transpose, {"stride": 2**30}, "must have sizes from 1 to"),
        (conv_transpose, {"stride": 2, "output_padding": 2}, "output_padding must be less"),
        (conv_transpose, {"stride": 2, "output_padding": 1, "padding": "SAME"}, "must be 0"),
        (conv_transpose, {"padding": -1}, "padding must be between 0"),
    ],
)
def test_mistakes(op, options, message):
    options = {"x": (1, 5, 6, 4), "kernel": (3, 3, 4, 4)} | options
    arrays = {name: normal(0, options[name]) for name in ("x", "kernel", "bias") if name in options}
    with pytest.raises(ValueError, match=message):
        op(**options | arrays)
