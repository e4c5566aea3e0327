"""What Flax layers of several families share. This module does not import Flax."""

import math
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core import checks
from jax_ops._core.windows import Sizes


def window_of(kernel_size: Sizes) -> tuple[int, ...]:
    """As in Flax's convolutions, an int is a window of one axis."""
    return tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,)


def features_of(x: ArrayLike) -> int:
    shape = checks.array("x", x).shape
    if not shape:
        raise ValueError("x must have its features on a last axis, got a scalar")
    return shape[-1]


def prepare(
    x: ArrayLike, in_features: int, dtype: DTypeLike | None, *parameters: jax.Array
) -> jax.Array:
    """The input in the layer's dtype. By default that is its promotion with the parameters."""
    x = checks.array("x", x)
    if x.shape[-1:] != (in_features,):
        raise ValueError(f"x must have {in_features} features on its last axis, got {x.shape}")
    return x.astype(dtype or checks.common_dtype(x, *parameters))


def over_batch_axes(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, kernel_size: Sizes
) -> jax.Array:
    """A convolution with any number of batch axes, as Flax's take."""
    batch_rank = x.ndim - len(window_of(kernel_size)) - 1
    # An int on an image is far more likely a mistake than a 1-D window with two batch axes.
    if batch_rank < 0 or (batch_rank > 1 and not isinstance(kernel_size, Sequence)):
        raise ValueError(
            f"kernel_size must have one entry for each spatial axis of x, as in (3, 3) for images, "
            f"got {kernel_size!r} for x of shape {x.shape}"
        )
    batch = x.shape[:batch_rank]
    y = function(x.reshape(math.prod(batch), *x.shape[batch_rank:]))
    return y.reshape(*batch, *y.shape[1:])
