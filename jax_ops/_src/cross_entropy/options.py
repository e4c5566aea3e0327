"""The static options of cross entropy."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.row_loss.options import RowOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RowOptions):
    """
    Attributes:
      predicts: Whether the statistics are wanted.
    """

    ignore_index: int | None
    predicts: bool = False

    def left_out(self, given: Operands, classes: int) -> tuple[Any, Any]:
        if self.partial or not given.indexed:
            return False, False
        labels = given.labels
        ignored = False if self.ignore_index is None else labels == self.ignore_index
        return ignored, ((labels < 0) | (labels >= classes)) & jnp.logical_not(ignored)
