import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests import expect
from tests.helpers import assert_close, assert_equal, kernel_calls, normal

X = normal(0, (2, 5, 6, 4))
NORMAL = jax.nn.initializers.normal(1)
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])


def build(api, module, name, x, features, **options):
    """The layer as a function of its parameters and its input, and those parameters."""
    options = {"bias_init": NORMAL} | options
    if api == "linen":
        layer = getattr(module, name)(features, **options)
        return layer.apply, layer.init(jax.random.key(0), x)
    layer = getattr(module, name)(x.shape[-1], features, **options, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)
    return lambda state, x: nnx.merge(graph, state)(x), state


def halve(*arrays, dtype):
    """Stands for a `promote_dtype` of the user's. NNX passes one tuple."""
    return [a / 2 for a in (arrays[0] if len(arrays) == 1 else arrays)]


SHARED = [
    {},
    {"kernel_size": 3, "strides": 2},  # Two batch axes.
    {"kernel_size": (2, 3, 2), "strides": (1, 2, 3), "padding": "VALID", "use_bias": False},
    {"strides": (2, 3), "padding": ((0, 4), (2, 1)), "kernel_dilation": (1, 2)},
    {"strides": (2, 1), "padding": 1, "mask": "given", "precision": "highest"},
    {"kernel_size": (4, 3), "strides": (2, 3), "padding": "CIRCULAR"},
    {"dtype": "bfloat16", "param_dtype": "float16", "kernel_init": NORMAL},
    {"promote_dtype": halve},
]
EXPRESSIBLE = [
    *(("Conv", options) for options in SHARED),
    ("Conv", {"padding": "REFLECT", "feature_group_count": 2, "strides": None}),
    ("Conv", {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    ("Conv", {"kernel_size": (2, 2), "padding": "SAME_LOWER"}),
    *(("ConvTranspose", options) for options in SHARED),
    ("ConvTranspose", {"strides": (2, 4), "transpose_kernel": True, "mask": "given"}),
    ("ConvTranspose", {"kernel_size": (9, 2), "padding": "CIRCULAR", "transpose_kernel": True}),
    ("ConvTranspose", {"strides": (2, 2), "padding": ((-1, 0), (1, -2))}),
]
BEYOND = [
    ("Conv", {"input_dilation": 2, "padding": 1}, "input_dilation"),
    ("Conv", {"padding": ((-1, 0), (0, 0))}, "negative padding"),
    ("Conv", {"kernel_size": (6, 3), "padding": "VALID"}, "a window larger"),
    ("Conv", {"param_dtype": "complex64", "kernel_init": NORMAL}, "dtype complex64"),
    ("Conv", {"conv_general_dilated": functools.partial(lax.conv_general_dilated)}, "your own"),
    ("ConvTranspose", {"padding": ((-2, -2), (0, 0))}, "leaves no window"),
    ("ConvTranspose", {"dtype": "bfloat16", "preferred_element_type": "float32"}, "preferred"),
]


def both_layers(api, name, options, implementation):
    options = {"kernel_size": (3, 2)} | options
    if "mask" in options:
        channels = (6, 4) if options.get("transpose_kernel") else (4, 6)
        options["mask"] = normal(1, (3, 2, *channels)) > 0
    flax, ours = (nnx, jax_ops.nnx) if api == "nnx" else (linen, jax_ops.linen)
    theirs = build(api, flax, name, X, 6, **options)
    return theirs, build(api, ours, name, X, 6, implementation=implementation, **options)


@each_api
@pytest.mark.parametrize(("name", "options"), EXPRESSIBLE)
@pytest.mark.costly(6)
def test_stand_ins_match_flax(api, name, options, implementation):
    (theirs, parameters), (ours, own) = both_layers(api, name, options, implementation)
    assert jax.tree.structure(own) == jax.tree.structure(parameters)
    assert_equal(own, parameters)

    @functools.partial(jax.jit, static_argnums=0)
    def step(function):
        y, pullback = jax.vjp(function, parameters, X)
        gradients = pullback(normal(2, y.shape, y.dtype))
        return jax.tree.map(lambda a: a.astype(y.dtype), (y, gradients))

    got, expected = step(ours), step(theirs)
    assert got[0].dtype == expected[0].dtype
    assert_close(got, expect.alike(expected, expected[0].dtype))


@each_api
@pytest.mark.parametrize(("name", "options", "reason"), BEYOND)
def test_what_the_ops_cannot_express(api, name, options, reason):
    (theirs, parameters), (ours, _) = both_layers(api, name, options, None)
    assert_equal(ours(parameters, X), theirs(parameters, X))
    with pytest.raises(ValueError, match=reason):
        both_layers(api, name, options, "cuda")[1][0](parameters, X)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "FullConv"])
def test_implementation_reaches_the_op(name, as_if_built):
    layer = getattr(jax_ops.nnx, name)(4, 6, (3, 3), implementation="cuda", rngs=nnx.Rngs(0))
    assert kernel_calls(lambda x: layer(x), X)
    layer = getattr(jax_ops.linen, name)(6, (3, 3), implementation="xla")
    variables = layer.init(jax.random.key(0), X)
    assert not kernel_calls(layer.apply, variables, X)
    assert kernel_calls(layer.clone(implementation="cuda").apply, variables, X)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "FullConv"])
def test_set_attributes_changes_the_implementation(name, as_if_built):
    layer = getattr(jax_ops.nnx, name)(4, 6, (3, 3), implementation="xla", rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer)
    state = nnx.state(model)
    for implementation in ("cuda", "xla"):
        model.set_attributes(implementation=implementation)
        copy = nnx.clone(model)
        assert copy.layers[0].implementation == implementation
        assert bool(kernel_calls(lambda x, copy=copy: copy(x), X)) == (implementation == "cuda")
        assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(state)


def test_set_attributes_keeps_a_convolution_of_your_own():
    own = functools.partial(lax.conv_general_dilated)
    layer = jax_ops.nnx.Conv(4, 6, (3, 3), conv_general_dilated=own, rngs=nnx.Rngs(0))
    layer.set_attributes(implementation="xla")
    assert layer.conv_general_dilated is own
    for value, message in (("cuda", "your own"), ("gpu", "implementation must be")):
        with pytest.raises(ValueError, match=message):
            layer.set_attributes(implementation=value)


def test_linen_names_its_layers_as_flax_does():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jax_ops.linen.ConvTranspose(2, (2, 2))(jax_ops.linen.Conv(2, (2, 2))(x))

    shapes = jax.eval_shape(Model().init, jax.random.key(0), X)
    assert set(shapes["params"]) == {"Conv_0", "ConvTranspose_0"}


@each_api
def test_full_conv_is_the_op(api, implementation):
    shared = {"padding": (1, 0), "output_padding": (1, 0), "implementation": implementation}
    options = {"strides": (2, 1), "kernel_dilation": (1, 2), "feature_group_count": 2}
    module = getattr(jax_ops, api)
    layer, state = build(api, module, "FullConv", X, 6, kernel_size=(3, 2), **options, **shared)
    entries = state["params"] if api == "linen" else nnx.to_pure_dict(state)
    assert {name: a.shape for name, a in entries.items()} == {"kernel": (3, 2, 3, 4), "bias": (6,)}
    expected = jax_ops.conv_transpose(
        X, **entries, stride=(2, 1), dilation=(1, 2), groups=2, **shared
    )
    expected = expect.alike(expected)
    assert_close(layer(state, X), expected)
    assert_close(layer(state, X[1]), expected[1])


@each_api
def test_full_conv_dtypes_and_scale(api):
    x = normal(0, (1, 8, 64), "bfloat16")
    options = {"kernel_size": 4, "feature_group_count": 2, "use_bias": False}
    for dtype in (None, "bfloat16"):
        layer, state = build(api, getattr(jax_ops, api), "FullConv", x, 32, dtype=dtype, **options)
        assert layer(state, x).dtype == (dtype or "float32")
    (kernel,) = jax.tree.leaves(state)
    assert kernel.dtype == "float32" and np.isclose(kernel.var(), 1 / (4 * 32), rtol=0.1)


@pytest.mark.parametrize("norm", ["WeightNorm", "SpectralNorm"])
def test_full_conv_under_norms(norm):
    """Under either norm, the scale of the kernel makes no difference."""
    options = {"update_stats": False} if norm == "SpectralNorm" else {}

    def with_nnx(scale):
        init = jax.nn.initializers.normal(scale)
        layer = jax_ops.nnx.FullConv(4, 3, (3, 3), 2, kernel_init=init, rngs=nnx.Rngs(0))
        return getattr(nnx, norm)(layer, rngs=nnx.Rngs(1))(X, **options)

    def with_linen(scale):
        init = jax.nn.initializers.normal(scale)
        layer = getattr(linen, norm)(jax_ops.linen.FullConv(3, (3, 3), 2, kernel_init=init))
        return layer.init_with_output(jax.random.key(0), X, **options)[0]

    for function in (with_nnx, with_linen):
        assert jnp.abs(function(1.0)).max() > 0
        assert_close(function(8.0), expect.alike(function(1.0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_group_count": 4}, "feature_group_count must divide"),
        ({"kernel_size": (0, 3)}, "kernel_size must be between"),
        ({"kernel_size": 3}, "one entry for each spatial axis"),
    ],
)
@each_api
def test_full_conv_mistakes(api, options, message):
    with pytest.raises(ValueError, match=message):
        options = {"kernel_size": (3, 3)} | options
        layer, state = build(api, getattr(jax_ops, api), "FullConv", X, 6, **options)
        layer(state, X)
