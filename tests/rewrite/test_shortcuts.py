"""A norm hands its input on to a shortcut, and adds that reader's gradient to its own."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import subjaxprs
from jax.sharding import PartitionSpec as P

from jax_ops import accelerate
from jax_ops._src.core.primitive import call_p
from tests.helpers import normal
from tests.meshes import each_axis_type, make_mesh, run
from tests.rewrite.compare import assert_alike, assert_unchanged, norm, with_gradients

X, SCALE = normal(0, (4, 5, 4, 8)), 1 + normal(1, 8) / 4


def batch(x, scale):
    return jax.nn.silu(norm(x) * scale)


def groups(x, scale):
    return norm(x.reshape(*x.shape[:3], 2, -1), (1, 2, 4)).reshape(x.shape) * scale


def shifted(x, scale):
    return groups(x + scale**2, scale)


def with_residual(x, scale):
    return jax.nn.silu(norm(x) * scale + jnp.cos(x))


def signs(x, scale):
    return jax.nn.relu(norm(x) * scale + jnp.cos(x))


def planes(x, scale):
    return (norm(x.transpose(0, 3, 1, 2), (2, 3)) * scale[:, None, None]).transpose(0, 2, 3, 1)


def block(layer, x, scale):
    return jnp.sin(layer(x, scale)) + x


def handed(function, *args):
    """How many norms give a second array like their input."""
    found, pending = 0, [jax.make_jaxpr(accelerate(function))(*args).jaxpr]
    while pending:
        jaxpr = pending.pop()
        calls = [e.params["call"] for e in jaxpr.eqns if e.primitive is call_p]
        found += sum(call.op.options.hands_on for call in calls)
        pending += [] if calls else subjaxprs(jaxpr)
    return found


def model(layer, x, scale):
    return block(layer, block(layer, x, scale), scale)


each_layer = pytest.mark.parametrize(
    "layer", [batch, groups, shifted, with_residual, signs, planes]
)


@each_layer
def test_each_norm_hands_its_input_on(layer):
    assert handed(functools.partial(model, layer), X, SCALE) == 2


@each_layer
@pytest.mark.costly(4)
def test_the_results_and_gradients_stay(layer, route):
    assert_unchanged(functools.partial(model, layer), X, SCALE, implementation=route)


LEFT = {
    "another reader": lambda x, s: (block(batch, x, s), jnp.cos(x)),
    "returned": lambda x, s: (block(batch, x, s), x),
    "a product": lambda x, s: jnp.sin(batch(x, s)) * x,
    "a sum with something else": lambda x, s: (batch(x, s), x + 1),
    "a frozen path": lambda x, s: jax.jit(lambda y: 2 * lax.stop_gradient(y))(batch(x, s)) + x,
    "a path through flags": lambda x, s: (batch(x, s) > 0).astype(x.dtype) + x,
    "given statistics": lambda x, s: jnp.sin(jax.nn.silu((x - s) * lax.rsqrt(s**2 + 1e-3))) + x,
}


@pytest.mark.parametrize("name", LEFT)
def test_other_readers_keep_the_input_itself(name):
    assert handed(LEFT[name], X, SCALE) == 0


AROUND = {
    "vmap": lambda f: lambda x, s: jax.vmap(f, (0, None))(jnp.stack([x, x**2]), s),
    "ensemble": lambda f: lambda x, s: jax.vmap(f, (None, 0))(x, jnp.stack([s, s**2])),
    "jvp": lambda f: lambda x, s: jax.jvp(f, (x, s), (x**2, s**2)),
    "jvp by the scale": lambda f: lambda x, s: jax.jvp(functools.partial(f, x), (s,), (s**2,)),
    "grad": lambda f: jax.grad(lambda x, s: jnp.sin(f(x, s)).sum()),
    "checkpoint": jax.checkpoint,
    "twice": accelerate,
}


@pytest.mark.costly(2)
@pytest.mark.parametrize("layer", [shifted, signs])
@pytest.mark.parametrize("name", AROUND)
def test_transformations_around_it(name, layer):
    assert_unchanged(functools.partial(block, layer), X, SCALE, around=AROUND[name])


@each_axis_type
@pytest.mark.costly(2)
def test_a_sharded_batch_is_not_gathered(route, axis_type):
    function = functools.partial(block, batch)
    fast = with_gradients(accelerate(function, implementation=route))
    found, collectives = run(fast, make_mesh(axis_type), (P("data"), P()), (X, SCALE))
    assert_alike(*jax.device_get((found, jax.jit(with_gradients(function))(X, SCALE))))
    assert collectives <= {"all-reduce"}
