"""The static options of the hinge ops."""

import dataclasses

from jax_ops._src.core.windows import (
    Window,
)
from jax_ops._src.hinge.trees import Tree


@dataclasses.dataclass(frozen=True)
class Options:
    """The static options of both ops. A forest has no window."""

    tree: Tree
    channels_last: bool
    deterministic: bool
    window: Window | None = None
