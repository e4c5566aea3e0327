"""The static options of the activations."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Activation:
    """
    Attributes:
      name: One of `NAMES` in formulas.py.
      alpha: For the names in `ALPHAS`. Else 0.
      axis: That of the channels that are scaled, or that is split in halves. Else None.
    """

    name: str
    alpha: float
    axis: int | None = None


@dataclasses.dataclass(frozen=True)
class Normalization:
    axis: int
    softmax: bool
    subtract_max: bool
    darknet: bool
