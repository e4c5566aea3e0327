"""A layer's errors and signature use the layer's own words."""

import inspect
import re

import jax
import pytest
from flax import nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests.helpers import normal

X = normal(0, (2, 5, 6, 4))
NEEDED = {"HingeConv": {"depth": 2}, "FullConv": {}, "Conv": {}, "ConvTranspose": {}}
NNX_LAYERS = [name for name in jax_ops.nnx.__all__ if name not in ("Ordinals", "accelerate")]
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])


def trace(api, name, features=6, **options):
    options = {"kernel_size": (3, 3)} | NEEDED[name] | options
    if api == "linen":
        jax.eval_shape(getattr(jax_ops.linen, name)(features, **options).init, jax.random.key(0), X)
    else:
        layer = getattr(jax_ops.nnx, name)
        jax.eval_shape(lambda: layer(4, features, **options, rngs=nnx.Rngs(0))(X))


@each_api
@pytest.mark.parametrize("name", NEEDED)
@pytest.mark.parametrize("argument", ["strides", "kernel_dilation"])
@pytest.mark.parametrize("value", [-3, (1, 1, 1)])
def test_window_arguments(api, name, argument, value):
    with pytest.raises(ValueError, match=f"^{argument} (must|needs)"):
        trace(api, name, **{argument: value})


@each_api
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("HingeConv", {"kernel_dilation": 4, "padding": 0}, r"with kernel_dilation \(4, 4\) spans"),
        ("FullConv", {"output_padding": 1}, "larger of strides .* and kernel_dilation"),
        ("FullConv", {"padding": 9}, r"strides \(1, 1\), kernel_dilation \(1, 1\)"),
        ("HingeConv", {"feature_group_count": 0}, "^feature_group_count must be between"),
        ("HingeConv", {"feature_group_count": 4}, "^feature_group_count must divide"),
        ("FullConv", {"feature_group_count": 4}, "^feature_group_count must divide"),
    ],
)
def test_arguments_that_do_not_fit_together(api, name, options, message):
    with pytest.raises(ValueError, match=message):
        trace(api, name, **options)


def test_groups_of_the_stand_in():
    with pytest.raises(ValueError, match=r"^feature_group_count must divide"):
        trace("nnx", "Conv", feature_group_count=4)


@pytest.mark.parametrize(("api", "argument"), [("nnx", "out_features"), ("linen", "features")])
@pytest.mark.parametrize("name", ["HingeConv", "FullConv"])
def test_features(api, argument, name):
    with pytest.raises(ValueError, match=f"^{argument} must be between"):
        trace(api, name, features=-1)


@each_api
@pytest.mark.parametrize("name", NNX_LAYERS)
def test_a_misspelt_keyword_names_the_public_class(api, name):
    with pytest.raises(TypeError, match=f"^{name}.*'stride'") as caught:
        getattr(getattr(jax_ops, api), name)(stride=2)
    assert not re.search(r"\b_[A-Za-z]", str(caught.value))


@pytest.mark.parametrize("name", NNX_LAYERS)
def test_signatures_spell_out_their_arguments(name):
    layer = getattr(jax_ops.nnx, name)
    parameters = inspect.signature(layer).parameters
    features = "num_features" if name.endswith("Norm") else "in_features"  # As in Flax.
    assert {features, "dtype", "implementation", "rngs"} <= set(parameters)
    assert not {p.kind for p in parameters.values()} & {
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    }


def test_a_subclass_shows_its_own_arguments():
    class Pointwise(jax_ops.nnx.Conv):
        def __init__(self, width, *, rngs):
            super().__init__(width, width, 1, rngs=rngs)

    assert list(inspect.signature(Pointwise).parameters) == ["width", "rngs"]


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_stand_ins_show_the_arguments_of_flax(name):
    layer = getattr(jax_ops.nnx, name)
    theirs = list(inspect.signature(getattr(nnx, name).__init__).parameters)[1:]
    assert list(inspect.signature(layer).parameters) == [*theirs, "implementation"]
    assert "inputs" in inspect.signature(layer(4, 6, 3, rngs=nnx.Rngs(0))).parameters
    with pytest.raises(TypeError, match=", ".join(theirs)):
        layer(4, 6, 3, stride=2, rngs=nnx.Rngs(0))
