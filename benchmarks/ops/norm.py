"""The workloads of batch, group and instance norm with their activations, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import COPY_BYTES_PER_MS, Pair, Workload
from benchmarks.ops import layer

EPSILON = 1e-5
# What Flax's user writes for each of the library's names.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "relie": jax.nn.leaky_relu,
    "leaky": functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "hard_swish": jax.nn.hard_swish,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}
IN_TORCH = {"relu": "relu", "relie": "leaky_relu", "silu": "silu", "mish": "mish"}
# A value that lands on the other side of a kink changes its gradient altogether. The order of a
# float32 sum does that to few. A peer that rounds to a half type before it adds does it to so
# many that its gradients are off by about 3%.
TOLERANCE, ROUNDED_TOLERANCE = 5e-3, 0.1


@dataclasses.dataclass(frozen=True)
class Norm:
    """A layer. Its arguments are `x`, a float32 scale and bias, and the residual if it has one.

    Attributes:
      groups: None for a batch norm, and `channels` for an instance norm.
      planar: Whether channels come first.
    """

    batch: int
    image: tuple[int, ...]
    channels: int
    groups: int | None
    activation: str
    residual: bool = False
    dtype: str = "bfloat16"
    planar: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.planar:
            return self.batch, self.channels, *self.image
        return self.batch, *self.image, self.channels

    @property
    def description(self) -> str:
        kinds = {None: "batch", self.channels: "instance"}
        parts = [
            " x ".join(map(str, self.shape)),
            self.dtype,
            kinds.get(self.groups, f"{self.groups} groups"),
            "a residual" * self.residual,
            self.activation,
            "planar" * self.planar,
        ]
        return ", ".join(filter(None, parts))

    @property
    def floor(self) -> Pair:
        """Each pass reads `x` once. Behind a residual, the activation's slope takes a read too."""
        ms = math.prod(self.shape) * jnp.dtype(self.dtype).itemsize / COPY_BYTES_PER_MS
        return (2 + self.residual) * ms, (5 + 3 * self.residual) * ms

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        first, second = jax.random.split(key)
        x, *residual = jax.random.normal(first, (1 + self.residual, *self.shape)).astype(self.dtype)
        scale, bias = 0.1 * jax.random.normal(second, (2, self.channels), "float32")
        return [x, 1 + scale, bias, *residual]

    def ours(
        self,
        x: jax.Array,
        scale: jax.Array,
        bias: jax.Array,
        residual: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        options |= {"activation": self.activation, "residual": residual, "epsilon": EPSILON}
        options["channel_axis"] = 1 if self.planar else -1
        if self.groups is None:
            return jax_ops.batch_norm(x, scale, bias, **options)[0]
        return jax_ops.group_norm(x, scale, bias, groups=self.groups, **options)

    def _finish(self, y: jax.Array, residual: jax.Array | None) -> jax.Array:
        return ACTIVATIONS[self.activation](y if residual is None else y + residual)

    def flax(
        self, x: jax.Array, scale: jax.Array, bias: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        """For channels last."""
        from flax import linen  # Only this peer should wait for it.

        options: dict[str, Any] = {"epsilon": EPSILON, "dtype": x.dtype}
        layer: linen.Module
        if self.groups is None:
            layer = linen.BatchNorm(use_running_average=False, **options)
        elif self.groups == self.channels:
            layer = linen.InstanceNorm(**options)
        else:
            layer = linen.GroupNorm(self.groups, **options)
        y, _ = layer.apply({"params": {"scale": scale, "bias": bias}}, x, mutable="batch_stats")
        return self._finish(y, residual)

    def plain(
        self, x: jax.Array, scale: jax.Array, bias: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        """Sums each channel before it merges a group's, so that `x` itself is never reshaped."""
        wide, axis = x.astype("float32"), 1 if self.planar else x.ndim - 1
        others = [i for i in range(x.ndim) if i != axis]

        def mean(values: jax.Array) -> jax.Array:
            if self.groups is None:
                return values.mean(others, keepdims=True)
            each = values.mean(others[1:], keepdims=True)
            merged = each.reshape(self.batch, self.groups, -1).mean(2)
            return merged.repeat(self.channels // self.groups, 1).reshape(each.shape)

        centre = mean(wide)
        factor = jnp.expand_dims(scale, others) * jax.lax.rsqrt(mean(wide**2) - centre**2 + EPSILON)
        y = (wide - centre) * factor + jnp.expand_dims(bias, others)
        return self._finish(y, residual).astype(x.dtype)


def _in_torch(
    groups: int | None, activation: str, x: Any, scale: Any, bias: Any, residual: Any = None
) -> Any:
    """For channels last, which is then Torch's `channels_last` on both sides of the layer."""
    from torch.nn import functional

    x = x.movedim(-1, 1)
    if groups is None:
        y = functional.batch_norm(x, None, None, scale, bias, training=True, eps=EPSILON)
    elif groups == x.shape[1]:
        y = functional.instance_norm(x, weight=scale, bias=bias, eps=EPSILON)
    else:  # This one takes a single dtype.
        y = functional.group_norm(x, groups, scale.to(x.dtype), bias.to(x.dtype), EPSILON)
    y = y.movedim(1, -1)
    return getattr(functional, activation)(y if residual is None else y + residual).contiguous()


# Each with its target.
ROWS = {
    "norm/bn-relu": (Norm(64, (56, 56), 64, None, "relu"), 0.060),
    "norm/bn-add-relu": (Norm(64, (56, 56), 256, None, "relu", residual=True), 0.36),
    "norm/bn-late": (Norm(64, (14, 14), 256, None, "relu"), 0.018),
    "norm/bn-mish": (Norm(16, (304, 304), 64, None, "mish"), 0.53),
    "norm/gn-vae": (Norm(8, (256, 256), 128, 32, "silu"), 0.30),
    "norm/gn-unet": (Norm(16, (64, 64), 320, 32, "silu"), 0.095),
    "norm/in-3d": (Norm(2, (96, 96, 96), 32, 32, "relie"), 0.29),
}
# A layer from each of some published models, none of which has a row above.
MODELS = {
    "norm/efficientnet-b0": Norm(64, (56, 56), 144, None, "silu"),
    "norm/densenet121": Norm(64, (7, 7), 992, None, "relu"),
    "norm/regnety-3.2gf": Norm(64, (28, 28), 216, None, "relu", residual=True),
    "norm/hrnet-w18": Norm(64, (56, 56), 18, None, "relu", residual=True),
    "norm/mobilenet-v3": Norm(256, (14, 14), 184, None, "hard_swish"),
    "norm/shufflenet-v2": Norm(128, (28, 28), 58, None, "relu", dtype="float32"),
    "norm/wide-resnet": Norm(128, (32, 32), 160, None, "relu", dtype="float32", planar=True),
    "norm/ecapa-tdnn": Norm(128, (201,), 1024, None, "linear", planar=True),
    "norm/simclr-mlp": Norm(4096, (), 2048, None, "relu", dtype="float32"),
    "norm/bit-r50": Norm(32, (56, 56), 256, 32, "relu"),
    "norm/sdxl-unet": Norm(4, (32, 32), 1920, 32, "silu"),
    "norm/adm-unet": Norm(4, (256, 256), 256, 32, "silu", planar=True),
    "norm/nnunet": Norm(2, (64, 64, 64), 64, 64, "relie", dtype="float32", planar=True),
    "norm/cyclegan": Norm(1, (256, 256), 64, 64, "relu", dtype="float32"),
    "norm/wav2vec2-base": Norm(8, (31999,), 512, 512, "gelu_exact"),
}


def workload(name: str, norm: Norm, target: float | None = None, torch: bool = False) -> Workload:
    peers = {"jnp": norm.plain} | ({} if norm.planar else {"Flax": norm.flax})
    in_torch = {}
    if torch:
        function = functools.partial(_in_torch, norm.groups, IN_TORCH[norm.activation])
        in_torch = torch_peers.eager_and_compiled(function)
    rounded = ("Flax", *in_torch) if norm.dtype == "bfloat16" else ()
    inexact = dict.fromkeys(rounded, ROUNDED_TOLERANCE)
    return layer.workload(
        name,
        norm,
        peers,
        target,
        tuple(range(3 + norm.residual)),
        torch_contenders=in_torch,
        tolerance=TOLERANCE,
        inexact_peers=inexact,
    )


def workloads() -> Iterator[Workload]:
    return (workload(name, norm, target, torch=True) for name, (norm, target) in ROWS.items())


def models() -> Iterator[Workload]:
    return (workload(name, norm) for name, norm in MODELS.items())
