"""The static options of im2col and col2im."""

import dataclasses
from typing import Any

from jax_ops._src.core.windows import (
    Window,
    in_layout,
)


@dataclasses.dataclass(frozen=True)
class Patches:
    """A window on an image of spatial shape `image`."""

    window: Window
    image: tuple[int, ...]
    channels_last: bool = True

    @property
    def positions(self) -> tuple[int, ...]:
        return self.window.output(self.image)

    def shape(self, batch: Any, spatial: tuple[Any, ...], channels: Any) -> tuple[Any, ...]:
        return in_layout((batch,), spatial, channels, self.channels_last)

    def channels(self, shape: tuple[int, ...]) -> int:
        return shape[-1 if self.channels_last else 1]
