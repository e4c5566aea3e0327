"""The operands and static options of the norms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._src.core.op import Axes, Mask, merge

# The sign of their input gives these activations' slopes.
BY_SIGN = ("relu", "leaky", "relie", "ramp")


class Operands(NamedTuple):
    """`x` is (batch, pixels, channels), or (batch, channels, pixels). The others may be None."""

    x: Any
    scale: Any = None
    bias: Any = None
    residual: Any = None
    shift: Any = None
    mean: Any = None
    variance: Any = None


class Extra(NamedTuple):
    """What the forward pass may make for the backward pass alone.

    Attributes:
      signs: Those of the activation's input, in a byte for each pack.
      means: (batch, channels), of `x` with its shift.
    """

    signs: Any
    means: Any


def pack(x: jax.Array) -> int:
    """How many values share a byte of signs: those in 16 bytes, which a thread loads at once."""
    return 16 // x.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Options:
    """The op gives `y`, and unless they are among its operands, the mean and the variance.

    Attributes:
      groups: Those of a group norm, or None for a batch norm.
      given: For each of `Operands`, whether the call has it.
      add_last: The residual is added after the activation.
      measured: The given statistics are the batch's own, so a backward pass is likely to follow.
      signs: The backward pass keeps the signs of the activation's input in the residual's place.
      names: The mesh axes that a batch norm's batch is split over, on one device's shards.
    """

    groups: int | None
    activation: str
    alpha: float
    epsilon: float
    channels_last: bool
    given: Mask
    add_last: bool = False
    measured: bool = False
    signs: bool = False
    names: Axes = ()

    @property
    def has(self) -> Operands:
        return Operands(*self.given)

    @property
    def pixel_axis(self) -> int:
        return 1 if self.channels_last else 2

    @property
    def differentiable(self) -> int:
        """How many results have a gradient. A group norm's statistics are not shown to callers."""
        return 3 if self.groups is None and not self.has.mean else 1

    @property
    def residual_is_linear(self) -> bool:
        return self.add_last or self.activation == "linear"

    @property
    def kept(self) -> Mask:
        """Which of `Operands` the backward pass reads."""
        needs_residual = not self.signs and not self.residual_is_linear
        return tuple(self.has._replace(residual=self.has.residual and needs_residual))

    @property
    def extra(self) -> Extra:
        """Which of `Extra` it reads."""
        return Extra(self.signs, self.has.shift)

    def operands(self, args: Sequence[Any]) -> Operands:
        return Operands(*merge(self.given, args))

    def saved(self, args: Sequence[Any]) -> tuple[Operands, Extra, Sequence[Any]]:
        """Splits the residuals off: the operands with their statistics, `Extra`, and the rest."""
        kept = (*self.kept[:-2], True, True, *self.extra)
        *operands, signs, means = merge(kept, args)
        return Operands(*operands), Extra(signs, means), args[sum(kept) :]
