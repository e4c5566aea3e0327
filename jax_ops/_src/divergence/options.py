"""The static options of the divergences."""

import dataclasses

from jax_ops._src.row_loss.options import RowOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RowOptions):
    """
    Attributes:
      reverse: Kullback-Leibler is KL(student, teacher), and not KL(teacher, student).
      beta: The teacher's part of Jensen-Shannon's mixture.
    """

    reverse: bool = False
    beta: float = 0.5
