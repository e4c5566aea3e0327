"""Sliding windows: the user's options, checked and resolved against an input's size."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_ops._src.core import checks

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
MAX_RANK = 3


class Names(NamedTuple):
    """The caller's words for the arguments, for errors."""

    stride: str = "stride"
    dilation: str = "dilation"
    image: str | None = None  # The argument whose rank gives the number of spatial axes.


OF_OPS, OF_LAYERS = Names(image="x"), Names("strides", "kernel_dilation")


def batch_hint(name: str | None, likely: bool) -> str:
    """The end of an error that a missing batch axis may have caused."""
    if name is None or not likely:
        return ""
    return f". If {name} lacks its batch axis, add one with {name}[None]"


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _entries(name: str, value: Any, rank: int, image: str | None) -> Sequence[Any]:
    if isinstance(value, str) or not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} needs one entry for each of {rank} spatial axes, got {value!r}"
            + batch_hint(image, len(value) == rank + 1)
        )
    return value


def per_axis(
    name: str, value: Sizes, rank: int, least: int = 1, image: str | None = None
) -> tuple[int, ...]:
    return tuple(checks.integer(name, entry, least) for entry in _entries(name, value, rank, image))


def _pair(entry: Any) -> tuple[int, int]:
    pair = entry if _is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding needs an int or a (low, high) pair for each axis, got {entry!r}")
    return checks.integer("padding", pair[0], 0), checks.integer("padding", pair[1], 0)


def _same(n: int, span: int, stride: int) -> tuple[int, int]:
    total = ((n + stride - 1) // stride - 1) * stride + span - n
    low = jax.core.max_dim(total, 0) // 2
    # A symbolic total may be negative, and drop unread pixels: the output's size then simplifies.
    return low, (max(total, 0) if isinstance(total, int) else total) - low


def pairs(padding: Padding, rank: int, image: str | None = None) -> tuple[tuple[int, int], ...]:
    """Padding that is given in numbers, as `(low, high)` for each axis."""
    return tuple(map(_pair, _entries("padding", padding, rank, image)))


def in_layout(leading: tuple, spatial: tuple, channels: Any, channels_last: bool) -> tuple:
    """Something for each axis of an array, such as its size or its name, in the layout's order."""
    return (*leading, *spatial, channels) if channels_last else (*leading, channels, *spatial)


def spatial_shape(name: str, shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    if not 3 <= len(shape) <= MAX_RANK + 2:
        layout = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(
            f"{name} must have shape {layout} with 1 to 3 spatial axes, got {shape}"
            + batch_hint(name, len(shape) == 2)
        )
    return shape[1:-1] if channels_last else shape[2:]


@dataclasses.dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls,
        spatial: Sequence[int],
        size: Sizes,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        names: Names = OF_OPS,
    ) -> "Window":
        """The window that these options describe on an input of this spatial shape."""
        rank = len(spatial)
        window = cls(
            per_axis("kernel_size", size, rank, image=names.image),
            per_axis(names.stride, stride, rank, image=names.image),
            per_axis(names.dilation, dilation, rank, image=names.image),
            ((0, 0),) * rank,
        )
        if not isinstance(padding, str):
            edges = pairs(padding, rank, names.image)
        elif checks.choice("padding", padding, ("SAME", "VALID")) == "SAME":
            edges = tuple(map(_same, spatial, window.span, window.stride))
        else:
            edges = window.padding
        window = dataclasses.replace(window, padding=edges)

        padded = window.padded(spatial)
        if any(map(checks.exceeds, window.span, padded)):
            raise ValueError(
                f"kernel_size {window.size} with {names.dilation} {window.dilation} spans "
                f"{window.span}, but the input of size {tuple(spatial)} with padding {edges} is "
                f"only {padded}"
            )
        if any(checks.exceeds(n, checks.INT32_MAX) for n in (*padded, window.taps)):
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
        # As in `lax`, a symbolic size may turn out too small for any window.
        return tuple(jax.core.max_dim((n - span) // stride + 1, 0) for n, span, stride in axes)

    def output_with_overhang(self, spatial: Sequence[int]) -> tuple[int, ...]:
        """With a last window that overhangs, unless it would start in the high padding."""
        counts = []
        axes = zip(spatial, self.padding, self.span, self.stride, self.output(spatial), strict=True)
        for n, (low, high), span, stride, whole in axes:
            last_start = jax.core.min_dim(low + n + high - span + stride, low + n) - 1
            counts.append(jax.core.max_dim(last_start // stride + 1, whole))
        return tuple(counts)

    def trimmed(self, spatial: Sequence[int]) -> "Window":
        """With padding that drops the pixels that no window reads, if their number is symbolic."""
        axes = zip(self.output(spatial), self.stride, self.span, self.padded(spatial), strict=True)
        unread = [
            n - ((count - 1) * stride + span) if checks.exceeds(count, 0) else 0
            for count, stride, span, n in axes
        ]
        edges = zip(self.padding, unread, strict=True)
        padding = tuple((low, high - (0 if isinstance(n, int) else n)) for (low, high), n in edges)
        return dataclasses.replace(self, padding=padding)

    def with_static_padding(self) -> tuple["Window", tuple[tuple[int, int], ...] | None]:
        """This window and None, or if its padding is symbolic, the window without it and that.

        A kernel's attributes are constants, so the caller pads the image then.
        """
        if all(isinstance(n, int) for pair in self.padding for n in pair):
            return self, None
        return dataclasses.replace(self, padding=((0, 0),) * len(self.size)), self.padding

    def padding_first(self, x: jax.Array, channels_last: bool) -> tuple["Window", jax.Array]:
        """A window and an image with the same result, whose padding is static."""
        window, edges = self.with_static_padding()
        return window, pad(x, edges, channels_last)

    def attributes(self) -> dict[str, Any]:
        """The axes z, y and x, each as a `WindowAxis` of ffi/common/attributes.h."""
        axes = zip(self.size, self.stride, self.dilation, self.padding, strict=True)
        rows = [(size, stride, dilation, *pair) for size, stride, dilation, pair in axes]
        rows = [(1, 1, 1, 0, 0)] * (MAX_RANK - len(rows)) + rows
        fields = "size", "stride", "dilation", "low", "high"
        return {
            name: dict(zip(fields, map(np.int32, row), strict=True))
            for name, row in zip("zyx", rows, strict=True)
        }


def pad(x: jax.Array, edges: Sequence[tuple[int, int]] | None, channels_last: bool) -> jax.Array:
    """Adds zeros around the spatial axes, or with negative edges drops pixels."""
    if edges is None:
        return x
    everywhere = in_layout(((0, 0),), tuple(edges), (0, 0), channels_last)
    return lax.pad(x, x.dtype.type(0), [(low, high, 0) for low, high in everywhere])


def three_axes(spatial: Sequence[int]) -> tuple[int, ...]:
    """A spatial shape as the kernels take it."""
    return (1,) * (MAX_RANK - len(spatial)) + tuple(spatial)
