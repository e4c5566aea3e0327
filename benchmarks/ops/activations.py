"""The activation workloads, alone and in blocks, and their peers."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import (
    BF16_FLOPS_PER_MS,
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Pair,
    Workload,
)

SHAPE = (32, 304, 304, 64)
ODD_SHAPE = (23, 205, 377, 89)
TARGETS = {"float32": (0.52, 1.30), "bfloat16": (0.28, 0.70)}
SHORT = {"float32": "f32", "bfloat16": "bf16"}
# Those of the random shapes.
COMMON = ("leaky", "mish", "swish", "gelu", "tanh", "logistic", "elu")


def _stair(x: jax.Array) -> jax.Array:
    half = jnp.floor(jnp.floor(x) / 2)
    return half + jax.nn.relu(x - (2 * half + 1))


# What a user of plain JAX would write. `jnp.clip` would halve the slope at a kink.
PLAIN: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "logistic": jax.nn.sigmoid,
    "loggy": lambda x: jnp.tanh(x / 2),
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "hardtan": lambda x: jnp.where(abs(x) < 1, x, jnp.sign(x)),
    "leaky": lambda x: jnp.where(x > 0, x, 0.1 * x),
    "relie": lambda x: jnp.where(x > 0, x, 0.01 * x),
    "ramp": lambda x: jnp.where(x > 0, 1.1 * x, 0.1 * x),
    "lhtan": lambda x: jnp.where(x >= 1, 0.999 + 0.001 * x, jnp.where(x > 0, x, 0.001 * x)),
    "plse": lambda x: jnp.where(abs(x) > 4, 0.01 * x + 0.46 * jnp.sign(x), 0.125 * x) + 0.5,
    "stair": _stair,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": jax.nn.gelu,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "hard_mish": lambda x: jnp.where(x > 0, x, jnp.where(x > -2, x * (x / 2 + 1), 0)),
    "hard_swish": jax.nn.hard_swish,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}
LATER = ("hard_mish", "hard_swish", "gelu_exact")  # These have a table of their own.


def workloads() -> Iterator[Workload]:
    for dtype in TARGETS:
        names = (name for name in PLAIN if name not in LATER)
        yield from (_activation(name, SHAPE, dtype, TARGETS[dtype]) for name in names)
    yield _scale_bias("act/scale-bias-mish", "mish", SHAPE, -1, (0.29, 0.75))
    yield _scale_bias("act/scale-bias-mish-planar", "mish", (32, 64, 304, 304), 1, (0.29, 0.75))
    yield _scale_bias("act/scale-bias-leaky", "leaky", SHAPE, -1, (0.29, 0.75))
    yield from (_block(name, fused) for name in ("leaky", "mish") for fused in (False, True))
    yield from map(_swiglu, (False, True))
    yield from map(_normalization, (False, True))


def later() -> Iterator[Workload]:
    for dtype in TARGETS:
        yield from (_activation(name, SHAPE, dtype, TARGETS[dtype]) for name in LATER)
    # An odd number of elements, on which XLA's loops are slow.
    yield _scale_bias("act/scale-bias-swish-odd", "swish", ODD_SHAPE, -1, (0.27, 0.72))
    yield _scale_bias("act/scale-bias-leaky-odd", "leaky", ODD_SHAPE, -1, None)
    for dtype in TARGETS:
        row = _activation("leaky", ODD_SHAPE, dtype, None)
        yield dataclasses.replace(row, name=f"{row.name}-odd")
    for name, fused in itertools.product(("leaky", "mish"), (False, True)):
        row = _block(name, fused, ODD_SHAPE)
        yield dataclasses.replace(row, name=f"{row.name}-odd")


def nearby() -> Iterator[Workload]:
    rng = random.Random(0)
    return (_random(rng, index) for index in range(12))


def _random(rng: random.Random, index: int) -> Workload:
    shape, axis = tuple(round(n * rng.uniform(0.6, 1.4)) for n in SHAPE), rng.choice((-1, 1))
    name = rng.choice(COMMON)
    if index % 3:
        shape = shape if axis == -1 else (shape[0], shape[3], *shape[1:3])
        workload = _scale_bias(f"act/scale-bias-{name}", name, shape, axis, None)
    else:
        workload = _activation(name, shape, rng.choice(list(TARGETS)), None)
    return dataclasses.replace(workload, name=f"{workload.name}~{index}", torch_contenders={})


def _workload(
    name: str,
    description: str,
    types: list[tuple[tuple[int, ...], str, float]],
    op: Callable[..., jax.Array],
    plain: Callable[..., jax.Array],
    **more: Any,
) -> Workload:
    """`types` holds each argument's shape, dtype and deviation."""

    def arrays(key: jax.Array) -> list[jax.Array]:
        pairs = zip(jax.random.split(key, len(types)), types, strict=True)
        return [(s * jax.random.normal(k, shape)).astype(dtype) for k, (shape, dtype, s) in pairs]

    shape, dtype, _ = types[0]
    once = math.prod(shape) * jnp.dtype(dtype).itemsize / COPY_BYTES_PER_MS
    contenders: dict[str, Callable[..., jax.Array]] = {
        OURS: op,
        f"{OURS} cuda": functools.partial(op, implementation="cuda"),
        REFERENCE: functools.partial(op, implementation="xla"),
        "jnp": plain,
    }
    return Workload(
        name=name,
        description=f"{' x '.join(map(str, shape))}, {dtype}{description}",
        arrays=arrays,
        differentiate=tuple(range(len(types))),
        contenders=contenders,
        floor=more.pop("floor", (2 * once, 5 * once)),
        **more,
    )


def _plain(name: str, x: jax.Array, dtype: Any = None) -> jax.Array:
    return PLAIN[name](x.astype("float32")).astype(dtype or x.dtype)


def _torch_mish(x: Any, scale: Any = None, bias: Any = None) -> Any:
    from torch.nn import functional

    return functional.mish(x if scale is None else x * scale + bias).to(x.dtype)


def _activation(name: str, shape: tuple[int, ...], dtype: str, target: Pair | None) -> Workload:
    return _workload(
        f"act/{name}-{SHORT[dtype]}",
        "",
        [(shape, dtype, 1)],
        functools.partial(jax_ops.activation, name=name),
        functools.partial(_plain, name),
        torch_contenders={"Torch": _torch_mish} if name == "mish" else {},
        target=target,
    )


def _scale_bias(
    title: str, name: str, shape: tuple[int, ...], axis: int, target: Pair | None
) -> Workload:
    def plain(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        scale, bias = (p if axis == -1 else p[:, None, None] for p in parameters)
        return _plain(name, x * scale + bias, x.dtype)

    with_torch = (name, axis) == ("mish", -1)
    return _workload(
        title,
        f", axis {axis}",
        [(shape, "bfloat16", 1), *[((shape[axis],), "float32", 1)] * 2],
        functools.partial(jax_ops.scale_bias_activation, name=name, channel_axis=axis),
        plain,
        torch_contenders=torch_peers.eager_and_compiled(_torch_mish) if with_torch else {},
        target=target,
    )


def _block(name: str, fused: bool, shape: tuple[int, ...] = SHAPE) -> Workload:
    """Convolution, batch norm, activation and a residual sum. If `fused`, we do the norm's map."""

    def block(tail: Callable, x: jax.Array, kernel: jax.Array, *affine: jax.Array) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        wide = y.astype("float32")
        mean, square = wide.mean((0, 1, 2)), (wide * wide).mean((0, 1, 2))
        scale = affine[0] * lax.rsqrt(square - mean * mean + 1e-5)
        return x + tail(y, scale, affine[1] - mean * scale)

    def normalized(y: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return (y * scale + bias).astype(y.dtype)

    def op(*arrays: jax.Array, **options: Any) -> jax.Array:
        if fused:
            return block(
                functools.partial(jax_ops.scale_bias_activation, name=name, **options), *arrays
            )
        return block(lambda *a: jax_ops.activation(normalized(*a), name, **options), *arrays)

    channels, values = shape[-1], math.prod(shape)
    product = 2 * values * 9 * channels / BF16_FLOPS_PER_MS
    once = 2 * values / COPY_BYTES_PER_MS
    return _workload(
        f"act/block-{'scale-bias-' * fused}{name}",
        ", 3 x 3 convolution",
        [
            (shape, "bfloat16", 1),
            ((3, 3, channels, channels), "bfloat16", 0.04),
            *[((channels,), "float32", 1)] * 2,
        ],
        op,
        functools.partial(block, lambda *a: _plain(name, normalized(*a))),
        floor=(product + 4 * once, 3 * product + 9 * once),
        composite=True,
    )


def _swiglu(paired: bool) -> Workload:
    """A feed-forward layer, whose gate and values come from one product or from a pair."""
    rows, depth, hidden = 16384, 1024, 2816

    def layer(gate: Callable, x: jax.Array, *kernels: jax.Array) -> jax.Array:
        products = [x @ kernel for kernel in kernels[:-1]]
        return gate(products if paired else products[0]) @ kernels[-1]

    def plain(x: Any) -> jax.Array:
        a, b = x if paired else jnp.split(x, 2, -1)
        return _plain("swish", a) * b

    def op(*arrays: jax.Array, **options: Any) -> jax.Array:
        return layer(functools.partial(jax_ops.gated_activation, name="swish", **options), *arrays)

    ups = [(depth, hidden)] * 2 if paired else [(depth, 2 * hidden)]
    product = 6 * rows * depth * hidden / BF16_FLOPS_PER_MS
    return _workload(
        "act/block-swiglu" + "-pair" * paired,
        f", {hidden} hidden",
        [
            ((rows, depth), "bfloat16", 1),
            *((s, "bfloat16", s[0] ** -0.5) for s in (*ups, (hidden, depth))),
        ],
        op,
        functools.partial(layer, plain),
        floor=(product, 3 * product),
    )


def _normalization(softmax: bool) -> Workload:
    def plain(x: jax.Array) -> jax.Array:
        wide = x.astype("float32")
        parts = jnp.exp(wide - wide.max(-1, keepdims=True)) if softmax else jax.nn.relu(wide)
        return (parts / (1e-4 + parts.sum(-1, keepdims=True))).astype(x.dtype)

    op: Any = jax_ops.normalize_channels_softmax if softmax else jax_ops.normalize_channels
    return _workload(
        "act/normalize" + "-softmax" * softmax, "", [(SHAPE, "bfloat16", 1)], op, plain
    )
