"""The static options of convolution."""

import dataclasses
from typing import Any

from jax_ops._src.im2col.options import Patches


@dataclasses.dataclass(frozen=True)
class Options:
    """A convolution turns an image into features. A transposed one goes the other way.

    Attributes:
      own_kernels: Whether every pass has to take a form without cuDNN.
      for_optimizer: Whether the kernel's gradient has to be in row-major order in memory.
      bias_dtype: If a third operand is added to each channel of the result, a type that holds its
        values. The operand itself is wide, for the sum that is its gradient.
    """

    patches: Patches
    groups: int
    precision: Any
    transposed: bool
    own_kernels: bool
    for_optimizer: bool = False
    bias_dtype: str | None = None
