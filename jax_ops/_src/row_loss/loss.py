"""What a loss over rows of logits states about itself."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jax_ops._src.row_loss.blocks import Blocks
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.options import RowOptions


@dataclasses.dataclass(frozen=True)
class Split:
    """What a loss may ask of rows whose classes come in blocks.

    Attributes:
      classes: The number of classes in all blocks.
      example: Zeros, one for each row and sharded as the rows are.
      unmasked: Gives each row's number of unmasked classes in all blocks.
      merged: Gives a loss's partial results on these operands, for all blocks together.
    """

    classes: int
    example: jax.Array
    unmasked: Callable[[], jax.Array]
    merged: Callable[["Loss", Operands], Results]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(RowOptions, abc.ABC):
    """A loss's maths, with its static options."""

    name: ClassVar[str]
    on_kernel: ClassVar[tuple[str, ...]] = ("logits",)  # Whose gradients the kernel gives.

    @property
    @abc.abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The results that have a gradient. The first says whether a row is finite."""

    @property
    @abc.abstractmethod
    def by_products(self) -> tuple[str, ...]:
        """The results that have none."""

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.outputs, *(f"d_{name}" for name in self.gradients), *self.by_products)

    @abc.abstractmethod
    def reference(self, given: Operands) -> Results:
        """In plain `jnp`, and without `gradients`."""

    @abc.abstractmethod
    def kernel(self, call: KernelCall) -> Results:
        """What the call asks for."""

    @abc.abstractmethod
    def merge(self, own: Results, temperature: Any, blocks: Blocks) -> Results:
        """The partial results of several blocks, as those of one."""

    @abc.abstractmethod
    def of_blocks(self, given: Operands, split: Split) -> Results:
        """Whole rows' results, from `split.merged`."""
