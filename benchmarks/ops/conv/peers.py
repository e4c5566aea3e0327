"""A convolution layer without this library: on `lax`, as slices in `jnp`, and in Torch."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.ops.conv.layer import Layer


def on_lax(layer: Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A transposed layer is written as `lax.conv_transpose` writes it, which takes no groups."""
    axes, ones = "DHW"[-layer.rank :], (1,) * layer.rank
    data, weights = (f"NC{axes}", f"OI{axes}") if layer.planar else (f"N{axes}C", f"{axes}IO")
    padding = layer.padding
    if layer.transposed:
        if layer.planar:
            kernel, weights = jnp.moveaxis(kernel, (0, 1), (-1, -2)), f"{axes}IO"
        split = lax.rev(kernel, range(layer.rank)).reshape(*kernel.shape[:-1], layer.groups, -1)
        kernel = split.swapaxes(-1, -3).reshape(*layer.size, -1, layer.outputs)
        padding = tuple(k - 1 - p for k, p in zip(layer.span, padding, strict=True))
    return lax.conv_general_dilated(
        x,
        kernel,
        ones if layer.transposed else layer.stride,
        [(p, p) for p in padding],
        layer.stride if layer.transposed else ones,
        layer.dilation,
        (data, weights, data),
        layer.groups,
    )


def slices(layer: Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A plain depthwise layer with channels last, as a sum of shifted copies that XLA fuses."""
    padded = jnp.pad(x, [(0, 0), *((p, p) for p in layer.padding), (0, 0)]).astype("float32")
    terms = (
        padded[:, *(slice(i, i + n) for i, n in zip(tap, layer.result_image, strict=True))]
        * kernel[tap].astype("float32")
        for tap in itertools.product(*map(range, layer.size))
    )
    return functools.reduce(jnp.add, terms).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class InTorch:
    """The layer on tensors with its own order of axes.

    Attributes:
      planar: Whether channels come first in memory. Torch gets that layout for free.
    """

    layer: Layer
    planar: bool

    def _view(self, tensor: Any, kernel: bool = False) -> Any:
        """In Torch's order. One axis becomes two, since Torch has no channels last for one."""
        if not self.layer.planar:
            tensor = tensor.movedim((-1, -2), (0, 1)) if kernel else tensor.movedim(-1, 1)
        return tensor.unsqueeze(2) if self.layer.rank == 1 else tensor

    def _back(self, tensor: Any, kernel: bool = False) -> Any:
        tensor = tensor.squeeze(2) if self.layer.rank == 1 else tensor
        if self.layer.planar:
            return tensor
        return tensor.movedim((0, 1), (-1, -2)) if kernel else tensor.movedim(1, -1)

    def arrange(self, tensor: Any) -> Any:
        import torch

        kernel = tuple(tensor.shape) == self.layer.shapes[1]
        last = torch.channels_last_3d if self.layer.rank == 3 else torch.channels_last
        layout = torch.contiguous_format if self.planar else last
        return self._back(self._view(tensor, kernel).clone(memory_format=layout), kernel)

    def __call__(self, x: Any, kernel: Any) -> Any:
        import torch

        layer, added = self.layer, self.layer.rank == 1
        function = getattr(torch, f"conv{'_transpose' * layer.transposed}{layer.rank + added}d")
        y = function(
            self._view(x),
            self._view(kernel, True),
            stride=(1,) * added + layer.stride,
            padding=(0,) * added + layer.padding,
            dilation=(1,) * added + layer.dilation,
            groups=layer.groups,
        )
        return self._back(y)


def in_torch(layer: Layer) -> dict[str, InTorch]:
    """Torch in each layout that may be its best. On tensor cores that is channels last."""
    peers = {"Torch": InTorch(layer, False)}
    if layer.planar or layer.groups > 1 or layer.thin:
        peers["Torch, planar"] = InTorch(layer, True)
    return peers
