"""Sees an array as a batch of images, in the layout that it has in memory."""

from typing import NamedTuple

from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes, Layout
from jax_ops._src.rewrite.term import Term


class Images(NamedTuple):
    batch: Axes
    channels: Axes
    channel_axis: int

    @classmethod
    def of(cls, x: Term, spatial: Layout) -> "Images":
        pixels = axes.flat(*spatial)
        start = min(map(x.axes.index, pixels), default=0)
        before, after = x.axes[:start], axes.without(x.axes[start:], pixels)
        return cls(before, after, -1) if after else cls(before[:1], before[1:], 1)

    def layout(self, spatial: Layout) -> list[Axes]:
        if self.channel_axis == 1:
            return [self.batch, self.channels, *spatial]
        return [self.batch, *spatial, self.channels]
