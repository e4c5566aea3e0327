"""Sliding windows: the user's options, checked and resolved against an input's size."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ops._core import checks

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
MAX_RANK = 3


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _entries(name: str, value: Any, rank: int) -> Sequence[Any]:
    if isinstance(value, str) or not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} needs one entry for each of {rank} spatial axes, got {value!r}")
    return value


def per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(checks.integer(name, entry, least) for entry in _entries(name, value, rank))


def _pair(entry: Any) -> tuple[int, int]:
    pair = entry if _is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding needs an int or a (low, high) pair for each axis, got {entry!r}")
    return checks.integer("padding", pair[0], 0), checks.integer("padding", pair[1], 0)


def _same(n: int, span: int, stride: int) -> tuple[int, int]:
    total = max((-(-n // stride) - 1) * stride + span - n, 0)
    return total // 2, total - total // 2


def pairs(padding: Padding, rank: int) -> tuple[tuple[int, int], ...]:
    """Padding that is given in numbers, as `(low, high)` for each axis."""
    return tuple(map(_pair, _entries("padding", padding, rank)))


def in_layout(leading: tuple, spatial: tuple, channels: Any, channels_last: bool) -> tuple:
    """Something for each axis of an array, such as its size or its name, in the layout's order."""
    return (*leading, *spatial, channels) if channels_last else (*leading, channels, *spatial)


def spatial_shape(name: str, shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    if not 3 <= len(shape) <= MAX_RANK + 2:
        layout = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(f"{name} must have shape {layout} with 1 to 3 spatial axes, got {shape}")
    return shape[1:-1] if channels_last else shape[2:]


@dataclasses.dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls, spatial: Sequence[int], size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
    ) -> "Window":
        """The window that these options describe on an input of this spatial shape."""
        rank = len(spatial)
        window = cls(
            per_axis("kernel_size", size, rank),
            per_axis("stride", stride, rank),
            per_axis("dilation", dilation, rank),
            ((0, 0),) * rank,
        )
        if not isinstance(padding, str):
            edges = pairs(padding, rank)
        elif checks.choice("padding", padding, ("SAME", "VALID")) == "SAME":
            edges = tuple(map(_same, spatial, window.span, window.stride))
        else:
            edges = window.padding
        window = dataclasses.replace(window, padding=edges)

        padded = window.padded(spatial)
        if any(span > n for span, n in zip(window.span, padded, strict=True)):
            raise ValueError(
                f"kernel_size {window.size} with dilation {window.dilation} spans {window.span}, "
                f"but the input of size {tuple(spatial)} with padding {edges} is only {padded}"
            )
        if max(*padded, window.taps) > checks.INT32_MAX:
            raise ValueError(
                f"each axis with its padding, and the product of kernel_size, must be below 2**31, "
                f"got axes {padded} and kernel_size {window.size}"
            )
        return window

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def overlaps(self) -> bool:
        return any(span > stride for span, stride in zip(self.span, self.stride, strict=True))

    def padded(self, spatial: Sequence[int]) -> tuple[int, ...]:
        return tuple(low + n + high for n, (low, high) in zip(spatial, self.padding, strict=True))

    def output(self, spatial: Sequence[int]) -> tuple[int, ...]:
        axes = zip(self.padded(spatial), self.span, self.stride, strict=True)
        return tuple((n - span) // stride + 1 for n, span, stride in axes)

    def attributes(self) -> dict[str, dict[str, np.int32]]:
        """The axes z, y and x, each as a `WindowAxis` of ffi/common/attributes.h."""
        axes = zip(self.size, self.stride, self.dilation, self.padding, strict=True)
        rows = [(size, stride, dilation, *pair) for size, stride, dilation, pair in axes]
        rows = [(1, 1, 1, 0, 0)] * (MAX_RANK - len(rows)) + rows
        fields = "size", "stride", "dilation", "low", "high"
        return {
            name: dict(zip(fields, map(np.int32, row), strict=True))
            for name, row in zip("zyx", rows, strict=True)
        }


def three_axes(spatial: Sequence[int]) -> tuple[int, ...]:
    """A spatial shape as the kernels take it."""
    return (1,) * (MAX_RANK - len(spatial)) + tuple(spatial)
