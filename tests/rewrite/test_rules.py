"""Programs that a rule must replace, and random ones a step away. No result may change."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jax_ops.linen
from jax_ops import accelerate
from jax_ops._src.rewrite import match
from tests.helpers import lowered_text, normal
from tests.rewrite.compare import (
    assert_unchanged,
    calls,
    convolve,
    norm,
    ops,
    reasons,
)
from tests.rewrite.losses import loss_program

SEEDS = range(24)


def pick(rng, **choices):
    """Mostly the first."""
    first, *others = choices.values()
    return first if rng.random() < 0.7 else rng.choice(others)


@jax.custom_jvp
def relu(x):
    """Its name and its values mislead."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda t, _, x: lax.select(x >= 0, t, lax.full_like(t, 0)))

TAKEN = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "silu": lambda x: jax.nn.sigmoid(x) * x,
    "mish": jax.nn.mish,
    "hard_swish": jax.nn.hard_swish,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "elu": jax.nn.elu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "leaky": lambda x: jnp.where(x > 0, x, x * 0.25),
    "leaky_relu": jax.nn.leaky_relu,
    "leaky_relu, turned": lambda x: jnp.where(x < 0, x * 0.25, x),
    "maximum": lambda x: jnp.maximum(0, x),
}
LEFT = {
    "a user's relu": relu,
    "another maximum": lambda x: jnp.maximum(x, 1),
    "another elu": lambda x: jax.nn.elu(x, 0.5),
    "quick gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "a frozen gate": lambda x: x * jax.nn.sigmoid(lax.stop_gradient(x)),
    "another's gate": lambda x: x * jax.nn.sigmoid(x.swapaxes(1, 2)),
    "selu": jax.nn.selu,
    "a selection that hides NaN": lambda x: jnp.where(x > 0, x, 0),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_activations_that_a_norm_takes(dtype):
    x = jax.ShapeDtypeStruct((2, 4, 4, 3), dtype)
    for name, function in (TAKEN | LEFT).items():
        (call,) = calls(lambda x, f=function: f(norm(x)), x)
        wanted = name.partition(",")[0]
        assert f'"{wanted}"' in call if name in TAKEN else call == "batch_norm()", name


@pytest.mark.costly
@pytest.mark.parametrize("name", TAKEN | LEFT)
def test_slopes_at_the_kinks(name):
    """With a scale of 0, the activation's input is the bias."""
    bias = np.float32([0, -3, 3, 6, 1, -1])
    function = (TAKEN | LEFT)[name]
    assert_unchanged(
        lambda x, s, b: function(norm(x) * s + b), normal(0, (2, 2, 2, 6)), 0 * bias, bias
    )


@pytest.mark.parametrize("layer", [linen.GroupNorm, jax_ops.linen.GroupNorm])
@pytest.mark.parametrize(
    ("shape", "taken"), [((2, 1, 1, 6), True), ((2, 1, 1, 1), True), ((5, 1, 6), False)]
)
def test_a_group_norm_takes_a_bias_and_a_time_embedding(layer, shape, taken):
    def block(x, kernel, bias, time):
        y = convolve(x, kernel) + bias + time
        return jax.nn.silu(layer(2, use_bias=False, use_scale=False).apply({}, y))

    args = [normal(i, s) for i, s in enumerate([(2, 5, 5, 3), (3, 3, 3, 6), (6,), shape])]
    assert calls(block, *args) == (
        ["conv()", 'group_norm(groups=2, activation="silu", shift=...)']
        if taken
        else ["conv(bias=...)", 'group_norm(groups=2, activation="silu")']
    )
    assert_unchanged(block, *args)


def test_a_group_norm_keeps_its_own_shift():
    def block(x, bias, shift):
        return jax.nn.relu(jax_ops.group_norm(x + bias, groups=2, shift=shift))

    args = normal(0, (2, 20, 6)), normal(1, (6,)), normal(2, (2, 6))
    assert calls(block, *args) == ['group_norm(groups=2, activation="relu", shift=...)']
    assert_unchanged(block, *args)


def norm_program(rng):
    """All axes have one length, so that a mix-up of them is no error."""
    over = rng.choice([(0, 1, 2), (0, 2, 3), (1, 2), (2, 3), (1, 2, 3), (0, 1, 2), (3,), (0, 2)])
    grouped = over == (1, 2) and rng.random() < 0.6
    over = (1, 2, rng.choice([4, 4, 3])) if grouped else over

    def mean(x, axes=over):
        return x.mean(axes, keepdims=True)

    centre = pick(
        rng,
        plain=lambda x, _: mean(x),
        frozen=lambda x, _: lax.stop_gradient(mean(x)),
        other=lambda _, z: mean(z),
        fewer=lambda x, _: mean(x, over[:1]),
        turned=lambda x, _: mean(x.swapaxes(0, 3).reshape(x.shape)),
        summed=lambda x, _: x.sum(over, keepdims=True) / 17,
    )
    spread = pick(
        rng,
        plain=rng.choice(
            [
                lambda x, m: x.var(over, keepdims=True),
                lambda x, m: mean(jnp.square(x - m)),
                lambda x, m: jnp.maximum(0, mean(x * x) - mean(x) ** 2),
            ]
        ),
        unbiased=lambda x, m: x.var(over, keepdims=True, ddof=1),
        frozen=lambda x, m: lax.stop_gradient(x.var(over, keepdims=True)),
        uncentred=lambda x, m: mean(x * x),
        clamped=lambda x, m: jnp.maximum(0.9, x.var(over, keepdims=True)),
        axes=lambda x, m: x.var((0, 3), keepdims=True),
    )
    epsilon = rng.choice([1e-5, 0.3])
    divide = pick(
        rng,
        plain=rng.choice(
            [lambda y, v: y / jnp.sqrt(epsilon + v), lambda y, v: (v + epsilon) ** -0.5 * y]
        ),
        outside=lambda y, v: y / (jnp.sqrt(v) + epsilon),
        times=lambda y, v: y / lax.rsqrt(v + epsilon),
        quotient=lambda y, v: y * (2 / jnp.sqrt(v + epsilon)),
    )
    channel = (4, 1, 1) if over in [(0, 2, 3), (2, 3)] else (4,)
    shapes = [pick(rng, own=channel, a=(4, 1), b=(4, 1, 1, 1), c=(4, 1, 1, 4), d=()) for _ in "sb"]
    tail = pick(
        rng,
        plain=lambda y, s, b, z: z + (s * y + b),
        none=lambda y, s, b, z: y,
        conditioned=lambda y, s, b, z: (y + b) / (2 + s * s) + b,
        scaled=lambda y, s, b, z: (y + z) * s,
        twice=lambda y, s, b, z: y * s + z + z,
        turned=lambda y, s, b, z: y * s + z.swapaxes(1, 3) + b,
    )
    function, shown = rng.choice([*TAKEN.values(), *LEFT.values()]), rng.randrange(5)
    shifts, shortcut = rng.choice([0, 0, 1, 2]), rng.random() < 0.4

    def program(x, z, scale, bias):
        x = sum([bias, scale][:shifts], x)
        parts = [a.reshape(4, 4, 4, 2, 2) if grouped else a for a in (x, z)]
        m = centre(*parts)
        v = spread(parts[0], m)
        y = tail(divide(parts[0] - m, v).reshape(x.shape), scale, bias, z)
        return function(y) + z if shortcut else function(y), [(), (), (m, v), (v * m.sum(), v), y][
            shown
        ]

    return program, *(normal(i, s) for i, s in enumerate([(4,) * 4] * 2 + shapes))


def conv_program(rng):
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 2])
    letters = "HW"[:rank]
    layouts = [first + letters for first in ("NC", "OI", "NC")]
    layouts = ["".join(rng.sample(s, len(s))) if rng.random() < 0.6 else s for s in layouts]
    sizes = {"N": 4, "C": 4, "O": 4, "I": 4 // groups}
    x = normal(0, [sizes.get(c, 5) for c in layouts[0]])
    kernel = normal(1, [sizes.get(c) or rng.choice([1, 2, 3]) for c in layouts[1]])
    stride, dilation, holes = ([rng.choice([1, 1, 2]) for _ in letters] for _ in range(3))
    stride = [1] * rank if max(holes) > 1 and rng.random() < 0.8 else stride
    if groups > 1 and jax.default_backend() == "gpu":
        holes = [1] * rank  # Plain `lax` fails in cuDNN on some of these.
    padding = [(rng.choice([0, 1, 1]), rng.choice([0, 1, 2, 2, -1])) for _ in letters]
    shape = [1] * (rank + 2)
    shape[layouts[2].index(pick(rng, own="C", other="N"))] = 4

    def program(x, kernel, bias):
        y = lax.conv_general_dilated(x, kernel, stride, padding, holes, dilation, layouts, groups)
        return y + bias, (y if x.shape[0] == 5 else ())

    return program, x, kernel, normal(2, shape)


def pool_program(rng):
    window = rng.choice([(1, 3, 3, 1), (1, 1, 2, 3), (1, 2, 1, 1), (1, 2, 1, 2), (2, 2, 2, 2)])
    strides = [rng.choice([1, 2]) if k > 1 else 1 for k in window]
    padding, taps = rng.choice(["SAME", "VALID"]), float(np.prod(window))
    order = pick(rng, plain=(0, 1, 2, 3), turned=(0, 2, 1, 3), first=(0, 2, 3, 1))

    def pooled(x, start=0.0, op=lax.add, padding=padding):
        return lax.reduce_window(x.transpose(order), start, op, window, strides, padding)

    program = rng.choice(
        [
            lambda x: pooled(x, -np.inf, lax.max),
            lambda x: pooled(x, -np.inf, lax.max),
            lambda x: pooled(x, np.inf, lax.min),
            lambda x: pooled(x) / taps,
            lambda x: pooled(x) * (1 / taps),
            lambda x: pooled(x) / (taps + 1),
            lambda x: pooled(x) / pooled(jnp.ones_like(x)),
            lambda x: pooled(x) / pooled(jnp.full_like(x, 2)),
        ]
    )
    return program, np.round(normal(0, (2, 5, 5, 4)))  # Full of ties.


def resize_program(rng):
    method = rng.choice(["nearest", "nearest", "linear", "linear", "cubic", "lanczos3"])
    shape = rng.choice([(2, 8, 12, 3), (2, 8, 8, 3), (2, 3, 9, 3), (2, 4, 7, 5), (2, 2, 2, 3)])
    antialias, padding = rng.random() < 0.5, rng.choice(["SAME", "VALID", ((1, 0), (1, 3))])
    enlarge = pick(
        rng,
        plain=lambda x: jax.image.resize(x, shape, method, antialias),
        mapped=jax.vmap(lambda x: jax.image.resize(x, shape[1:], method, antialias)),
        shifted=lambda x: jax.image.scale_and_translate(
            x, (2, 8, 8, 3), (1, 2), jnp.full(2, 2.0), jnp.full(2, 0.5), "linear"
        ),
        repeated=lambda x: x.repeat(2, 1).repeat(3, 2),
        tiled=lambda x: jnp.tile(x, (1, 2, 2, 1)),
    )
    convolved = rng.random() < 0.5

    def program(x, kernel):
        y = enlarge(x)
        return convolve(y[..., :3], kernel, padding) if convolved else y

    return program, normal(0, (2, 4, 4, 3)), normal(1, (2, 2, 3, 2))


PROGRAMS = [norm_program, conv_program, pool_program, resize_program, loss_program]


@pytest.mark.costly(8)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", PROGRAMS)
def test_random_programs_keep_their_results(draw, seed):
    assert_unchanged(*draw(random.Random(seed)))


@pytest.mark.costly(1)
@pytest.mark.parametrize("draw", PROGRAMS)
def test_random_programs_hold_matches_and_misses(draw):
    assert {bool(calls(*draw(random.Random(seed)))) for seed in SEEDS[:12]} == {True, False}


@pytest.mark.costly(1)
@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.log_softmax])
def test_softmax_is_taken_for_long_rows_behind_a_product(function):
    x, w = normal(0, (2, 3)), normal(1, (3, 2**15))
    assert ops(lambda x, w: function(x @ w), x, w) == [function.__name__]
    assert "fewer than" in reasons(lambda x, w: function(x @ w, 0), x, w)
    assert "straight from a product" in reasons(function, w)
    assert_unchanged(lambda x, w: function(x @ w), x, w)


def test_what_each_rule_finds():
    x, kernel = normal(0, (2, 4, 4, 3)), normal(1, (3, 3, 3, 3))

    def doubled(x, method="nearest"):
        return jax.image.resize(x, (2, 8, 8, 3), method)

    assert ops(lambda x, k: convolve(doubled(x), k), x, kernel) == ["conv_transpose"]
    assert ops(lambda x, k: convolve(x.repeat(2, 1), k), x, kernel) == ["conv_transpose"]
    assert ops(lambda x, k: (convolve(y := doubled(x), k), y), x, kernel) == ["resize", "conv"]
    assert ops(lambda x, k: lax.conv_transpose(x, k, (2, 2), "SAME"), x, kernel) == [
        "conv_transpose"
    ]
    for method in ("nearest", "linear", "cubic"):
        assert calls(doubled, x, method) == [f'resize(size=(8, 8), method="{method}")']
    for counted in (True, False):
        assert ops(linen.avg_pool, x, (3, 3), (2, 2), "SAME", counted) == ["avg_pool"]


def test_a_kernel_that_is_a_parameter_gets_its_gradient_in_its_own_layout(as_if_built):
    x, kernel = normal(0, (2, 4, 4, 3), "bfloat16"), normal(1, (3, 3, 3, 3))

    def has_barrier(change):
        loss = accelerate(lambda k: convolve(x, change(k).astype(x.dtype)).sum())
        return "optimization_barrier" in lowered_text(jax.grad(loss), kernel)

    assert has_barrier(lambda k: k) and not has_barrier(lambda k: k / jnp.linalg.norm(k))


def test_a_convolution_keeps_its_precision_and_its_result_type():
    x, kernel = normal(0, (2, 4, 4, 3), "bfloat16"), normal(1, (3, 3, 3, 3), "bfloat16")
    wide = functools.partial(convolve, preferred_element_type="float32")
    assert "preferred_element_type" in reasons(wide, x, kernel)
    with jax.default_matmul_precision(None):
        exact = accelerate(functools.partial(convolve, precision="highest"))
        assert (
            "precision HIGHEST"
            in jax.jit(exact).lower(x.astype("f4"), kernel.astype("f4")).as_text()
        )


def test_rounding_that_is_coarser_than_the_result_is_kept():
    def function(x):
        return jax.nn.silu(norm(x.astype("bfloat16").astype("f4")).astype("bfloat16").astype("f4"))

    assert calls(function, normal(0, (2, 4, 4, 3))) == ["batch_norm()"]


@pytest.mark.parametrize("over", [(0, 1, 2), (1, 2), (1, 2, 3)])
def test_a_norm_drops_a_bias_that_only_moves_its_mean(over):
    def function(x, kernel, bias):
        y = convolve(x, kernel) + bias
        mean = y.mean(over, keepdims=True)
        return (y - mean) * lax.rsqrt(y.var(over, keepdims=True) + 1e-5), mean if 0 in over else ()

    args = normal(0, (2, 4, 4, 3)), normal(1, (1, 1, 3, 3)), normal(2, 3)
    assert calls(function, *args)[0] == ("conv(bias=...)" if 3 in over else "conv()")
    assert_unchanged(function, *args)


def test_a_norm_takes_a_shortcut_after_its_activation():
    def function(x, z):
        return z + jax.nn.mish(norm(x))

    args = normal(0, (2, 4, 4, 3)), normal(1, (2, 4, 4, 3))
    assert calls(function, *args) == ['batch_norm(activation="mish", add_last=True, residual=...)']
    assert_unchanged(function, *args)


def test_a_norm_that_takes_a_reciprocal():
    def function(x, power=-1):
        y = (x - x.mean(0)) * jnp.sqrt(x.var(0) + 1e-3) ** power
        return jnp.where(y < 0, y * 0.25, y)

    x = normal(0, (5, 3))
    assert calls(function, x) == ['batch_norm(activation="leaky_relu", alpha=0.25)']
    assert not calls(function, x, -2)
    assert_unchanged(function, x)


def test_a_norm_with_its_mean_folded_into_the_bias():
    def function(x, scale, bias):
        factor = lax.rsqrt(x.var(0) + 1e-3) * scale
        return jax.nn.relu(x * factor + (bias - x.mean(0) * factor))

    args = normal(0, (5, 3)), normal(1, 3), normal(2, 3)
    assert calls(function, *args) == ['batch_norm(activation="relu")']
    assert_unchanged(function, *args)


@pytest.mark.parametrize(
    ("edges", "value", "taken"),
    [((0, 1, 2, 0), 0, True), ((0, 1, 2, 0), 1, False), ((1, 1, 2, 0), 0, False)],
)
def test_a_convolution_takes_the_zeros_around_its_image(edges, value, taken):
    def function(x, kernel):
        return convolve(jnp.pad(x, [(n, 2 * n) for n in edges], constant_values=value), kernel)

    args = normal(0, (2, 4, 4, 3)), normal(1, (3, 3, 3, 3))
    assert ("_pad" not in str(jax.make_jaxpr(accelerate(function))(*args))) == taken
    assert_unchanged(function, *args)


@pytest.fixture
def softmax_has_a_rule():
    """As from JAX 0.12.1 on, where `logsumexp` has one too."""
    match._traced.cache_clear()
    with jax.softmax_custom_jvp(True):
        yield
    match._traced.cache_clear()


@pytest.mark.parametrize(
    ("rule", "found"),
    [
        (lambda y, t: y * (t - (y * t).sum(1, keepdims=True)), True),
        (lambda y, t: y * (t - (y * t).sum(0, keepdims=True)), False),
        (lambda y, t: y * (t.T - (y * t).sum(1, keepdims=True)), False),
        (lambda y, t: y * (t - (y * t.T).sum(1, keepdims=True)), False),
        (lambda y, t: y * t, False),
    ],
    ids=["true", "other axis", "turned", "turned in the sum", "diagonal"],
)
def test_a_function_of_rows_is_found_only_with_the_same_rule(softmax_has_a_rule, rule, found):
    @jax.custom_jvp
    def ruled(x, *_):
        powers = jnp.exp(x - jnp.max(x, 1, initial=-jnp.inf, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def softmax(x):
        """With as many operands as JAX's own, which had a constant one before 0.12.1."""
        (call,) = jax.make_jaxpr(jax.nn.softmax)(x).eqns
        return ruled(x, *[-jnp.inf] * (len(call.invars) - 1))

    ruled.defjvp(lambda at, along: (y := ruled(*at), rule(y, along[0])))
    for function, x in (softmax, normal(0, (4, 4))), (jax.vmap(softmax, 1), normal(0, (4, 4, 4))):
        assert ("XLA is as fast" in reasons(function, x)) == found


def test_annotated_work_is_left():
    def block(x):
        with set_xla_metadata(stage="first"):
            return norm(x)

    assert calls(block, normal(0, (2, 4, 4, 3))) == []
