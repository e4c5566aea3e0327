import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from tests import expect
from tests.helpers import assert_close, assert_equal, normal
from tests.oracles.hinge import dead_leaves

X = normal(0, (2, 7, 6, 4))
NAMES = ("thresholds", "ordinals", "weights", "mix")


@pytest.fixture(params=["nnx", "linen"])
def build(request):
    """Builds a layer for `X`, and gives its function and its entries."""

    def with_nnx(name, *args, x=X, **options):
        layer = getattr(jax_ops.nnx, name)(x.shape[-1], *args, **options, rngs=nnx.Rngs(0))
        return layer, [getattr(layer, entry)[...] for entry in NAMES if hasattr(layer, entry)]

    def with_linen(name, *args, x=X, **options):
        layer = getattr(jax_ops.linen, name)(*args, **options)
        variables = layer.init(jax.random.key(0), x)
        entries = variables["params"] | variables["constants"]
        return lambda x: layer.apply(variables, x), [entries[e] for e in NAMES if e in entries]

    return with_nnx if request.param == "nnx" else with_linen


def test_conv_is_the_op(build, implementation):
    options = {"kind": "fern", "implementation": implementation}
    geometry = {"strides": (2, 1), "kernel_dilation": (1, 2), "feature_group_count": 2}
    layer, entries = build("HingeConv", 6, (3, 2), 4, extra=(3,), **geometry, **options)
    assert [e.shape for e in entries] == [(6, 2, 4), (6, 2, 4), (6, 2, 16, 3)]
    window = {"stride": (2, 1), "dilation": (1, 2), "padding": "SAME"}
    assert_equal(layer(X), jax_ops.hinge_conv(X, *entries, (3, 2), **window, **options))


def test_forest_is_the_op(build, implementation):
    layer, entries = build("HingeForest", 5, 3, implementation=implementation)
    assert [e.shape for e in entries] == [(5, 7), (5, 7), (5, 8)]
    assert_equal(layer(X), jax_ops.hinge_forest(X, *entries, implementation=implementation))


def test_mixed_forest_is_the_op(build, implementation):
    options = {"extra": (2,), "mix_features": 3, "implementation": implementation}
    layer, (*entries, mix) = build("HingeForest", 5, 3, **options)
    assert mix.shape == (5, 3) and mix.all()
    assert_equal(
        layer(X), jax_ops.hinge_forest(X, *entries, mix=mix, implementation=implementation)
    )


def test_mix_is_a_parameter():
    options = {"mix_features": 1, "mix_init": jax.nn.initializers.ones, "param_dtype": jnp.bfloat16}
    layer = jax_ops.nnx.HingeForest(4, 5, 3, **options, rngs=nnx.Rngs(0))
    variables = jax_ops.linen.HingeForest(5, 3, **options).init(jax.random.key(0), X)
    for parameters in nnx.to_pure_dict(nnx.state(layer, nnx.Param)), variables["params"]:
        assert_equal(parameters["mix"], np.ones((5, 1), jnp.bfloat16))


def test_mix_features_is_checked(build):
    with pytest.raises(ValueError, match=r"^mix_features must be between 1"):
        build("HingeForest", 5, 3, mix_features=0)


def test_batch_axes(build):
    layer, _ = build("HingeConv", 3, (3, 3), 2)
    assert_close(layer(X[0]), expect.alike(layer(X)[0]))
    assert_close(layer(X[None]), expect.alike(layer(X)[None]))
    layer, _ = build("HingeConv", 3, 3, 2, x=X[0])
    assert layer(X[0]).shape == (7, 6, 3)
    with pytest.raises(ValueError, match="kernel_size must have one entry for each spatial axis"):
        layer(X)


def test_dtypes_and_initialisers(build):
    options = {"weights_init": jax.nn.initializers.ones, "ordinals": "sequential"}
    layer, entries = build("HingeForest", 2, 2, dtype=jnp.bfloat16, **options)
    assert (entries[2] == 1).all()
    assert entries[1].tolist() == [[0, 1, 2], [3, 0, 1]]
    assert_equal(layer(X), jax_ops.hinge_forest(X.astype(jnp.bfloat16), *entries))

    layer, entries = build("HingeForest", 2, 2, param_dtype=jnp.bfloat16)
    assert [e.dtype for e in entries] == ["bfloat16", "int32", "bfloat16"]
    assert layer(X).dtype == "float32"


@pytest.mark.parametrize("args", [("HingeForest", 5, 3), ("HingeConv", 3, (2, 1), 3)], ids=str)
@pytest.mark.costly
def test_only_the_default_thresholds_are_fixed(build, args):
    _, (thresholds, ordinals, _) = build(*args)
    assert dead_leaves(thresholds, ordinals) == 0
    _, (thresholds, ordinals, _) = build(*args, thresholds_init=jax.nn.initializers.ones)
    assert (thresholds == 1).all()
    assert dead_leaves(thresholds, ordinals) > 0


def test_nnx_trains_parameters_and_saves_ordinals():
    def make(seed):
        return jax_ops.nnx.HingeConv(4, 3, (3, 3), 3, deterministic=True, rngs=nnx.Rngs(seed))

    layer, other = make(0), make(1)
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(layer)))
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1), wrt=nnx.Param)
    layer.train()
    optimizer.update(layer, nnx.grad(lambda layer: layer(X).sum())(layer))
    after = nnx.to_pure_dict(nnx.state(layer))
    changed = {name: bool((before[name] != after[name]).any()) for name in after}
    assert changed == {"thresholds": True, "ordinals": False, "weights": True}
    assert layer.deterministic_gradients is True

    nnx.update(other, nnx.state(layer))
    assert_equal(other(X), layer(X))
    with pytest.raises(ValueError, match="x must have 4 features"):
        layer(X[..., :2])


LABELS = np.int32(X[..., 2] > 0.3)


@pytest.fixture(params=["nnx", "linen"])
def start(request):
    """Gives the entries of a forest as they are drawn, and after a method that starts it."""

    def with_nnx(method, *data, **options):
        layer = jax_ops.nnx.HingeForest(4, 8, 2, **options, rngs=nnx.Rngs(0))
        drawn = nnx.to_pure_dict(nnx.state(layer))
        getattr(layer, method)(*data, **({"rngs": nnx.Rngs(1)} if method == "init_greedy" else {}))
        return drawn, nnx.to_pure_dict(nnx.state(layer))

    def with_linen(method, *data, **options):
        layer, key = jax_ops.linen.HingeForest(8, 2, **options), jax.random.key(0)
        both = layer.init(key, X), layer.init(key, *data, method=method)
        return [variables["params"] | variables["constants"] for variables in both]

    return with_nnx if request.param == "nnx" else with_linen


def test_init_medians(start):
    drawn, started = start("init_medians", X, kind="fern", param_dtype=jnp.bfloat16, mix_features=1)
    medians = np.median(X, (0, 1, 2))[drawn["ordinals"]].astype(jnp.bfloat16)
    assert_equal(started, drawn | {"thresholds": medians})


def test_init_greedy(start):
    drawn, started = start("init_greedy", X, LABELS)
    assert jax.tree.map(jax.typeof, started) == jax.tree.map(jax.typeof, drawn)
    assert_equal(started["weights"], drawn["weights"])
    roots = started["thresholds"][:, 0][started["ordinals"][:, 0] == 2]
    assert len(roots) and all(((X[..., 2] > root) == LABELS).all() for root in roots)


def test_thresholds_from_data_fit_the_parameters_dtype(start):
    _, started = start("init_greedy", 1e5 * X, LABELS, param_dtype=jnp.float16)
    assert started["thresholds"].dtype == "float16" and np.isfinite(started["thresholds"]).all()


def test_init_greedy_errors(start):
    with pytest.raises(ValueError, match=r"^kind must be 'tree' for init_greedy, got 'fern'"):
        start("init_greedy", X, LABELS, kind="fern")
    with pytest.raises(ValueError, match=r"^labels must have the shape of x"):
        start("init_greedy", X, LABELS[0])


def test_a_linen_parent_starts_its_forest_from_the_forests_input():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            forest = jax_ops.linen.HingeForest(3, 1, name="forest")
            if self.is_initializing():
                forest.init_medians(x + 10)
            return forest(x + 10)

    y, variables = jax.jit(Model().init_with_output)(jax.random.key(0), X)
    medians = np.median(X + 10, (0, 1, 2))[variables["constants"]["forest"]["ordinals"]]
    assert_close(variables["params"]["forest"]["thresholds"], medians)
    assert_close(Model().apply(variables, X), y)


def test_linen_keeps_ordinals_in_constants():
    layer = jax_ops.linen.HingeForest(features=3, depth=3)
    variables, other = (layer.init(jax.random.key(seed), X) for seed in range(2))
    assert {name: set(entries) for name, entries in variables.items()} == {
        "params": {"thresholds", "weights"},
        "constants": {"ordinals"},
    }
    restored = flax.serialization.from_bytes(other, flax.serialization.to_bytes(variables))
    assert_equal(layer.apply(restored, X), layer.apply(variables, X))
