"""One pass of a convolution, in the terms that forms.py, chunks.py and rule.py share.

A convolution ties three arrays together, and each pass makes one of them from the other two:

    image     (N, *spatial, C)        the input of `conv`, and the result of `conv_transpose`
    kernel    (*size, C // groups, O)
    features  (N, *positions, O)      the result of `conv`, and the input of `conv_transpose`
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.windows import Window
from jax_ops._src.im2col.options import Patches

IMAGE, KERNEL, FEATURES = range(3)


class Operands(NamedTuple):
    image: Any
    kernel: Any
    features: Any


def same(array: jax.Array) -> jax.Array:
    return array


@dataclasses.dataclass(frozen=True)
class Pass:
    """
    Attributes:
      arrays: Two arrays, and in the place of the third its `ShapeDtypeStruct`.
      wanted: That place.
      members: Those of a `vmap`, each of which has an equal share of the groups.
      filler: If pixels along the last axis were folded into channels, the kernel's zeros that stand
        for no tap: so many first channels of its first tap there, and last channels of its last.
    """

    arrays: Operands
    wanted: int
    window: Window
    groups: int
    precision: Any
    members: int = 1
    filler: tuple[int, int] = (0, 0)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self.arrays[self.wanted]

    @property
    def given(self) -> list[jax.Array]:
        return [array for place, array in enumerate(self.arrays) if place != self.wanted]

    @property
    def fans(self) -> tuple[int, int]:
        """The channels of one group, in the image and in the features."""
        *_, channels, outputs = self.arrays.kernel.shape
        return channels, outputs // self.groups

    @property
    def highest(self) -> bool:
        return lax.Precision.HIGHEST in jax.tree.leaves(self.precision)

    @property
    def patches(self) -> Patches:
        return Patches(self.window, self.arrays.image.shape[1:-1])

    @property
    def product_dtype(self) -> np.dtype:
        """That of the pass as a matrix product. It is wide if `col2im` goes on to sum it."""
        (*positions, _), (*patch, outputs) = self.arrays.features.shape, self.arrays.kernel.shape
        sizes = math.prod(positions), math.prod(patch), outputs // self.groups
        # XLA turns a thin product into plain multiplications, which it rounds to their dtype.
        thin = any(isinstance(n, int) and n < 16 for n in sizes)
        wide = thin or (self.wanted == IMAGE and self.window.overlaps)
        return checks.compute_dtype(*self.given) if wide else self.result.dtype

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return sharding.vary_like([jnp.zeros(shape, dtype)], self.given)[0]

    def mapped(self, maps: Operands, **changes: Any) -> "Pass":
        """The pass whose arrays are `maps` of these."""
        pairs = enumerate(zip(maps, self.arrays, strict=True))
        arrays = (jax.eval_shape(f, a) if i == self.wanted else f(a) for i, (f, a) in pairs)
        return dataclasses.replace(self, arrays=Operands(*arrays), **changes)


Form = Callable[[Pass], jax.Array]
