import functools
import pickle

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ops
from jax_ops import activation, activations, gated_activation, scale_bias_activation
from jax_ops._src.activations.formulas import CURVED
from tests import expect
from tests.conftest import CUDA
from tests.helpers import assert_close, assert_equal, kernel_calls, normal, with_gradients
from tests.oracles import activations as oracle

names = st.sampled_from(oracle.NAMES[::-1])
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64"])


def check(op, expected, *arrays):
    with jax.enable_x64(any(a.dtype == "float64" for a in arrays)):
        result = jax.eval_shape(op, *arrays)
        cotangent = normal(9, result.shape, result.dtype)
        got = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close(got, expected(*arrays, cotangent=cotangent))


def test_each_name_is_a_function_in_any_letter_case():
    x = normal(0, (7,)) * 4
    aliases = {"silu": "swish", "sigmoid": "logistic", "revleaky": "leaky"}
    for name in (*oracle.NAMES, *aliases):
        function = pickle.loads(pickle.dumps(getattr(activations, name)))
        assert_close(
            function(x), expect.activation(x, name=aliases.get(name, name), cotangent=x)[0]
        )
        assert_equal(function(x), activation(x, name.upper()))


def test_a_scalar(implementation):
    assert jax.value_and_grad(activations.leaky)(-10.0, implementation=implementation) == (
        -1,
        np.float32(0.1),
    )


@pytest.mark.parametrize("name", ["logistic", "tanh", "elu", "gelu", "swish", "mish", "gelu_exact"])
def test_second_derivatives(name):
    x, step = np.float32([-70, -3, -0.5, *([] if name == "elu" else [0]), 0.7, 25, 1e30]), 1e-5
    got = jax.jit(jax.vmap(jax.grad(jax.grad(getattr(activations, name)))))(x)
    above, below = (oracle.point(name, np.float64(x) + side * step)[1] for side in (1, -1))
    # Far out, a second derivative is what is left of terms as large as the slope.
    expected = expect.summed((above - below) / (2 * step), np.abs(above) + np.abs(below))
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("name", "x", "values", "slopes", "curvature"),
    [
        ("hard_mish", [-3, -2, -1, 0, 2], [0, 0, -0.5, 0, 2], [0, 0, 0, 1, 1], 1),
        ("hard_swish", [-4, -3, 1.5, 3, 4], [0, 0, 1.125, 3, 4], [0, 0, 1, 1, 1], 1 / 3),
    ],
)
def test_hard_gates(implementation, name, x, values, slopes, curvature):
    function, x = getattr(activations, name), np.float32(x)
    got = with_gradients(functools.partial(function, implementation=implementation))(x**0, x)
    assert_close(got, (np.float64(values), (np.float64(slopes),)))
    assert_close(jax.grad(jax.grad(function))(x[2]), np.float64(curvature))


@pytest.mark.parametrize(
    ("name", "alpha"), [("leaky", 0.2), ("REVLEAKY", 3), ("leaky", 0), ("elu", -1.5), ("elu", 0)]
)
@pytest.mark.costly(3)
def test_alpha_in_every_form(implementation, name, alpha):
    x, one = np.round(normal(0, (9, 4)) * 4) / 4, np.ones(4, "float32")
    x[0] = 0
    options = {"alpha": alpha, "implementation": implementation}
    truth = {"name": name.lower().removeprefix("rev"), "alpha": alpha}
    for op, expected, arrays in [
        (activation, expect.activation, (x,)),
        (gated_activation, expect.gated, (x,)),
        (lambda *pair, **more: gated_activation(pair, **more), expect.gated, (x, x + 1)),
        (scale_bias_activation, expect.scale_bias, (x, 2 * one, -one)),
    ]:
        op = functools.partial(op, name=name, **options)
        check(op, functools.partial(expected, **truth), *arrays)

    ends = np.float32([-np.inf, np.inf, np.nan])
    got = getattr(activations, name.lower())(ends, **options)
    assert_close(got, oracle.point(truth["name"], ends, alpha)[0])


@hypothesis.given(
    names,
    dtypes,
    st.sampled_from([(3, 1040), (6, 2, 7), (2,), (700, 6)]),
    st.sampled_from([-1, 0, None]),
)
def test_gated(implementation, name, dtype, shape, axis):
    x = normal(0, shape, dtype)
    op = functools.partial(gated_activation, name=name, implementation=implementation)
    if axis is None or shape[axis] % 2:
        check(
            lambda a, b: op((a, b)),
            functools.partial(expect.gated, name=name),
            x,
            normal(1, shape, dtype),
        )
    else:
        check(
            functools.partial(op, axis=axis),
            functools.partial(expect.gated, name=name, axis=axis),
            x,
        )


@pytest.mark.parametrize("implementation", ["xla", CUDA, pytest.param(None, marks=pytest.mark.gpu)])
@hypothesis.given(
    names,
    dtypes,
    st.sampled_from([(300,), (2, 19, 19), (1,), (2, 8195), (3, 4, 4)]),
    st.sampled_from([3, 1, 64, 255]),
    st.sampled_from([-1, 1]),
)
# One channel, whose parameters' gradients are sums of 722 terms that cancel.
@hypothesis.example("linear", "float32", (2, 19, 19), 1, -1)
@hypothesis.example("mish", "float16", (2, 19, 19), 1, 1)
def test_scale_bias(implementation, name, dtype, pixels, channels, axis):
    x = np.moveaxis(normal(0, (*pixels, channels), dtype), -1, axis)
    # On this grid the sum is exact, so no rounding moves a value across a kink.
    x = (np.round(x * 16) / 16).astype(dtype)
    scale, bias = (np.round(normal(seed, (channels,)) * 16) / 16 for seed in (1, 2))
    options = {"name": name, "channel_axis": axis}
    op = functools.partial(scale_bias_activation, implementation=implementation, **options)
    check(op, functools.partial(expect.scale_bias, **options), x, scale, bias)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CURVED)
def test_float32_parameters_get_float32_gradients_from_a_half_type(implementation, name, dtype):
    """With one pixel, no sum hides the error of a slope."""
    x = np.linspace(-8, 8, 513).astype(dtype)[None]
    scale, bias = np.ones(513, "float32"), np.zeros(513, "float32")
    op = functools.partial(scale_bias_activation, name=name, implementation=implementation)
    check(op, functools.partial(expect.scale_bias, name=name), x, scale, bias)


def test_parameter_gradients_that_cancel_to_nothing(implementation):
    """Each of 722 terms has its negative among the others, so only rounding is left of the sums."""
    half, g, one = normal(0, (1, 19, 19, 1)), normal(1, (1, 19, 19, 1)), np.ones(1, "float32")
    x, cotangent = np.concatenate([half, half[:, ::-1]]), np.concatenate([g, -g[:, ::-1]])
    op = functools.partial(scale_bias_activation, name="mish", implementation=implementation)
    expected = expect.scale_bias(x, one, one, name="mish", cotangent=cotangent)
    assert all(abs(e.value) < 1e-12 for e in expected[1][1:])
    assert_close(jax.jit(with_gradients(op))(cotangent, x, one, one), expected)


def test_scale_and_bias_may_be_left_out(implementation):
    x, given = normal(0, (3,)), normal(1, (3,))
    op = functools.partial(scale_bias_activation, x, name="mish", implementation=implementation)
    for got, z in ((op(None, None), x), (op(given, None), x * given), (op(None, given), x + given)):
        assert_close(got, expect.activation(z, name="mish", cotangent=z)[0])


def test_a_channel_that_is_not_finite_spoils_no_other(implementation):
    x, scale = normal(0, (3, 3, 8195), "bfloat16"), np.float32([1, np.nan, 1])
    options = {"name": "swish", "channel_axis": 1}
    op = functools.partial(scale_bias_activation, implementation=implementation, **options)
    check(op, functools.partial(expect.scale_bias, **options), x, scale, scale)


LINES = [*oracle.LINES, "stair"]
NAMESAKES = {
    "linear": jax.nn.identity,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "hardtan": jax.nn.hard_tanh,
    "leaky": functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
    "leaky_relu": jax.nn.leaky_relu,
    "maximum": lambda x: jnp.maximum(x, 0),
}


@pytest.mark.parametrize("name", LINES)
def test_a_nan_that_the_loss_does_not_use_spares_x_and_bias(implementation, name):
    x, one = np.float32([[0.5], [np.nan]]), np.ones(1, "float32")
    op = functools.partial(scale_bias_activation, name=name, implementation=implementation)
    _, (d_x, _, d_bias) = with_gradients(op)(np.float32([[1], [0]]), x, one, one / 4)
    slope = float(oracle.point(name, 0.75)[1])
    assert_close((d_x, d_bias), (np.float64([[slope], [0]]), np.float64([slope])))


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["plain", "gated", "scale_bias"])
@pytest.mark.parametrize("name", NAMESAKES)
def test_nan_reaches_the_gradients_that_it_does_in_jax_nn(implementation, name, form):
    """With each mixture of NaN and numbers in the operands and the cotangent, one a channel."""
    values = [-8, 0.5, 8, np.nan], [1.25, np.nan], [0, 1, np.nan]
    a, b, g = (np.float32(grid).ravel() for grid in np.meshgrid(*values))
    f, options = NAMESAKES[name], {"name": name, "implementation": implementation}
    ours, plain, arrays = {
        "plain": (lambda x: activation(x, **options), f, (a,)),
        "gated": (lambda *x: gated_activation(x, **options), lambda a, b: f(a) * b, (a, b)),
        "scale_bias": (
            lambda *x: scale_bias_activation(*x, **options),
            lambda x, scale, bias: f(x * scale + bias),
            (a, b, 0 * jnp.ones_like(a)),
        ),
    }[form]
    got, expected = (jax.jit(with_gradients(op))(g, *arrays) for op in (ours, plain))
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("gradient", "expected"), [("exact", [0, 0, np.nan]), ("darknet", [0, 0, 0])]
)
def test_a_nan_stays_in_its_pixel_of_a_normalization(implementation, gradient, expected):
    op, truth = normalization(implementation, False, gradient=gradient)
    x, g = np.float32([[1, -2, 3], [np.nan, -1, 1]]), np.float32([[1, 2, 3], [0, 0, 0]])
    _, (d_x,) = with_gradients(op)(g, x)
    assert_close(d_x[:1], truth(x[:1], cotangent=g[:1])[1][0])
    np.testing.assert_array_equal(d_x[1], expected)


def normalization(implementation, softmax, **options):
    op = jax_ops.normalize_channels_softmax if softmax else jax_ops.normalize_channels
    return (
        functools.partial(op, implementation=implementation, **options),
        functools.partial(expect.normalize, softmax=softmax, **options),
    )


each_normalization = pytest.mark.parametrize(
    ("softmax", "options"), [(False, {}), (True, {}), (True, {"subtract_max": False})]
)


@each_normalization
@pytest.mark.parametrize("gradient", ["exact", "darknet"])
@hypothesis.given(
    dtypes,
    st.sampled_from([(2, 5, 3), (7, 130), (1, 70001), (2, 40, 33)]),
    st.sampled_from([-1, 1]),
)
def test_normalizations(implementation, softmax, options, gradient, dtype, shape, axis):
    functions = normalization(
        implementation, softmax, gradient=gradient, channel_axis=axis, **options
    )
    check(*functions, normal(0, shape, dtype))


def test_the_path_through_the_maximum_is_shared_between_ties(implementation, x64):
    check(*normalization(implementation, True), np.float64([[2, -1, 2, 2], [0, 0, 0, 0]]))


@each_normalization
def test_normalizations_do_not_overflow(implementation, softmax, options):
    op, _ = normalization(implementation, softmax, **options)
    x = np.float32([[3e38, 3e38, -3e38], [-np.inf] * 3, [np.nan, 1, 1]])
    y, (gradient,) = with_gradients(op)(normal(0, x.shape), x)
    half = 1 / (2 + 1e-4 * (softmax and not options))
    assert_close(y, np.float64([[half, half, 0], [0, 0, 0], [np.nan] * 3]))
    assert np.isfinite(gradient[:2]).all()


@pytest.mark.parametrize("subtract_max", [True, False])
@pytest.mark.parametrize("producer", [lambda x: x * 0.3, lambda x: x / 3], ids=["times", "over"])
def test_equal_channels_share_equally_after_a_fused_product(implementation, subtract_max, producer):
    op, _ = normalization(implementation, True, subtract_max=subtract_max)
    x, cotangent = np.float32([[1e10] * 2, [3e12] * 2, [1.7e20] * 2]), np.float32([[1, 0]] * 3)
    step = jax.jit(lambda x: with_gradients(op)(cotangent, producer(x)))
    # Only an optimising compiler fuses the product with the subtraction of the maximum.
    compiled = step.lower(x).compile({"xla_backend_optimization_level": 3})
    half = 1 / (2 + 1e-4 * subtract_max)
    assert_close(compiled(x), (np.full((3, 2), half), np.tile([half / 2, -half / 2], (3, 1))))


X = normal(0, (2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: activation(X, "relu7"), ValueError, "name must be one of 'linear'.*got 'relu7'"),
        (lambda: activation(X, jax.nn.relu), TypeError, "name must be one of"),
        (
            lambda: activation(X, "relu", alpha=0.1),
            ValueError,
            "alpha must be None for name='relu'",
        ),
        (lambda: activation(X, "elu", alpha=X[0]), TypeError, "alpha must be a Python number"),
        (lambda: activation(X, "elu", alpha=np.inf), ValueError, "alpha must be finite"),
        (lambda: activation(X, "leaky_relu", alpha=0), ValueError, "alpha must not be 0"),
        (lambda: activation(X, "leaky", alpha=1e-50), ValueError, "alpha must be 0 or at least"),
        (lambda: gated_activation((X, X), alpha=1), ValueError, "alpha must be None"),
        (lambda: scale_bias_activation(X, None, None, "selu", alpha=1), ValueError, "alpha must"),
        (lambda: gated_activation(X), ValueError, r"even length along axis 1, got \(2, 3\)"),
        (lambda: gated_activation(X, axis=2), ValueError, "x must have an axis 2"),
        (lambda: gated_activation((X, X.T)), ValueError, r"one shape, got \(2, 3\) and \(3, 2\)"),
        (lambda: gated_activation((X, X, X)), TypeError, "or a pair"),
        (
            lambda: scale_bias_activation(X, X[:, 0], None, "relu"),
            ValueError,
            r"scale must.*\(3,\)",
        ),
        (lambda: jax_ops.normalize_channels(X[0], channel_axis=1), ValueError, "an axis 1"),
        (lambda: jax_ops.normalize_channels(X[:, :0]), ValueError, "channels of x must be"),
        (lambda: jax_ops.normalize_channels(X, gradient="fast"), ValueError, "gradient must be"),
        (lambda: jax_ops.normalize_channels_softmax(X, subtract_max=1), TypeError, "subtract_max"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_halves_too_long_for_the_kernel(as_if_built):
    x = jax.ShapeDtypeStruct((2**16, 2**16), "bfloat16")
    op = functools.partial(gated_activation, axis=0)
    assert kernel_calls(with_gradients(op), jax.eval_shape(op, x), x) == []
    with pytest.raises(ValueError, match=r"halves of less than 2\*\*31"):
        jax.eval_shape(functools.partial(gated_activation, axis=0, implementation="CUDA"), x)


@pytest.mark.parametrize(
    ("op", "calls"),
    [
        (lambda x: activation(x, "mish"), 0),
        (lambda x: gated_activation((x, x), "swish"), 0),
        (lambda x: gated_activation(x, "swish"), 1),
        (lambda x: scale_bias_activation(x, x[0], None, "leaky"), 0),
        (lambda x: scale_bias_activation(x, x[0], None, "mish"), 1),
    ],
)
@pytest.mark.parametrize("shape", [(2, 4), (20001, 90)])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: 2 * x + 1], ids=["given", "computed"])
def test_the_default_takes_the_kernels_that_the_manual_lists(op, calls, shape, before, as_if_built):
    x = jax.ShapeDtypeStruct(shape, "bfloat16")
    step = with_gradients(lambda x: op(before(x)))
    assert len(kernel_calls(step, jax.eval_shape(op, x), x)) == calls
