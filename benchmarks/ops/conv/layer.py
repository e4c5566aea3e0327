"""The description of a convolution layer, which all convolution rows share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness.workload import (
    BF16_FLOPS_PER_MS,
    COPY_BYTES_PER_MS,
    MULTIPLY_ADDS_PER_MS,
    Pair,
)

Shape = tuple[int, ...]
Sizes = int | Shape


def _brief(values: Sequence[int]) -> str:
    return str(values[0]) if len(set(values)) == 1 else "x".join(map(str, values))


@dataclasses.dataclass(frozen=True)
class Layer:
    """
    Attributes:
      image: The spatial shape of the input, also for a transposed layer.
      padding: The same at both ends of an axis. A transposed layer cuts it off its result.
      planar: Whether channels come first.
    """

    batch: int
    image: Shape
    channels: int
    outputs: int
    size: Shape
    stride: Shape
    dilation: Shape
    padding: Shape
    groups: int = 1
    transposed: bool = False
    dtype: str = "bfloat16"
    planar: bool = False

    @classmethod
    def of(
        cls,
        batch: int,
        image: Shape,
        channels: int,
        outputs: int,
        size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | None = None,
        dilation: Sizes = 1,
        **rest: Any,
    ) -> "Layer":
        """An int stands for every axis. The default padding is half of the window's reach."""

        def axes(value: Sizes) -> Shape:
            return (value,) * len(image) if isinstance(value, int) else value

        size, dilation = axes(size), axes(dilation)
        if padding is None:
            padding = tuple(d * (k - 1) // 2 for k, d in zip(size, dilation, strict=True))
        window = size, axes(stride), dilation, axes(padding)
        return cls(batch, image, channels, outputs, *window, **rest)

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.groups in (self.channels, self.outputs)

    @property
    def thin(self) -> bool:
        """Whether one side has fewer channels than a tensor core takes at once."""
        return min(self.channels, self.outputs) < 8

    @property
    def span(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def result_image(self) -> Shape:
        axes = zip(self.image, self.span, self.stride, self.padding, strict=True)
        if self.transposed:
            return tuple((n - 1) * s + k - 2 * p for n, k, s, p in axes)
        return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Those of the input, the kernel and the result, as `jax_ops` takes and gives them."""
        n, c, o = self.batch, self.channels, self.outputs
        inner, outer = (o // self.groups, c) if self.transposed else (c // self.groups, o)
        if self.planar:
            return (n, c, *self.image), (outer, inner, *self.size), (n, o, *self.result_image)
        return (n, *self.image, c), (*self.size, inner, outer), (n, *self.result_image, o)

    @property
    def description(self) -> str:
        parts = [
            str(self.batch),
            f"{self.channels} → {self.outputs}",
            "x".join(map(str, self.image)),
            f"k {_brief(self.size)}",
            f"stride {_brief(self.stride)}",
            f"padding {_brief(self.padding)}",
        ]
        optional = {
            f"dilation {_brief(self.dilation)}": max(self.dilation) > 1,
            "depthwise" if self.depthwise else f"{self.groups} groups": self.groups > 1,
            "transposed": self.transposed,
            self.dtype: self.dtype != "bfloat16",
            "planar": self.planar,
        }
        return ", ".join(parts + [text for text, holds in optional.items() if holds])

    @property
    def floor(self) -> Pair:
        """The time of the bytes that must move or of the arithmetic, whichever is longer."""
        x, kernel, y = map(math.prod, self.shapes)
        width = jnp.dtype(self.dtype).itemsize
        positions = x // self.channels if self.transposed else y // self.outputs
        # Tensor cores take float32 as TF32, at half the rate of bfloat16.
        rate = MULTIPLY_ADDS_PER_MS if self.depthwise else BF16_FLOPS_PER_MS / width
        sums, per_value = positions * kernel / rate, width / COPY_BYTES_PER_MS
        # A backward pass can read the cotangent once for both gradients.
        return (
            max(sums, (x + kernel + y) * per_value),
            max(3 * sums, (3 * x + 3 * kernel + 2 * y) * per_value),
        )

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        """A random input and kernel."""
        pairs = zip(jax.random.split(key), self.shapes[:2], strict=True)
        return [jax.random.normal(key, shape).astype(self.dtype) for key, shape in pairs]

    def apply(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        """The layer on `jax_ops`."""
        return (jax_ops.conv_transpose if self.transposed else jax_ops.conv)(
            x,
            kernel,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            channel_axis=1 if self.planar else -1,
            **options,
        )
