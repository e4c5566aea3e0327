import functools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ops
from jax_ops import avg_pool, max_pool
from jax_ops.testing import check_op
from tests.helpers import (
    assert_close,
    assert_equal,
    kernel_calls,
    lowered_text,
    normal,
    with_gradients,
)
from tests.im2col.data import planar, windows
from tests.pool import data

INF, NAN = np.inf, np.nan
each_pool = pytest.mark.parametrize("name", ["max_pool", "avg_pool"])


def check(name, implementation, x, size, axis=-1, **window):
    op = functools.partial(getattr(jax_ops, name), kernel_size=size, **window)
    with jax.enable_x64(x.dtype == "float64"):
        cotangent = normal(1, jax.eval_shape(op, x).shape, x.dtype)
        y, (gradient,) = data.expected(name, x, cotangent, size=size, **window)
        if axis == 1:
            x, cotangent, y, gradient = (
                planar(x),
                planar(cotangent),
                y.map(planar),
                gradient.map(planar),
            )
        op = functools.partial(op, channel_axis=axis, implementation=implementation)
        got, alone = jax.jit(lambda c, x: (with_gradients(op)(c, x), op(x)))(cotangent, x)
    assert_close(got, (y, gradient))
    np.testing.assert_array_equal(np.float64(alone), np.float64(got[0]))


def pooled(op, values, *args, **options):
    """Of one row of numbers: the result, and the gradient of its sum."""
    x = np.float32(values).reshape(1, -1, 1)
    y, pullback = jax.vjp(lambda x: op(x, *args, **options), x)
    return y.ravel(), pullback(jnp.ones_like(y))[0].ravel()


@each_pool
@hypothesis.given(
    windows(),
    st.sampled_from([(5, 3), (2, 8), (9, 1), (1, 72), (3, 18)]),
    st.sampled_from([-1, 1]),
    st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_against_the_oracle(name, implementation, geometry, counts, axis, dtype, flags):
    (image, size, window), (batch, channels), (ceil_mode, flag) = geometry, counts, flags
    shape = batch, *image, channels
    if name == "max_pool":
        x = data.ties(0, shape, dtype, special=0.5 * flag)
    else:
        x = normal(0, shape, dtype)
        window = {
            "stride": window["stride"],
            "padding": window["padding"],
            "count_include_pad": flag,
        }
    check(name, implementation, x, size, axis, ceil_mode=ceil_mode, **window)


# An image, and a window's size, stride and padding.
KINDS = {
    "stem": ((10, 9), (3, 3), (2, 2), ((1, 1), (1, 1))),
    "halving": ((9, 6), (2, 2), (2, 2), ((0, 0), (0, 0))),
    "volume": ((11, 4, 3), (3, 3, 3), (1, 1, 1), ((1, 1),) * 3),
    "padding-alone": ((3, 2), (3, 2), (2, 1), ((7, 6), (3, 2))),
    "separable": ((8, 9), (7, 7), (1, 1), ((3, 3), (3, 3))),
    "separable-volume": ((5, 6, 7), (1, 7, 5), (2, 1, 1), ((0, 1), (1, 2), (6, 0))),
    "full-byte": ((3, 130), (2, 128), (2, 128), ((1, 1), (0, 0))),
    "long": ((3, 310), (2, 300), (1, 7), ((0, 0), (2, 1))),
    "global": ((17, 16), (17, 16), (1, 1), ((0, 0), (0, 0))),
}


@each_pool
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "axis"), [("bfloat16", -1), ("float32", 1)])
@pytest.mark.sampled
def test_each_kind_of_window(name, implementation, kind, dtype, axis):
    image, size, stride, padding = KINDS[kind]
    shape, window = (3, *image, 8), {"stride": stride, "padding": padding, "ceil_mode": True}
    if name == "avg_pool":
        check(
            name,
            implementation,
            normal(0, shape, dtype),
            size,
            axis,
            count_include_pad=axis == 1,
            **window,
        )
        return
    # An image with ties, one with a few values that are not finite, and one of -inf.
    x = data.ties(0, shape, dtype, np.reshape([0, 0.2, 0], (3, *[1] * (len(shape) - 1))))
    x[0, ..., :4], x[2] = normal(2, x[0, ..., :4].shape, dtype), -INF
    check(name, implementation, x, size, axis, dilation=(1,) * len(size), **window)


@pytest.mark.parametrize(
    ("values", "size", "options", "result", "gradient"),
    [
        ([NAN, 1], 2, {}, [NAN], [1, 0]),
        ([INF, NAN, NAN, 1], 3, {"stride": 1}, [NAN, NAN], [0, 2, 0, 0]),
        ([-INF, -INF], 2, {"padding": 1}, [-INF, -INF], [1, 1]),
        ([-0.0, 0, 0, -0.0], 2, {}, [0, 0], [1, 0, 1, 0]),
        ([1, 5, 2, 4, 3], 2, {"stride": 1, "dilation": 2}, [2, 5, 3], [0, 1, 1, 0, 1]),
        ([7], 2, {"padding": ((2, 1),)}, [-INF, 7], [1]),
        ([1, 2, 3], 2, {"padding": "same"}, [2, 3], [0, 1, 1]),
        ([1, 2, 3], 2, {"padding": 1, "ceil_mode": True}, [1, 3], [1, 0, 1]),
    ],
)
def test_known_maxima(implementation, values, size, options, result, gradient):
    got = pooled(max_pool, values, size, implementation=implementation, **options)
    np.testing.assert_array_equal(got[0], result)
    np.testing.assert_array_equal(got[1], gradient)


@pytest.mark.parametrize(("include", "result"), [(True, [2, 6, 4]), (False, [3, 6, 8])])
def test_the_overhang_never_counts(implementation, include, result):
    options = {"stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": include}
    y, _ = pooled(avg_pool, [2, 4, 6, 8], 3, implementation=implementation, **options)
    np.testing.assert_array_equal(y, result)


@pytest.mark.parametrize("image", [(1024,), (32, 32), (32, 64)])
def test_half_types_are_summed_in_float32(implementation, image):
    size = (32, 32) if len(image) == 2 else 1024
    y = avg_pool(jnp.ones((1, *image, 1), "bfloat16"), size, implementation=implementation)
    assert_equal(y, np.ones_like(y))


def test_a_pixel_that_wins_many_windows_gets_all_their_cotangents(implementation):
    op = functools.partial(
        max_pool, kernel_size=32, stride=1, padding=31, implementation=implementation
    )
    cotangent, x = jnp.ones((1, 32, 32, 1), "bfloat16"), jnp.ones((1, 1, 1, 1), "bfloat16")
    assert with_gradients(op)(cotangent, x)[1][0].item() == 1024


@each_pool
def test_a_nan_stays_in_its_windows(name, implementation):
    op = functools.partial(getattr(jax_ops, name), kernel_size=2, implementation=implementation)
    x, cotangent = np.ones((1, 4, 4, 1), "float32"), np.ones((1, 2, 2, 1), "float32")
    x[0, 0, 0] = cotangent[0, 1, 1] = NAN
    y, (gradient,) = with_gradients(op)(cotangent, x)
    assert np.isnan(y).sum() == 1
    assert np.isnan(gradient).sum() == (1 if name == "max_pool" else 4)


@pytest.mark.parametrize(("op", "value"), [(max_pool, -INF), (avg_pool, 0)])
def test_an_empty_image_is_padding_alone(implementation, op, value):
    y, gradient = pooled(op, [], 2, padding=1, implementation=implementation)
    assert (y.tolist(), gradient.size) == ([value], 0)


def test_forward_mode_follows_the_winners_of_each_pass():
    x, tangent = data.ties(0, (2, 8, 9, 3)), normal(1, (2, 8, 9, 3))
    op = functools.partial(max_pool, kernel_size=7, stride=1, padding=3)
    _, pushed = jax.jit(lambda: jax.jvp(op, (x,), (tangent,)))()
    cotangent = normal(2, pushed.shape)
    _, (gradient,) = jax.jit(with_gradients(op))(cotangent, x)
    np.testing.assert_allclose(np.sum(pushed * cotangent), np.sum(gradient * tangent), rtol=1e-4)


@pytest.mark.parametrize(
    "window",
    [{"kernel_size": (5, 7), "stride": 1, "padding": 2}, {"kernel_size": (3, 4)}],
    ids=["separable", "global"],
)
@pytest.mark.parametrize(
    "check", ["transforms/grad_of_vmap", "sharding/batch_auto", "sharding/batch_explicit"]
)
@pytest.mark.parametrize(
    "route", ["host-default", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.sampled
def test_other_winners_keep_the_conventions(window, check, route):
    op, x = functools.partial(max_pool, **window), normal(0, (8, 3, 4, 2))
    assert check_op(op, x, batched=(True,), implementation=route, checks=check)


def test_the_maximum_keeps_a_byte_for_each_result_and_only_for_a_gradient(as_if_built):
    x, op = normal(0, (2, 8, 8, 4)), functools.partial(max_pool, kernel_size=3, stride=2, padding=1)
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(op, x)[1], x))
    assert [(a.shape, a.dtype) for a in kept] == [((2, 4, 4, 4), "uint8")]
    shapes = re.findall(r"tensor<([\dx]+)xui8>", lowered_text(op, x))
    assert shapes and all("0" in shape.split("x") for shape in shapes)


BOTH = ["backward", "forward"]
# A window on 12 x 12 pixels, and the default's kernels for the maximum and for the average.
ROUTES = [
    ({"size": 12}, [], []),
    ({"size": 2}, BOTH, ["backward"]),
    ({"size": 3, "stride": 2}, BOTH, ["backward"]),
    ({"size": 4}, BOTH, []),
    ({"size": 5}, BOTH, ["backward"]),
    ({"size": 5, "ceil_mode": True}, BOTH, BOTH),
    ({"size": 2, "padding": 1}, BOTH, BOTH),
    ({"size": 2, "stride": 1}, BOTH, BOTH),
]


@each_pool
@pytest.mark.parametrize(("window", "maximum", "average"), ROUTES)
def test_the_default_leaves_to_xla_what_that_does_faster(
    name, window, maximum, average, as_if_built
):
    def passes(transform, **options):
        options = window | options
        op = functools.partial(getattr(jax_ops, name), kernel_size=options.pop("size"), **options)
        calls = kernel_calls(transform(lambda x: op(x).sum()), normal(0, (2, 12, 12, 4)))
        return [call.removeprefix(f"{name}_") for call in calls]

    assert passes(jax.value_and_grad) == (maximum if name == "max_pool" else average)
    assert passes(jax.jit) == ["forward"] * ("forward" in average)
    assert passes(jax.value_and_grad, implementation="cuda") == BOTH
    assert passes(jax.jit, implementation="cuda") == ["forward"]


def test_the_default_leaves_tiles_of_an_rgb_image_to_xla(as_if_built):
    step = jax.value_and_grad(lambda x: avg_pool(x, 2).sum())
    assert kernel_calls(step, normal(0, (2, 12, 12, 3))) == []


def test_a_nan_reaches_a_sum_behind_the_maximum():
    x = normal(0, (8, 64, 64, 64))  # So large that XLA gives the sum to a library on a CPU.
    x[0, 2, 2, 0] = x[1, 3, 3, 1] = np.nan
    sums = jax.jit(lambda x: max_pool(2 * x, 2).sum((1, 2)))(x)
    assert np.argwhere(np.isnan(sums)).tolist() == [[0, 0], [1, 1]]


def test_large_tiles_are_averaged_in_float32(route):
    x = np.ones((2, 40, 60, 3), "bfloat16") * np.arange(3, dtype="bfloat16")
    assert (avg_pool(x, 20, implementation=route) == x[:, :2, :3]).all()


@each_pool
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(("size", "stride"), [((2, 2), (2, 2)), ((3, 4), (3, 4)), ((3, 3), (2, 2))])
def test_the_default_on_windows_without_padding(name, axis, size, stride):
    x, window = data.ties(0, (2, 6, 8, 3)), {"stride": stride, "padding": ((0, 0), (0, 0))}
    window |= {"dilation": (1, 1)} if name == "max_pool" else {}
    check(name, None, x, size, axis, **window)
    op = functools.partial(getattr(jax_ops, name), kernel_size=size, **window)
    y = jax.vmap(op)(x[:, None])[:, 0]
    assert_close(y, data.expected(name, x, np.zeros_like(y), size=size, **window)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flag", ["xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"]
)
def test_the_reference_has_a_gradient_in_xlas_deterministic_mode(flag):
    window = {"stride": (2, 2), "padding": ((1, 1), (1, 1)), "dilation": (1, 2)}
    x, cotangent = data.ties(0, (2, 8, 8, 4)), normal(1, (2, 4, 3, 4))
    op = functools.partial(max_pool, kernel_size=3, implementation="xla", **window)
    got = jax.jit(with_gradients(op), compiler_options={flag: True})(cotangent, x)
    assert_close(got, data.expected("max_pool", x, cotangent, size=(3, 3), **window))


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        (max_pool, {"kernel_size": 5}, ValueError, "kernel_size .* spans"),
        (max_pool, {"kernel_size": (2, 2, 2)}, ValueError, "kernel_size .* batch axis"),
        (max_pool, {"kernel_size": 2, "stride": 0}, ValueError, "stride"),
        (max_pool, {"kernel_size": 2, "ceil_mode": 1}, TypeError, "ceil_mode"),
        (avg_pool, {"kernel_size": 2, "padding": -1}, ValueError, "padding"),
        (avg_pool, {"kernel_size": 2, "count_include_pad": None}, TypeError, "count_include_pad"),
        (avg_pool, {"kernel_size": 2, "channel_axis": 2}, ValueError, "channel_axis"),
    ],
)
def test_mistakes_name_the_argument(op, options, error, message):
    with pytest.raises(error, match=message):
        op(np.ones((1, 4, 4, 2), "float32"), **options)
