"""Published networks in Flax NNX, with float32 parameters and bfloat16 arithmetic.

Each takes `layers`, the module whose convolutions and norms it uses: `flax.nnx` or `jax_ops.nnx`.
Dropout and stochastic depth are left out, so that two runs give the same loss.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.ops.norm import ACTIVATIONS

CLASSES = 1000
Layer = Callable[[jax.Array], jax.Array]


class Activated(nnx.Module):
    """One of Flax's norms, with the sum and the activation that its user writes after it."""

    def __init__(self, norm: Layer, activation: Layer) -> None:
        self.norm, self.activation = norm, activation

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        y = self.norm(x)
        return self.activation(y if residual is None else y + residual)


class Normed(nnx.Module):
    def __init__(self, conv: Layer, norm: Callable[..., jax.Array]) -> None:
        self.conv, self.norm = conv, norm

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        return self.norm(self.conv(x), residual=residual)


class Parts:
    """Makes layers that share a dtype and a source of keys."""

    def __init__(self, layers: ModuleType, rank: int) -> None:
        self.layers, self.rank = layers, rank
        self.common: dict[str, Any] = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}

    def conv(
        self,
        channels: int,
        outputs: int,
        size: int,
        stride: int = 1,
        dilation: int = 1,
        **more: Any,
    ) -> nnx.Conv:
        padding = 0 if size == stride else dilation * (size - 1) // 2
        more |= {"padding": padding, "kernel_dilation": dilation, **self.common}
        return self.layers.Conv(channels, outputs, (size,) * self.rank, stride, **more)

    def upsample(self, channels: int, size: int, stride: int) -> nnx.ConvTranspose:
        """To half of the channels."""
        window = (size,) * self.rank, (stride,) * self.rank
        return self.layers.ConvTranspose(channels, channels // 2, *window, **self.common)

    def norm(self, kind: str, channels: int, activation: str, **more: Any) -> Any:
        """A layer of that class. Those of `jax_ops.nnx` take the activation and the residual."""
        make = functools.partial(getattr(self.layers, kind), channels, **more, **self.common)
        if self.layers is nnx:
            return Activated(make(), ACTIVATIONS[activation])
        return make(activation=activation)

    def normed(
        self, activation: str, channels: int, outputs: int, size: int, stride: int = 1, **more: Any
    ) -> Normed:
        """A convolution with batch normalisation, which needs no bias."""
        conv = self.conv(channels, outputs, size, stride, use_bias=False, **more)
        return Normed(conv, self.norm("BatchNorm", outputs, activation, momentum=0.9))

    def shortcut(self, channels: int, outputs: int, stride: int) -> Normed | None:
        return None if channels == outputs else self.normed("linear", channels, outputs, 1, stride)

    def layer_norm(self, channels: int) -> Layer:
        return nnx.LayerNorm(channels, **self.common)

    def linear(self, channels: int, outputs: int) -> Layer:
        return nnx.Linear(channels, outputs, **self.common)


class Residual(nnx.Module):
    def __init__(self, *path: Layer, shortcut: Layer | None = None) -> None:
        self.path, self.shortcut = nnx.Sequential(*path), nnx.data(shortcut)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.path(x) + (x if self.shortcut is None else self.shortcut(x))


class NormedResidual(Residual):
    """A block whose shortcut is added in its last norm, before that norm's activation."""

    def __call__(self, x: jax.Array) -> jax.Array:
        *first, last = self.path.layers
        y = functools.reduce(lambda y, layer: layer(y), first, x)
        return last(y, x if self.shortcut is None else self.shortcut(x))


def mean_of_pixels(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


def _max_pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def _bottleneck(parts: Parts, channels: int, width: int, stride: int) -> tuple[Layer, int]:
    block = NormedResidual(
        parts.normed("relu", channels, width, 1),
        parts.normed("relu", width, width, 3, stride),
        parts.normed("relu", width, 4 * width, 1),
        shortcut=parts.shortcut(channels, 4 * width, stride),
    )
    return block, 4 * width


def resnet(layers: ModuleType, block: Callable[..., tuple[Layer, int]] = _bottleneck) -> nnx.Module:
    """ResNet-50 (He et al. 2016), with the stride in the 3 x 3 layers, as it is trained today.

    Args:
      block: Gives a block and the number of its outputs.
    """
    parts, channels = Parts(layers, 2), 64
    path: list[Layer] = [parts.normed("relu", 3, channels, 7, 2), _max_pool]
    for width, blocks, first in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first, *[1] * (blocks - 1)):
            layer, channels = block(parts, channels, width, stride)
            path.append(layer)
    return nnx.Sequential(*path, mean_of_pixels, parts.linear(channels, CLASSES))


def mobilenet_v2(layers: ModuleType, width: float = 1) -> nnx.Module:
    """Sandler et al. 2018."""

    def widened(channels: int) -> int:
        return 8 * round(channels * width / 8)

    parts, channels, last = Parts(layers, 2), widened(32), widened(1280)
    path: list[Layer] = [parts.normed("relu6", 3, channels, 3, 2)]
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for narrow, blocks, first in stages:
        for stride in (first, *[1] * (blocks - 1)):
            inner, outputs = channels if narrow == 16 else 6 * channels, widened(narrow)
            block = [] if inner == channels else [parts.normed("relu6", channels, inner, 1)]
            block += [parts.normed("relu6", inner, inner, 3, stride, feature_group_count=inner)]
            block += [parts.normed("linear", inner, outputs, 1)]
            path += [NormedResidual(*block)] if channels == outputs else block
            channels = outputs
    head = parts.normed("relu6", channels, last, 1), mean_of_pixels, parts.linear(last, CLASSES)
    return nnx.Sequential(*path, *head)


class LayerScale(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.full(channels, 1e-6, "float32"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.scale[...].astype(x.dtype)


def convnext_t(layers: ModuleType) -> nnx.Module:
    """Liu et al. 2022."""
    parts = Parts(layers, 2)
    path: list[Layer] = [parts.conv(3, 96, 4, 4), parts.layer_norm(96)]
    for width, blocks in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width > 96:
            path += [parts.layer_norm(width // 2), parts.conv(width // 2, width, 2, 2)]
        path += [
            Residual(
                parts.conv(width, width, 7, feature_group_count=width),
                parts.layer_norm(width),
                parts.linear(width, 4 * width),
                functools.partial(nnx.gelu, approximate=False),
                parts.linear(4 * width, width),
                LayerScale(width),
            )
            for _ in range(blocks)
        ]
    return nnx.Sequential(*path, mean_of_pixels, parts.layer_norm(768), parts.linear(768, CLASSES))


class WeightNorm(nnx.Module):
    """A layer whose kernel has a learnt length for each place along `axis`."""

    def __init__(self, layer: Any, axis: int = -1) -> None:
        self.layer, self.axis = layer, axis
        self.scale = nnx.Param(jnp.ones(layer.kernel.shape[axis], "float32"))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = jnp.moveaxis(self.layer.kernel[...], self.axis, -1)
        kernel *= self.scale[...] * jax.lax.rsqrt(jnp.sum(kernel**2, (0, 1)))
        layer = nnx.clone(self.layer)
        layer.kernel = nnx.Param(jnp.moveaxis(kernel, -1, self.axis))
        return layer(x)


class Mean(nnx.Module):
    def __init__(self, *branches: Layer) -> None:
        self.branches = nnx.List(branches)

    def __call__(self, x: jax.Array) -> jax.Array:
        return sum(branch(x) for branch in self.branches) / jnp.bfloat16(len(self.branches))


def hifigan(layers: ModuleType) -> nnx.Module:
    """The V1 generator of Kong et al. 2020, from 80 mel bands to 256 samples a frame."""
    parts, leaky = Parts(layers, 1), functools.partial(nnx.leaky_relu, negative_slope=0.1)

    def branch(width: int, size: int) -> Layer:
        def conv(dilation: int) -> Layer:
            return WeightNorm(parts.conv(width, width, size, dilation=dilation))

        return nnx.Sequential(*(Residual(leaky, conv(d), leaky, conv(1)) for d in (1, 3, 5)))

    path: list[Layer] = [WeightNorm(parts.conv(80, 512, 7))]
    for width, rate in ((256, 8), (128, 8), (64, 2), (32, 2)):
        path += [leaky, WeightNorm(parts.upsample(2 * width, 2 * rate, rate), -2)]
        path += [Mean(*(branch(width, size) for size in (3, 7, 11)))]
    return nnx.Sequential(*path, nnx.leaky_relu, WeightNorm(parts.conv(32, 1, 7)), jnp.tanh)


class Skip(nnx.Module):
    def __init__(self, *path: Layer) -> None:
        self.path = nnx.Sequential(*path)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([self.path(x), x], -1)


def unet3d(layers: ModuleType) -> nnx.Module:
    """The 3-D U-Net of nnU-Net (Isensee et al. 2021), with four levels and three classes."""
    parts = Parts(layers, 3)

    def stage(channels: int, width: int, stride: int = 1) -> list[Layer]:
        convs = parts.conv(channels, width, 3, stride), parts.conv(width, width, 3)
        norm = functools.partial(parts.norm, "InstanceNorm", width, "relie", epsilon=1e-5)
        return [layer for conv in convs for layer in (conv, norm())]

    def below(width: int) -> list[Layer]:
        """All coarser levels, from and to the features of the level with this width."""
        if width == 256:
            return []
        down = *stage(width, 2 * width, 2), *below(2 * width)
        return [Skip(*down, parts.upsample(2 * width, 2, 2)), *stage(2 * width, width)]

    return nnx.Sequential(*stage(1, 32), *below(32), parts.conv(32, 3, 1))


class Joined(nnx.Module):
    """The channels of several branches, side by side."""

    def __init__(self, *branches: Layer) -> None:
        self.branches = nnx.List(branches)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([branch(x) for branch in self.branches], -1)


def _pyramid(x: jax.Array) -> jax.Array:
    pools = [nnx.max_pool(x, (size, size), (1, 1), "SAME") for size in (13, 9, 5)]
    return jnp.concatenate([*pools, x], -1)


def csp_darknet53(layers: ModuleType) -> nnx.Module:
    """The backbone of YOLOv4."""
    normed = functools.partial(Parts(layers, 2).normed, "mish")
    path: list[Layer] = [normed(3, 32, 3)]
    for width, count in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        half = width // 2
        part = max(half, 64)  # The first stage is not halved.
        blocks = [Residual(normed(part, half, 1), normed(half, part, 3)) for _ in range(count)]
        deep = nnx.Sequential(normed(width, part, 1), *blocks, normed(part, part, 1))
        path += [normed(half, width, 3, 2), Joined(deep, normed(width, part, 1))]
        path += [normed(2 * part, width, 1)]
    return nnx.Sequential(*path)


def yolov4(layers: ModuleType) -> nnx.Module:
    """Bochkovskiy et al. 2020: the backbone, the pyramid of pools and the coarsest head."""
    parts = Parts(layers, 2)
    normed = functools.partial(parts.normed, "leaky")

    def three(channels: int) -> list[Layer]:
        return [normed(channels, 512, 1), normed(512, 1024, 3), normed(1024, 512, 1)]

    head = normed(512, 1024, 3), parts.conv(1024, 255, 1)
    return nnx.Sequential(csp_darknet53(layers), *three(1024), _pyramid, *three(2048), *head)


def _doubled(x: jax.Array) -> jax.Array:
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")


def sd_vae(layers: ModuleType) -> nnx.Module:
    """The decoder of Stable Diffusion (Rombach et al. 2022), without its attention layer."""
    parts, channels = Parts(layers, 2), 512

    def layer(channels: int, outputs: int) -> tuple[Layer, Layer]:
        return parts.norm("GroupNorm", channels, "silu"), parts.conv(channels, outputs, 3)

    path: list[Layer] = [parts.conv(4, channels, 3)]
    # The first level's blocks include the two in the middle of the autoencoder.
    for level, (width, blocks) in enumerate(((512, 5), (512, 3), (256, 3), (128, 3))):
        if level:
            path += [_doubled, parts.conv(channels, channels, 3)]
        for _ in range(blocks):
            shortcut = None if channels == width else parts.conv(channels, width, 1)
            path += [Residual(*layer(channels, width), *layer(width, width), shortcut=shortcut)]
            channels = width
    return nnx.Sequential(*path, *layer(channels, 3))


class Attention(nnx.Module):
    def __init__(self, parts: Parts, width: int, heads: int) -> None:
        self.heads, self.inner = heads, parts.linear(width, 3 * width)
        self.outer = parts.linear(width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = jnp.split(self.inner(x).reshape(*x.shape[:2], 3 * self.heads, -1), 3, 2)
        backend: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        y = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=backend)
        return self.outer(y.reshape(x.shape))


class Gpt2(nnx.Module):
    """The smallest of Radford et al. 2019, whose output layer is its embedding."""

    def __init__(self, layers: ModuleType) -> None:
        parts, width = Parts(layers, 1), 768
        self.tokens = nnx.Embed(50257, width, **parts.common)
        self.places = nnx.Embed(1024, width, **parts.common)
        path: list[Layer] = []
        for _ in range(12):
            dense = parts.linear(width, 4 * width), nnx.gelu, parts.linear(4 * width, width)
            path += [Residual(parts.layer_norm(width), Attention(parts, width, 12))]
            path += [Residual(parts.layer_norm(width), *dense)]
        self.path = nnx.Sequential(*path, parts.layer_norm(width))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.places(jnp.arange(tokens.shape[1]))
        return self.tokens.attend(self.path(x))
