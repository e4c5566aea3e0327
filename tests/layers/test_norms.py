"""The stand-ins for Flax's norms, beside Flax's own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ops.linen
import jax_ops.nnx
from tests import expect
from tests.helpers import assert_close, assert_equal, kernel_calls, normal

X, RESIDUAL, COTANGENT = (normal(seed, (3, 4, 5, 4)) for seed in range(3))
MASK = normal(3, X.shape) > -1
RANDOM = {"scale_init": nnx.initializers.normal(1), "bias_init": nnx.initializers.normal(1)}
# The layer, its options, and those of its call.
ON_THE_OPS = {
    "batch": ("BatchNorm", {"use_running_average": False, "momentum": 0.8}, {}),
    "batch-planar": ("BatchNorm", {"use_running_average": False, "axis": 1, "use_bias": False}, {}),
    "batch-frozen": ("BatchNorm", {"epsilon": 0.1}, {"use_running_average": True}),
    "group": ("GroupNorm", {"num_groups": 2}, {}),
    "group-size": ("GroupNorm", {"num_groups": None, "group_size": 4, "use_scale": False}, {}),
    "instance": ("InstanceNorm", {}, {}),
    "instance-planar": ("InstanceNorm", {"feature_axes": 1}, {}),
}
ON_FLAX = {
    "batch-mask": ("BatchNorm", {"use_running_average": False}, {"mask": MASK}),
    "group-axes": ("GroupNorm", {"num_groups": 2, "reduction_axes": (1, 2, -1)}, {"mask": MASK}),
    "instance-mask": ("InstanceNorm", {}, {"mask": MASK}),
}
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def pure(api, ours, name, options, call):
    """The layer's first state, and `(state, x, **more) -> (y, next state)`."""
    if api == "linen":
        layer = getattr(jax_ops.linen if ours else linen, name)(**options, **RANDOM)
        state = layer.init(jax.random.key(0), X, **call)
        return state, lambda state, x, **more: layer.apply(state, x, **call, **more, mutable=True)
    layer = getattr(jax_ops.nnx if ours else nnx, name)(4, **options, **RANDOM, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)

    def apply(state, x, **more):
        layer = nnx.merge(graph, state, copy=True)
        return layer(x, **call, **more), nnx.state(layer)

    return state, apply


def step(apply, state, **more):
    def loss(state, x):
        y, updated = apply(state, x, **more)
        return (y * COTANGENT).sum(), (y, updated)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(state, X)


@each_api
@each(ON_THE_OPS | ON_FLAX)
@pytest.mark.costly(6)
def test_the_same_state_results_and_gradients_as_flax(api, case):
    (state, ours), (same, theirs) = (pure(api, side, *case) for side in (True, False))
    assert jax.tree.structure(state) == jax.tree.structure(same)
    assert_equal(state, same)
    assert_close(step(ours, state), expect.alike(step(theirs, state)))


@each_api
@each(ON_FLAX)
def test_a_large_mean_does_not_cancel_the_variance_on_flax_either(api, case):
    state, ours = pure(api, True, *case)
    x = np.round(X * 4)
    # In float32 a mean of this size is only known to a thousandth.
    np.testing.assert_allclose(ours(state, x + 10_000)[0], ours(state, x)[0], rtol=0, atol=2e-3)


@each_api
@each(ON_THE_OPS | ON_FLAX)
@pytest.mark.costly(4)
def test_the_residual_and_the_activation_follow_the_norm(api, case):
    name, options, call = case
    state, ours = pure(api, True, name, options | {"activation": "leaky", "alpha": 0.3}, call)
    _, theirs = pure(api, False, *case)

    def block(state, x):
        y, updated = theirs(state, x)
        return jax.nn.leaky_relu(y + RESIDUAL, 0.3), updated

    assert_close(step(ours, state, residual=RESIDUAL), expect.alike(step(block, state)))


@each_api
@each(ON_THE_OPS)
@pytest.mark.parametrize(
    ("data", "dtype"), [("bfloat16", None), ("float32", "bfloat16"), ("int32", None)]
)
def test_the_result_has_the_dtype_of_flax(api, case, data, dtype):
    name, options, call = case
    sides = (pure(api, side, name, options | {"dtype": dtype}, call) for side in (True, False))
    ours, theirs = (jax.eval_shape(apply, state, X.astype(data))[0] for state, apply in sides)
    assert ours.dtype == theirs.dtype


@each_api
@each(ON_THE_OPS)
@pytest.mark.costly(4)
def test_they_run_on_the_kernels(api, case, as_if_built):
    name, options, call = case
    state, apply = pure(api, True, name, options, call)
    calls = kernel_calls(lambda x: apply(state, x)[0], X)
    assert calls == ([] if call else ["norm_forward"])  # XLA fuses a frozen one.


@each_api
@each(ON_FLAX)
def test_cuda_refuses_what_goes_to_flax(api, case):
    name, options, call = case
    with pytest.raises(
        ValueError, match=f'^{name} with implementation="cuda" has no kernel for a mask'
    ):
        state, apply = pure(api, True, name, options | {"implementation": "cuda"}, call)
        apply(state, X)


def test_the_second_argument_is_a_residual_or_the_flag_of_flax():
    layer = jax_ops.nnx.BatchNorm(4, epsilon=0, rngs=nnx.Rngs(0))
    assert_close(layer(X, True), X)
    layer.eval()
    assert_close(layer(X, RESIDUAL), X + RESIDUAL)


@each_api
def test_a_large_mean_does_not_cancel_the_variance(api):
    x, options = np.float32([[9999], [10001]]), {"use_running_average": False, "epsilon": 0}
    if api == "nnx":
        y = jax_ops.nnx.BatchNorm(1, **options, rngs=nnx.Rngs(0))(x)
    else:
        y, _ = jax_ops.linen.BatchNorm(**options).init_with_output(jax.random.key(0), x)
    assert_close(y, x - 10000)


def test_statistics_are_shared_along_axis_name():
    layer = jax_ops.linen.BatchNorm(False, axis_name="part", momentum=0)
    state = layer.init(jax.random.key(0), X)
    apply = jax.vmap(lambda x: layer.apply(state, x[None], mutable=True)[1], axis_name="part")
    assert_close(apply(X)["batch_stats"]["var"], jnp.tile(X.var((0, 1, 2)), (3, 1)))


def test_the_signature_and_mistakes():
    names = list(inspect.signature(jax_ops.nnx.GroupNorm).parameters)
    _, *theirs = inspect.signature(nnx.GroupNorm.__init__).parameters
    assert names == [*theirs, "activation", "alpha", "implementation"]
    with pytest.raises(ValueError, match=r"^activation must be one of"):
        jax_ops.nnx.BatchNorm(4, activation="relu7", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"^Number of groups \(3\) does not divide"):
        jax_ops.linen.GroupNorm(3).init(jax.random.key(0), X)
