"""The static options of softmax and log-softmax."""

import dataclasses

import jax

from jax_ops._src.core.op import Arrays, Axes


@dataclasses.dataclass(frozen=True)
class Options:
    """The classes lie along the axes from `start` up to `stop`.

    Attributes:
      tempered: The second operand is a temperature.
      names: The mesh axes that the classes are split over, on one device's shards.
    """

    start: int
    stop: int
    log: bool = False
    tempered: bool = False
    names: Axes = ()

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.start, self.stop))

    def unpack(self, args: Arrays) -> tuple[jax.Array, jax.Array | None, Arrays]:
        """The first operand, the temperature, and any others."""
        return args[0], args[1] if self.tempered else None, args[1 + self.tempered :]
