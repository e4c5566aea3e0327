"""The same block matches in every framework."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.extend.core import subjaxprs

import jax_ops
import jax_ops.nnx
from jax_ops._src.core.primitive import call_p
from tests.helpers import normal
from tests.rewrite.compare import assert_alike, assert_unchanged, calls

X, KEY = normal(0, (2, 6, 6, 4)), jax.random.key(0)
CONV, POOL = "conv(bias=...)", "max_pool(kernel_size=(2, 2), stride=(2, 2))"
BATCH = 'batch_norm(activation="relu", residual=...)'
FROZEN = 'batch_norm(statistics=..., activation="relu", residual=...)'
GROUP = 'group_norm(groups=2, activation="silu")'


def wanted(training):
    """In training, the norm has no use for the convolution's bias."""
    return ["conv()", BATCH, GROUP, POOL] if training else [CONV, FROZEN, GROUP, POOL]


def drawn(make):
    """Its arrays are positive, since some are variances, and no initialiser is compiled."""
    leaves, structure = jax.tree.flatten(eqx.filter_eval_shape(make))
    return structure.unflatten(
        jnp.asarray(0.3 + abs(normal(i, a.shape))).astype(a.dtype) if hasattr(a, "shape") else a
        for i, a in enumerate(leaves)
    )


def equations(program):
    yield from program.eqns
    for inner in subjaxprs(program):
        yield from equations(inner)


def with_linen(training, layers=linen, dtype=None):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            y = layers.BatchNorm(not training, dtype=dtype)(linen.Conv(4, (3, 3), dtype=dtype)(x))
            y = linen.silu(layers.GroupNorm(2, dtype=dtype)(linen.relu(y + x.astype(y.dtype))))
            return linen.max_pool(y, (2, 2), (2, 2))

    variables = drawn(lambda: Block().init(KEY, X))
    return lambda variables, x: Block().apply(variables, x, mutable="batch_stats"), variables, X


class Block(nnx.Module):
    def __init__(self, layers, training):
        rngs = nnx.Rngs(0)
        self.conv, self.group = nnx.Conv(4, 4, (3, 3), rngs=rngs), layers.GroupNorm(4, 2, rngs=rngs)
        self.norm = layers.BatchNorm(4, use_running_average=not training, rngs=rngs)

    def __call__(self, x):
        y = nnx.silu(self.group(nnx.relu(self.norm(self.conv(x)) + x)))
        return nnx.max_pool(y, (2, 2), (2, 2))


def with_nnx(training, layers=nnx):
    graph, state = nnx.split(nnx.eval_shape(lambda: Block(layers, training)))

    def function(state, x):
        block = nnx.merge(graph, state, copy=True)
        return block(x), nnx.state(block, nnx.BatchStat)

    return function, drawn(lambda: jax.tree.map(jnp.zeros_like, state)), X


def with_haiku(training):
    def block(x, training=True):
        y = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(x), training)
        return hk.max_pool(jax.nn.silu(hk.GroupNorm(2)(jax.nn.relu(y + x))), 2, 2, "VALID")

    model = hk.transform_with_state(block)
    variables = drawn(lambda: model.init(KEY, X))
    return lambda variables, x: model.apply(*variables, None, x, training), variables, X


def one_example(training, mode="batch"):
    def make():
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
            4, "batch", mode=mode, inference=not training
        )
        return eqx.nn.Conv2d(4, 4, 3, padding=1, key=KEY), norm, eqx.nn.GroupNorm(2, 4), state

    arrays, rest = eqx.partition(drawn(make), eqx.is_array)

    def block(arrays, x):
        conv, norm, group, state = eqx.combine(arrays, rest)
        y, state = norm(conv(x), state)
        return eqx.nn.MaxPool2d(2, 2)(jax.nn.silu(group(jax.nn.relu(y + x)))), state

    return block, arrays, X.transpose(0, 3, 1, 2)


def over_batch(function):
    return jax.vmap(function, (None, 0), (0, None), axis_name="batch")


def with_equinox(training):
    block, *args = one_example(training)
    return over_batch(block), *args


FRAMEWORKS = {
    "linen": with_linen,
    "nnx": with_nnx,
    "haiku": with_haiku,
    "equinox": with_equinox,
    "ours": lambda training: with_nnx(training, jax_ops.nnx),
}


@pytest.mark.costly(3)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_block(name, training):
    function, *args = FRAMEWORKS[name](training)
    assert calls(function, *args) == wanted(training)
    assert_unchanged(function, *args)


@pytest.mark.costly(1)
@pytest.mark.parametrize("training", [True, False])
def test_equinox_with_the_vmap_outside(training):
    block, arrays, x = one_example(training)
    if not training:
        assert calls(block, arrays, x[0]) == wanted(training)
    assert_unchanged(block, arrays, x, around=over_batch)


@pytest.mark.parametrize("training", [True, False])
def test_half_precision_matches_too(training):
    function, *args = with_linen(training, dtype="bfloat16")
    assert calls(function, *args) == wanted(training)


def test_behind_a_convolution_the_ops_have_their_channels_last():
    """As cuDNN has, so that XLA transposes nothing between them."""
    function, *args = with_equinox(True)
    program = jax.make_jaxpr(jax_ops.accelerate(function))(*args).jaxpr
    options = [e.params["call"].op.options for e in equations(program) if e.primitive is call_p]
    layouts = [getattr(o, "patches", o).channels_last for o in options]
    assert layouts == [False, True, True, True]


def test_running_statistics_read_the_ops_results():
    function, *args = with_linen(True)
    program = jax.make_jaxpr(jax_ops.accelerate(function))(*args)
    assert "reduce_sum" not in {equation.primitive.name for equation in program.eqns}


def test_nnx_modules_are_updated():
    def loss(block, x, *, power):
        return jnp.sum(block(x) ** power)

    _, state, x = with_nnx(True)
    graph = nnx.graphdef(nnx.eval_shape(lambda: Block(nnx, True)))
    found = []
    for f in (jax_ops.nnx.accelerate(loss), loss):
        block = nnx.merge(graph, state, copy=True)
        step = nnx.jit(lambda block, x, f=f: nnx.grad(lambda b: f(b, x, power=2))(block))
        found.append((step(block, x), nnx.state(block)))
    assert_alike(*found)
    assert (block.norm.mean[...] != state["norm"]["mean"][...]).all()
    assert len(calls(jax_ops.nnx.accelerate(lambda b, x: b(x), skip="pool"), block, x)) == 3
    assert len(calls(lambda b, x: b(x), block, x)) == 4
    with pytest.raises(TypeError, match=r"jax_ops\.nnx\.accelerate"):
        jax_ops.accelerate(loss)(block, x, power=2)


def test_an_nnx_module_of_an_outer_trace_may_be_read():
    def loss(student, teacher, x):
        return jnp.sum((student(x) - 2 * teacher(x)) ** 2)

    student, teacher = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
    functions = jax_ops.nnx.accelerate(loss), loss
    assert_alike(*(nnx.grad(lambda m, f=f: f(m, teacher, X))(student) for f in functions))


@pytest.mark.parametrize("method", [False, True])
def test_an_nnx_module_may_be_the_function(method):
    layer = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
    function = jax_ops.nnx.accelerate(layer.__call__ if method else layer)
    assert calls(function, X[..., :2]) == calls(layer, X[..., :2]) == ["batch_norm()"]
    function(x=jnp.array([[2.0, 0], [6, 4]]))
    assert layer.mean[...].tolist() == [2, 1]


def test_equinox_modules_and_states_are_arguments():
    def block(layers, state, x):
        def one(x):
            y, new = layers[0](x, state)
            return layers[1](y), new

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x)

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "batch", mode="batch")
    found = eqx.filter_jit(jax_ops.accelerate(block))([norm, jax.nn.relu], state, X)
    assert_alike(found, eqx.filter_jit(block)([norm, jax.nn.relu], state, X))
