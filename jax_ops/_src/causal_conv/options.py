"""The operands and static options of the causal convolution."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_ops._src.core.op import Mask, merge


class Operands(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    ids: jax.Array | None
    state: jax.Array | None
    lengths: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Options:
    """
    Attributes:
      given: For each of `Operands`, whether the call has it.
    """

    activation: str
    given: Mask
    return_state: bool

    def operands(self, args: Sequence[jax.Array]) -> Operands:
        return Operands(*merge(self.given, args, [None] * len(self.given)))
