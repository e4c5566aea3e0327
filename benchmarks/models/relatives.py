"""Relatives of ResNet-50 and MobileNet-V2, on which no kernel was tuned."""

import functools
from types import ModuleType

import jax
from flax import nnx

from benchmarks.models import networks
from benchmarks.models.networks import CLASSES, Layer, NormedResidual, Parts, Residual


class Excited(nnx.Module):
    """Squeeze-and-excitation (Hu et al. 2018): a gate for each channel, from the image's mean."""

    def __init__(self, parts: Parts, channels: int, inner: int, activation: Layer) -> None:
        down, up = parts.linear(channels, inner), parts.linear(inner, channels)
        self.gate = nnx.Sequential(networks.mean_of_pixels, down, activation, up, nnx.sigmoid)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gate(x)[:, None, None]


def _basic(parts: Parts, channels: int, width: int, stride: int) -> tuple[Layer, int]:
    path = parts.normed("relu", channels, width, 3, stride), parts.normed("relu", width, width, 3)
    return NormedResidual(*path, shortcut=parts.shortcut(channels, width, stride)), width


def _excited(parts: Parts, channels: int, width: int, stride: int) -> tuple[Layer, int]:
    block = Residual(
        parts.normed("relu", channels, width, 1),
        parts.normed("relu", width, width, 3, stride),
        parts.normed("linear", width, 4 * width, 1),
        Excited(parts, 4 * width, width // 4, nnx.relu),
        shortcut=parts.shortcut(channels, 4 * width, stride),
    )
    return nnx.Sequential(block, nnx.relu), 4 * width


def _preactivated(parts: Parts, channels: int, width: int, stride: int) -> tuple[Layer, int]:
    conv = functools.partial(parts.conv, use_bias=False)
    first = parts.norm("BatchNorm", channels, "relu", momentum=0.9)
    path = (
        parts.normed("relu", channels, width, 1),
        parts.normed("relu", width, width, 3, stride),
        conv(width, 4 * width, 1),
    )
    if channels == 4 * width:
        return Residual(first, *path), channels
    block = Residual(*path, shortcut=conv(channels, 4 * width, 1, stride))
    return nnx.Sequential(first, block), 4 * width


resnet34 = functools.partial(networks.resnet, block=_basic)
se_resnet50 = functools.partial(networks.resnet, block=_excited)
preactivated_resnet50 = functools.partial(networks.resnet, block=_preactivated)


def efficientnet_b0(layers: ModuleType) -> nnx.Module:
    """Tan and Le 2019."""
    parts, channels = Parts(layers, 2), 32
    path: list[Layer] = [parts.normed("silu", 3, channels, 3, 2)]
    widths, counts = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    sizes, strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    for outputs, count, size, first in zip(widths, counts, sizes, strides, strict=True):
        for stride in (first, *[1] * (count - 1)):
            inner = channels if outputs == 16 else 6 * channels
            block: list[Layer] = [parts.normed("silu", channels, inner, 1)] * (inner != channels)
            block += [
                parts.normed("silu", inner, inner, size, stride, feature_group_count=inner),
                Excited(parts, inner, channels // 4, nnx.silu),
                parts.normed("linear", inner, outputs, 1),
            ]
            path += [NormedResidual(*block)] if channels == outputs else block
            channels = outputs
    last = parts.normed("silu", channels, 1280, 1)
    return nnx.Sequential(*path, last, networks.mean_of_pixels, parts.linear(1280, CLASSES))
