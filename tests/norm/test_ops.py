import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ops
from jax_ops._src.activations.formulas import NAMES
from tests import expect, oracles
from tests.helpers import (
    assert_close,
    assert_equal,
    kernel_calls,
    lowered_text,
    measure,
    normal,
    with_gradients,
)
from tests.norm import data


def check(implementation, arrays, **options):
    cotangent = normal(99, arrays[0].shape, arrays[0].dtype)
    op = functools.partial(data.norm, implementation=implementation, **options)
    got = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close(got, data.expected(cotangent, *arrays, **options))


@st.composite
def layers(draw):
    groups = draw(st.sampled_from([None, None, 1, 2, 3]))
    channels = (groups or 1) * draw(st.sampled_from([1, 2, 3, 8, 11, 24]))
    image = draw(st.lists(st.integers(1, 8), max_size=3))
    axis, batch = draw(st.sampled_from([-1, 1])), draw(st.integers(3, 5))
    shape = (batch, *image, channels) if axis == -1 else (batch, channels, *image)
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    count = draw(st.sampled_from([1, 2, 3, 4, 4, 4] + [6] * (groups is None)))
    activation = draw(st.sampled_from(["linear", "relu", "leaky", "relu6", "swish", "mish"]))
    options = {"groups": groups, "channel_axis": axis, "activation": activation, "epsilon": 0.1}
    options["add_last"] = draw(st.booleans())
    return data.arrays(draw(st.integers(0, 9)), shape, dtype, axis, count), options


@hypothesis.given(layers())
def test_random_layers(implementation, layer):
    check(implementation, layer[0], **layer[1])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [3, 4], ids=["alone", "residual"])
@pytest.mark.costly(4)
def test_every_activation(implementation, name, count):
    check(implementation, data.arrays(0, (3, 5, 8), count=count), activation=name)


@pytest.mark.parametrize("name", ["relu", "mish"])
@pytest.mark.parametrize(("count", "groups"), [(4, None), (4, 2), (6, None)])
@pytest.mark.costly(3)
def test_a_residual_after_the_activation(route, name, count, groups):
    arrays = data.arrays(0, (3, 20, 8), "bfloat16", count=count)
    check(route, arrays, activation=name, groups=groups, add_last=True)


@pytest.mark.parametrize(
    ("name", "alpha"), [("leaky", 0.2), ("leaky", -3.0), ("leaky_relu", 0.2), ("elu", 0.5)]
)
def test_alpha(implementation, name, alpha):
    check(implementation, data.arrays(0, (3, 5, 8), count=4), activation=name, alpha=alpha)


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("axis", [-1, 1])
def test_float64(implementation, groups, axis, x64):
    arrays = data.arrays(0, (3, 6, 6), "float64", count=4)
    check(implementation, arrays, groups=groups, channel_axis=axis, activation="relu")


@pytest.mark.parametrize("shapes", [((3, 4), (3, 4)), ((4,), (3, 4))], ids=["both", "bias"])
@pytest.mark.parametrize("axis", [-1, 1])
def test_a_scale_and_bias_for_each_example(implementation, shapes, axis):
    arrays = normal(0, (3, 4, 5, 4)), *map(normal, (1, 2), shapes)
    check(implementation, arrays, groups=2, channel_axis=axis, activation="swish")


@pytest.mark.parametrize("each", [False, True], ids=["shared", "for each example"])
@pytest.mark.parametrize(
    ("shape", "axis", "groups", "dtype", "count"),
    [
        ((3, 20, 16), -1, 2, "bfloat16", 4),
        ((2, 5, 7, 6), -1, 2, "float32", 3),
        ((3, 6, 4, 5), 1, 3, "float32", 4),
        ((2, 300, 24), -1, 1, "float16", 3),
    ],
)
@pytest.mark.costly(6)
def test_a_shift_in_front(route, shape, axis, groups, dtype, count, each):
    arrays, cotangent = data.with_shift(0, shape, dtype, axis, count, each), normal(9, shape, dtype)
    options = {"groups": groups, "channel_axis": axis, "activation": "relu"}
    op = functools.partial(data.shifted(data.norm), implementation=route, **options)
    wanted = data.expected(cotangent, *arrays, oracle=data.shifted(data.oracle), **options)
    assert_close(jax.jit(with_gradients(op))(cotangent, *arrays), wanted)


def test_an_instance_norm_cancels_its_shift(implementation):
    arrays, cotangent = data.with_shift(0, (3, 20, 4)), normal(9, (3, 20, 4))
    op = functools.partial(data.shifted(data.norm), groups=4, implementation=implementation)
    y, (*gradients, d_shift) = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close((y, gradients), data.expected(cotangent, *arrays[:3], groups=4))
    np.testing.assert_array_equal(d_shift, 0)


def test_a_residual_of_another_dtype_is_not_rounded(implementation):
    x, scale, bias, residual = data.arrays(0, (3, 5, 8), count=4)
    check(implementation, (x.astype("bfloat16"), scale, bias, residual), activation="relu")


@pytest.mark.parametrize("with_result", [True, False])
@pytest.mark.parametrize("count", [3, 4, 6], ids=["alone", "residual", "given"])
@pytest.mark.parametrize("channels", [8, 3])  # A row of packs holds 3 channels several times.
@pytest.mark.costly(6)
def test_the_statistics_are_differentiable(route, count, with_result, channels):
    arrays = data.arrays(0, (3, 5, channels), count=count)
    cotangent, d_statistics = normal(8, (3, 5, channels)) * with_result, normal(9, (2, channels))

    def loss(x, scale, bias, residual=None, *given):
        options = {"residual": residual, "statistics": given or None, "implementation": route}
        y, statistics = jax_ops.batch_norm(x, scale, bias, activation="relu", **options)
        total = (jnp.stack(statistics) * d_statistics).sum()
        return total + (y * cotangent).sum() if with_result else total, jnp.stack(statistics)

    def truth(*arrays):
        options = {"cotangent": cotangent, "d_statistics": d_statistics, "activation": "relu"}
        return oracles.norm.norm(*arrays, **options)[1:]

    got = jax.jit(jax.grad(loss, range(count), has_aux=True))(*arrays)
    assert_close(got, measure(truth, *arrays))


@pytest.mark.parametrize("groups", [None, 1])
def test_a_large_mean_does_not_cancel_the_variance(implementation, groups):
    x = np.float32([9999, 10001]).reshape(1, 2, 1)
    y = data.norm(x, groups=groups, epsilon=0, implementation=implementation)
    assert_close(y.ravel(), np.float32([-1, 1]))


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(("mean", "first"), [(1e4, 0), (0, 1e6), (1e4, 1e4), (-3e6, 1e3)])
@pytest.mark.costly(4)
def test_the_first_value_may_lie_far_from_the_rest(implementation, axis, mean, first):
    x = np.moveaxis(mean + 8 * normal(0, (2, 50_000, 4)), -1, axis).astype("float32")
    np.moveaxis(x, axis, -1)[0, 0] = first
    _, got = jax_ops.batch_norm(x, channel_axis=axis, implementation=implementation)
    wide = np.float64(np.moveaxis(x, axis, -1)).reshape(-1, 4)
    # The mean is rounded, and so is the sum of the distances from it.
    bound = 4e-7 * abs(wide.mean(0)) + 2e-6 * abs(wide - wide.mean(0)).mean(0)
    assert np.all(abs(got.mean - wide.mean(0)) <= bound)
    assert_close(got.variance, wide.var(0), rtol=5e-5)


@pytest.mark.parametrize("shape", [(1, 3), (7, 333, 3)])
@pytest.mark.parametrize("value", [0.1, 12345.678, -1e18])
def test_equal_values_have_no_variance(implementation, shape, value):
    x, bias = np.full(shape, value, "float32"), np.float32([1, 2, 3])
    y, (mean, variance) = jax_ops.batch_norm(x, None, bias, implementation=implementation)
    assert_equal((y, mean, variance), (np.broadcast_to(bias, shape), x.ravel()[:3], 0 * bias))


@pytest.mark.parametrize("groups", [None, 3])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.costly(4)
def test_a_nan_fills_its_channel_or_group_and_no_other(implementation, groups, axis, bad):
    x, scale, bias = data.arrays(0, (2, 6, 6), "bfloat16")
    x[1, 2, 2] = bad
    spoilt = np.zeros(x.shape, bool)
    if groups is None:
        np.moveaxis(spoilt, axis, 0)[2] = True
    else:
        np.moveaxis(spoilt, axis, 1)[1, 2:4] = True
    options = {"groups": groups, "channel_axis": axis, "implementation": implementation}
    step = with_gradients(functools.partial(data.norm, activation="relu", **options))
    y, (d_x, *_) = step(np.ones_like(x), x, scale, bias)
    assert_equal([np.isnan(y), np.isnan(d_x) & ~spoilt], [spoilt, np.zeros_like(spoilt)])


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("groups", [None, 2])
def test_empty_arrays(implementation, shape, groups):
    arrays = data.arrays(0, shape, count=4)
    options = {"groups": groups, "activation": "relu", "implementation": implementation}
    got = with_gradients(functools.partial(data.norm, **options))(arrays[0], *arrays)
    assert_equal(got, (arrays[0], [np.zeros_like(array) for array in arrays]))


@pytest.mark.parametrize(("name", "share"), [("linear", 0), ("relu", 1 / 16), ("mish", 1)])
def test_what_the_backward_pass_keeps_of_a_residual(route, name, share):
    arrays = data.arrays(0, (4, 100, 16), "bfloat16", count=4)
    op = functools.partial(data.norm, activation=name, implementation=route)
    kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(op, *a)[1], *arrays))
    large = sum(array.size * array.dtype.itemsize for array in kept if array.size > 16)
    assert large == (1 + share) * arrays[0].nbytes


def test_a_training_step_is_two_kernels_and_nothing_else(as_if_built):
    arrays = data.arrays(0, (4, 8, 8, 16), "bfloat16", count=4)
    step = with_gradients(functools.partial(data.norm, activation="relu")), arrays[0], *arrays
    assert kernel_calls(*step) == ["norm_backward", "norm_forward"]
    assert "tensor<16xf32>" not in "".join(
        line for line in lowered_text(*step).splitlines() if "broadcast_in_dim %cst" in line
    )


@pytest.mark.parametrize(("name", "calls"), [("relu", []), ("mish", ["norm_backward"])])
def test_with_given_statistics_the_default_lets_xla_fuse(name, calls, as_if_built):
    arrays = data.arrays(0, (4, 8, 8, 16), count=6)
    step = with_gradients(functools.partial(data.norm, activation=name))
    assert kernel_calls(step, arrays[0], *arrays) == calls


@pytest.mark.parametrize(
    ("pixels", "dtype", "name", "axis", "on_kernels"),
    [
        (201, "bfloat16", "relu", 1, False),
        (202, "bfloat16", "relu", 1, True),
        (201, "float32", "relu", 1, True),
        (201, "float16", "mish", 1, False),
        (201, "bfloat16", "relu", -1, True),
        (8, "float32", "relu", 1, False),
    ],
)
def test_the_default_leaves_short_or_unaligned_planes_to_xla(
    pixels, dtype, name, axis, on_kernels, as_if_built
):
    arrays = data.arrays(0, (4, pixels, pixels), dtype, count=3)
    step = with_gradients(functools.partial(data.norm, activation=name, channel_axis=axis))
    assert bool(kernel_calls(step, arrays[0], *arrays)) == on_kernels


@pytest.mark.parametrize("axis", [-1, 1])
def test_statistics_across_a_vmap(implementation, axis):
    x, scale, bias, residual = arrays = data.arrays(0, (6, 4, 4), "bfloat16", count=4)
    options = {"activation": "relu", "channel_axis": axis}
    part = functools.partial(data.norm, axis_name="part", implementation=implementation, **options)

    def op(x, scale, bias, residual):
        mapped = jax.vmap(part, (0, None, None, 0), axis_name="part")
        return mapped(x.reshape(3, 2, 4, 4), scale, bias, residual.reshape(3, 2, 4, 4)).reshape(
            x.shape
        )

    cotangent = normal(9, x.shape, x.dtype)
    got = jax.jit(with_gradients(op))(cotangent, x, scale, bias, residual)
    assert_close(got, data.expected(cotangent, *arrays, **options))


X = np.ones((2, 3, 4), "float32")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x must have shape .* lacks its batch axis"),
        ({"x": np.ones((1,) * 6)}, ValueError, "x must have shape .* 0 to 3 spatial axes"),
        ({"scale": np.ones((2, 4))}, ValueError, r"scale must have shape \(4,\), got \(2, 4\)"),
        ({"residual": X[:1]}, ValueError, "residual must have the shape of x"),
        ({"statistics": X[0, 0]}, TypeError, "statistics must be a pair"),
        ({"statistics": (X[0, 0], X[0])}, ValueError, r"statistics must have shape \(4,\)"),
        ({"activation": "relu7"}, ValueError, "activation must be one of"),
        ({"alpha": 0.2}, ValueError, "alpha must be None"),
        ({"epsilon": -1}, ValueError, "epsilon must be"),
        ({"axis_name": "batch"}, ValueError, "axis_name must name axes"),
        ({"channel_axis": 0}, ValueError, "channel_axis must be"),
        ({"groups": 3}, ValueError, "groups must divide the 4 channels"),
        ({"groups": 2, "shift": X[0]}, ValueError, r"shift must have shape \(4,\) or \(2, 4\)"),
        ({"groups": 0}, ValueError, "groups must be between"),
        ({"groups": 2, "bias": X[0]}, ValueError, r"bias must have shape \(4,\) or \(2, 4\)"),
    ],
)
def test_mistakes(change, error, message):
    function = jax_ops.group_norm if "groups" in change else jax_ops.batch_norm
    with pytest.raises(error, match=f"^{message}"):
        function(**{"x": X} | change)


def test_too_many_values_are_refused():
    with pytest.raises(ValueError, match=r"^the number of values that a channel of x"):
        jax.eval_shape(jax_ops.batch_norm, jax.ShapeDtypeStruct((2**16, 2**15, 1), "bfloat16"))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("axis", [-1, 1])
def test_more_than_2_to_the_32_elements(axis):
    """Every example is the same, so each has the statistics of one alone."""
    one, scale, bias = data.arrays(0, (1, 1024, 1024), "bfloat16")
    options = {"activation": "swish", "channel_axis": axis}

    @jax.jit
    def last(one):
        x = jnp.broadcast_to(one, (4100, *one.shape[1:]))
        op = functools.partial(data.norm, implementation="cuda", **options)
        y, (d_x, *_) = with_gradients(op)(x, x, scale, bias)
        return y[-1:], d_x[-1:]

    y, (d_x, *_) = data.oracle(one, scale, bias, cotangent=one, **options)
    assert_close(last(one), expect.alike((y, d_x)))


@pytest.mark.parametrize(("shape", "groups"), [((3, 1), 1), ((3, 16), 16), ((1, 16), None)])
def test_a_value_that_is_its_own_mean_has_no_gradient(implementation, shape, groups):
    op = functools.partial(data.norm, groups=groups, implementation=implementation)
    _, (d_x,) = jax.jit(with_gradients(op))(normal(1, shape), normal(0, shape))
    np.testing.assert_array_equal(d_x, 0)
