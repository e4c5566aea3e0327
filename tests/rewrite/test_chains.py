"""Batch norms move into the convolutions around them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.normed_conv import rule
from jax_ops._src.rewrite import chains
from tests.helpers import kernel_calls, normal
from tests.meshes import each_axis_type, make_mesh, run
from tests.rewrite import compare
from tests.rewrite.compare import assert_alike, convolve, with_gradients

HALF = jnp.float16  # Its rounding is fine enough to tell a wrong program from a right one.
TOLERANCE = 0.01
X = normal(0, (4, 6, 6, 16), HALF)
SHAPES = {"one": (1, 1, 16, 16), "three": (3, 3, 16, 16), "deep": (3, 3, 1, 16)}
SHAPES |= {"join": (1, 1, 32, 16), "odd": (1, 1, 16, 12)}
WEIGHTS = {
    n: normal(i, s) / np.float32(np.prod(s[:3]) ** 0.5) for i, (n, s) in enumerate(SHAPES.items())
}
WEIGHTS |= {"scale": 1 + normal(7, 16) / 4, "bias": normal(8, 16)}


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    """Without a GPU, the op's reference runs."""
    monkeypatch.setattr(rule, "LEAST_VALUES", 0)
    monkeypatch.setattr(rule, "LEAST_VALUES_ALONE", 0)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(rule, "is_available", lambda: True)
    elif not rule.is_available():
        pytest.skip("these kernels are for Hopper")


def conv(w, name, x):
    groups = x.shape[-1] // w[name].shape[2]
    return convolve(x, w[name].astype(x.dtype), feature_group_count=groups)


def norm(w, x, axes=(0, 1, 2)):
    return (compare.norm(x.astype("float32"), axes) * w["scale"] + w["bias"]).astype(x.dtype)


def block(w, name, x, activation=jax.nn.silu):
    return activation(norm(w, conv(w, name, x)))


def inverted(w, x):
    return norm(w, conv(w, "one", block(w, "deep", block(w, "one", x)))) + x


def shortcuts(w, x):
    for _ in range(2):
        x = jax.nn.silu(norm(w, conv(w, "three", x)) + x)
    return conv(w, "one", x) + x


def darknet(w, x):
    first = block(w, "one", x, jax.nn.mish)
    return conv(w, "one", block(w, "three", first, jax.nn.mish) + first)


def joined(w, x, second=jax.nn.silu):
    halves = block(w, "one", x), block(w, "three", x, second)
    return block(w, "join", jnp.concatenate(halves, -1))


def joined_and_read(w, x):
    halves = block(w, "one", x), block(w, "three", x)
    return conv(w, "join", jnp.concatenate(halves, -1)) + halves[0]


def joined_rows(w, x):
    return conv(w, "one", jnp.concatenate([block(w, "one", x), block(w, "three", x)], 1))


def read_first(w, x):
    a = block(w, "one", x)
    return jnp.sin(a) + conv(w, "three", a)


def returned(w, x):
    a = block(w, "one", x)
    return a.reshape(4, -1), conv(w, "three", a)


def kernel_from_the_image(w, x):
    a = block(w, "one", x)
    return convolve(a, a[:1, :1].reshape(6, 16).repeat(3, 0)[None, None, :16] / 4)


def pre_activation(w, x):
    return conv(w, "three", jax.nn.silu(norm(w, x))) + x


def running_statistics(w, x):
    y = conv(w, "one", x).astype("float32") + w["bias"]
    mean, variance = y.mean((0, 1, 2)), y.var((0, 1, 2))
    a = ((y - mean) * lax.rsqrt(variance + 1e-3)).astype(HALF)
    return 0.1 * mean, 0.1 * variance, conv(w, "deep", a)


def inference(w, x):
    y = conv(w, "one", x).astype("float32")
    a = ((y - w["bias"]) * lax.rsqrt(w["scale"] ** 2 + 1e-3)).astype(HALF)
    return conv(w, "three", jax.nn.silu(a))


def channels_first(w, x):
    x = x.transpose(0, 3, 1, 2)
    for name in ("one", "three"):
        x = lax.conv(x, w[name].transpose(3, 2, 0, 1).astype(HALF), (1, 1), "SAME")
        x = jax.nn.silu(compare.norm(x.astype("float32"), (0, 2, 3)).astype(HALF))
    return x


def other_channels(w, x):
    """The norm's channels are the convolutions' columns."""
    y = conv(w, "one", jnp.tile(x, (1, 1, 3, 1))[:, :, :16]).swapaxes(2, 3)
    return conv(w, "three", jax.nn.silu(norm(w, y)).swapaxes(2, 3))


def other_pixels(w, x):
    return conv(w, "three", block(w, "one", x).transpose(2, 0, 1, 3).reshape(3, 8, 6, 16))


def repeated(w, x):
    return conv(w, "three", jnp.broadcast_to(block(w, "one", x[:1]), x.shape))


def inside_jits(w, x):
    for name in ("one", "deep", "three"):
        x = jax.jit(functools.partial(block, name=name))(w, x=x)
    return x


def excited(w, x, over=(1, 2), between=lambda z: z, also=lambda z: 0):
    """Squeeze-and-excitation, with a shortcut."""
    z = between(norm(w, conv(w, "one", x)))
    gate = jax.nn.sigmoid(3 * z.mean(over, keepdims=True))
    return jax.nn.silu(z * gate + x) + also(z)


def excited_planes(w, x):
    y = lax.conv(
        x.transpose(0, 3, 1, 2), w["one"].transpose(3, 2, 0, 1).astype(HALF), (1, 1), "SAME"
    )
    z = compare.norm(y.astype("float32"), (0, 2, 3)).astype(HALF)
    return jnp.cos(z.sum((2, 3)) / 8)[:, :, None, None] * z


def gated_by_pixel(w, x):
    z = norm(w, conv(w, "one", x))
    return z * x[..., :1] + z.mean((1, 2), keepdims=True)


def notes(function, *args):
    """For each norm, `m` if a convolution measures for it, and `a` if one applies it."""
    norms = [call for call in compare.calls(function, *args) if "_norm" in call]
    return ["m" * ("measured" in call) + "a" * ("applied" in call) for call in norms]


PROGRAMS = {
    "inverted": (inverted, ["ma", "ma", "m"]),
    "shortcuts": (shortcuts, ["ma", "ma"]),
    "darknet": (darknet, ["ma", "ma"]),
    "joined": (joined, ["ma", "ma", "m"]),
    "joined-unlike": (functools.partial(joined, second=jax.nn.mish), ["m", "m", "m"]),
    "joined-and-read": (joined_and_read, ["m", "m"]),
    "joined-rows": (joined_rows, ["m", "m"]),
    "read-first": (read_first, ["m"]),
    "returned": (returned, ["ma"]),
    "kernel-from-the-image": (kernel_from_the_image, ["m"]),
    "pre-activation": (pre_activation, ["a"]),
    "running-statistics": (running_statistics, ["ma"]),
    "inference": (inference, ["a"]),
    "channels-first": (channels_first, ["ma", "m"]),
    "other-channels": (other_channels, [""]),
    "other-pixels": (other_pixels, ["ma"]),
    "repeated": (repeated, ["m"]),
    "inside-jits": (inside_jits, ["ma", "ma", "m"]),
    "excited": (excited, ["ma"]),
    "excited-rows": (functools.partial(excited, over=(2,)), ["ma"]),
    "excited-planes": (excited_planes, ["ma"]),
    "excited-over-channels": (functools.partial(excited, over=(3,)), ["m"]),
    "excited-and-activated": (functools.partial(excited, between=jax.nn.silu), ["m"]),
    "excited-and-turned": (functools.partial(excited, between=lambda z: z.swapaxes(1, 2)), ["m"]),
    "excited-and-read": (functools.partial(excited, also=jnp.sin), ["m"]),
    "excited-and-squared": (functools.partial(excited, also=jnp.square), ["m"]),
    "gated-by-pixel": (gated_by_pixel, ["m"]),
    "instance-norm": (lambda w, x: conv(w, "one", norm(w, conv(w, "one", x), (1, 2))), [""]),
    "odd-outputs": (lambda w, x: conv(w, "odd", block(w, "one", x)), ["m"]),
    "float32": (lambda w, x: inverted(w, x.astype("float32")), ["", "", ""]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_keep_their_results(name):
    function, wanted = PROGRAMS[name]
    assert notes(function, WEIGHTS, X) == wanted
    compare.assert_unchanged(function, WEIGHTS, X, tolerance=TOLERANCE)


def forward_mode(function):
    return lambda w, x: jax.jvp(functools.partial(function, w), (x,), (x[::-1],))[1]


def in_a_loop(function):
    return lambda w, x: lax.scan(lambda x, _: (function(w, x), None), x, length=2)[0]


def mapped(function):
    return lambda w, x: jax.vmap(function, (None, 0))(w, jnp.stack([x, x**2]))


@pytest.mark.parametrize("function", [inverted, excited])
@pytest.mark.parametrize("around", [jax.checkpoint, forward_mode, in_a_loop, mapped])
def test_under_transformations(around, function):
    compare.assert_unchanged(function, WEIGHTS, X, tolerance=TOLERANCE, around=around)


@each_axis_type
@pytest.mark.parametrize("function", [shortcuts, pre_activation, excited])
@pytest.mark.costly(4)
def test_a_sharded_batch_is_not_gathered(route, axis_type, function):
    fast = with_gradients(jax_ops.accelerate(function, implementation=route))
    found, collectives = run(fast, make_mesh(axis_type), (P(), P("data")), (WEIGHTS, X))
    wanted = jax.jit(with_gradients(function))(WEIGHTS, X)
    assert_alike(*jax.device_get((found, wanted)), TOLERANCE)
    assert collectives <= {"all-reduce"}


def test_a_chain_makes_no_pass_for_its_norms(as_if_on_hopper):
    def chain(w, x):
        return conv(w, "one", block(w, "deep", block(w, "one", x)))

    called = kernel_calls(with_gradients(jax_ops.accelerate(chain)), WEIGHTS, X)
    assert set(called) == {"normed_conv_forward", "normed_conv_backward"}


def test_a_small_layer_needs_a_neighbour(monkeypatch):
    monkeypatch.setattr(rule, "LEAST_VALUES_ALONE", X.size + 1)
    assert notes(inverted, WEIGHTS, X) == ["ma", "ma", "m"]
    assert [notes(f, WEIGHTS, X) for f in (read_first, pre_activation, inference)] == [[""]] * 3
    monkeypatch.setattr(rule, "LEAST_VALUES", X.size + 1)
    assert notes(inverted, WEIGHTS, X) == ["", "", ""]


@pytest.mark.parametrize("skip", ["normed_conv", "conv"])
def test_it_can_be_skipped(skip):
    assert notes(jax_ops.accelerate(inverted, skip=skip), WEIGHTS, X) == ["", "", ""]


@pytest.mark.parametrize("fails", ["normed_conv", "statistics"])
def test_a_call_that_the_op_refuses_stays_as_it_was(monkeypatch, fails):
    def refuse(*_, **__):
        raise ValueError("no")

    def function(w, x):
        z = norm(w, x)
        return shortcuts(w, jax.nn.silu(norm(w, z * jnp.cos(z.mean((1, 2), keepdims=True)))))

    monkeypatch.setattr(chains, fails, refuse)
    assert "does not take it" in compare.reasons(function, WEIGHTS, X)
    compare.assert_unchanged(function, WEIGHTS, X, tolerance=TOLERANCE, around=jax.jit)
