"""The static options of resizing."""

import dataclasses
from typing import Any, Literal

from jax_ops._src.core.windows import in_layout


@dataclasses.dataclass(frozen=True)
class Filter:
    """How a result is made from the pixels around it.

    Attributes:
      convention: Whose rounding `"nearest"` has, and whose edges and coefficient the cubic has.
      centred: Whether `"nearest"` samples at a result's centre, and not at its first edge.
    """

    method: Literal["nearest", "linear", "cubic"]
    convention: Literal["jax", "torch"]
    align_corners: bool
    antialias: bool
    centred: bool = True


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis, resized from `source` pixels to `target`. Either may be symbolic.

    Attributes:
      adjoint: It stands for the transpose of that map, which takes `target` pixels.
    """

    filter: Filter
    source: Any
    target: Any
    adjoint: bool = False

    @property
    def sizes(self) -> tuple[Any, Any]:
        """How many pixels it takes, and how many it gives."""
        return (self.target, self.source) if self.adjoint else (self.source, self.target)

    @property
    def changes(self) -> bool:
        return self.source != self.target

    @property
    def transposed(self) -> "Axis":
        return dataclasses.replace(self, adjoint=not self.adjoint)


@dataclasses.dataclass(frozen=True)
class Resizing:
    axes: tuple[Axis, ...]
    channels_last: bool

    @property
    def transposed(self) -> "Resizing":
        return dataclasses.replace(self, axes=tuple(axis.transposed for axis in self.axes))

    def shape(self, batch: Any, spatial: tuple[Any, ...], channels: Any) -> tuple[Any, ...]:
        return in_layout((batch,), spatial, channels, self.channels_last)

    def place(self, spatial_axis: int) -> int:
        """That axis of an image, counted from the batch."""
        return spatial_axis + (1 if self.channels_last else 2)
