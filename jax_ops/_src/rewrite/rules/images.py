"""Sees an array as a batch of images, in the layout that it will have in memory."""

import itertools
from typing import NamedTuple

from jax_ops._src.conv.options import Options
from jax_ops._src.core.primitive import call_p
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes, Layout
from jax_ops._src.rewrite.term import Term

MOST_NODES = 64  # Between an array and the convolution that it comes from.


def follows_convolution(x: Term) -> bool:
    """Then it has its channels last in memory, whatever the order of its axes in the program.

    cuDNN and the kernels here take that layout, and XLA keeps it until a custom call needs another.
    """
    nodes = [x.node]
    for node in itertools.islice(nodes, MOST_NODES):
        if node.form.op == "conv_general_dilated":
            return True
        if node.form.op == call_p.name and isinstance(node.form.params["call"].op.options, Options):
            return True
        nodes += [source for source in node.sources if source.aval.ndim > 2 and source not in nodes]
    return False


class Images(NamedTuple):
    batch: Axes
    channels: Axes
    channel_axis: int

    @classmethod
    def of(cls, x: Term, spatial: Layout) -> "Images":
        pixels = axes.flat(*spatial)
        start = min(map(x.axes.index, pixels), default=0)
        before, after = x.axes[:start], axes.without(x.axes[start:], pixels)
        if after:
            return cls(before, after, -1)
        if not follows_convolution(x):
            return cls(before[:1], before[1:], 1)
        # A single axis in front is then the channels of one example.
        return cls(before[:1], before[1:], -1) if len(before) > 1 else cls((), before, -1)

    def layout(self, spatial: Layout) -> list[Axes]:
        if self.channel_axis == 1:
            return [self.batch, self.channels, *spatial]
        return [self.batch, *spatial, self.channels]
