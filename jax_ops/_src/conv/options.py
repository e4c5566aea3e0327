"""The static options of convolution."""

import dataclasses
from typing import Any

from jax_ops._src.im2col.options import Patches


@dataclasses.dataclass(frozen=True)
class Options:
    """A convolution turns an image into features. A transposed one goes the other way.

    Attributes:
      own_kernels: Whether every pass has to take a form without cuDNN.
      biased: Whether a third operand is added to each channel of the result.
    """

    patches: Patches
    groups: int
    precision: Any
    transposed: bool
    own_kernels: bool
    biased: bool = False
