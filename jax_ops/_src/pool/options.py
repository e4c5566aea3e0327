"""The static options of the pools."""

import dataclasses
from typing import Any

import numpy as np

from jax_ops._src.core.windows import Window, in_layout

BYTE_TAPS = 256  # The most taps that a byte tells apart.


@dataclasses.dataclass(frozen=True)
class Pool:
    """A window on an image of spatial shape `image`.

    Attributes:
      positions: The result's spatial shape. The last window along an axis may overhang the padding.
      separable: Whether the axes are pooled one after the other.
      reduction: Whether the pool is global and left to XLA, which fuses a reduction with the op
        before it, and splits one long window among many threads.
      fused: Whether a forward pass that keeps nothing is left to XLA.
      fused_tiles: Whether both passes of the average are.
    """

    window: Window
    image: tuple[int, ...]
    positions: tuple[int, ...]
    channels_last: bool
    count_include_pad: bool = True
    separable: bool = False
    reduction: bool = False
    fused: bool = False
    fused_tiles: bool = False

    @property
    def passes(self) -> list["Pool"]:
        """Pools that are this one when run in turn.

        The last axis goes first. The winner is then the first in the first row that has one, which
        is the first in row-major order.
        """
        if not self.separable:
            return [self]
        return [self._along(a) for a in reversed(range(len(self.image))) if self._pools(a)]

    def _pools(self, a: int) -> bool:
        return (self.window.size[a], self.window.stride[a], self.window.padding[a]) != (
            1,
            1,
            (0, 0),
        )

    def _along(self, axis: int) -> "Pool":
        def only(values: tuple, neutral: Any) -> tuple:
            return tuple(value if a == axis else neutral for a, value in enumerate(values))

        w = self.window
        return dataclasses.replace(
            self,
            window=Window(
                only(w.size, 1), only(w.stride, 1), only(w.dilation, 1), only(w.padding, (0, 0))
            ),
            image=self.image[: axis + 1] + self.positions[axis + 1 :],
            positions=self.image[:axis] + self.positions[axis:],
            separable=False,
        )

    @property
    def is_global(self) -> bool:
        """Whether there is one window, and it is the image."""
        window = self.window
        return window.size == window.span == self.image == window.padded(self.image)

    @property
    def is_inside(self) -> bool:
        """Whether every tap is a pixel: there is no padding, and no window overhangs."""
        unpadded = all(edges == (0, 0) for edges in self.window.padding)
        return unpadded and self.positions == self.window.output(self.image)

    @property
    def is_tiling(self) -> bool:
        """Whether each pixel is in exactly one window, and the windows hold nothing else."""
        window = self.window
        covered = tuple(n * size for n, size in zip(self.positions, window.size, strict=True))
        abut = window.size == window.span == window.stride
        return abut and self.is_inside and covered == self.image

    @property
    def winner_dtype(self) -> np.dtype:
        """A winner is the row-major index of a tap in its window."""
        return np.dtype("uint8" if self.window.taps <= BYTE_TAPS else "int32")

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        first = 1 if self.channels_last else 2
        return tuple(range(first, first + len(self.image)))

    def layout(self, batch: Any, spatial: tuple[Any, ...], channels: Any) -> tuple[Any, ...]:
        return in_layout((batch,), spatial, channels, self.channels_last)

    def resized(self, shape: tuple[int, ...], spatial: tuple[int, ...]) -> tuple[int, ...]:
        """An array's shape with other spatial axes."""
        return self.layout(shape[0], spatial, shape[-1 if self.channels_last else 1])
