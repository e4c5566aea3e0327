"""The static options that every loss over rows of logits has."""

import dataclasses
from typing import Any

from jax_ops._src.row_loss.operands import Operands


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOptions:
    """
    Attributes:
      axis: That of the classes.
      partial: The classes are one block of more. Then a label may lie in another, and a weight is
        not applied: one of 0 only says that a row that is not finite passes no gradient.
      gradients: The operands whose gradients are among the results.
      local: The operands are one device's shards already.
      overwrite: The gradient may take the buffer of the logits.
      narrow: Where the logits' gradient is a result, it is rounded to bfloat16.
    """

    axis: int
    implementation: Any
    partial: bool = False
    gradients: tuple[str, ...] = ()
    local: bool = False
    overwrite: bool = False
    narrow: bool = False

    def left_out(self, given: Operands, classes: int) -> tuple[Any, Any]:
        """Which rows are ignored, and which have a bad label. Either may be a plain False."""
        return False, False
