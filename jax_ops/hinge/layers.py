"""What the NNX and the Linen hinge layers share. This module does not import Flax."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core import checks
from jax_ops.hinge.ops import hinge_conv


def window_of(kernel_size: int | Sequence[int]) -> tuple[int, ...]:
    """As in Flax's convolutions, an int is a window of one axis."""
    return tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,)


def prepare(
    x: ArrayLike, in_features: int, dtype: DTypeLike | None, *parameters: jax.Array
) -> jax.Array:
    """Casts the input to the layer's dtype. Parameters keep theirs: thresholds are not rounded."""
    x = checks.array("x", x)
    if x.shape[-1:] != (in_features,):
        raise ValueError(f"x must have {in_features} features on its last axis, got {x.shape}")
    return x.astype(dtype or jnp.result_type(x, *parameters))


def convolve(
    x: jax.Array,
    thresholds: jax.Array,
    ordinals: jax.Array,
    weights: jax.Array,
    kernel_size: int | Sequence[int],
    **options: Any,
) -> jax.Array:
    """`hinge_conv` with any number of batch axes, as Flax's convolutions take."""
    window = window_of(kernel_size)
    batch_rank = x.ndim - len(window) - 1
    # An int on an image is far more likely a mistake than a 1-D window with two batch axes.
    if batch_rank < 0 or (batch_rank > 1 and not isinstance(kernel_size, Sequence)):
        raise ValueError(
            f"kernel_size must have one entry for each spatial axis of x, as in (3, 3) for images, "
            f"got {kernel_size!r} for x of shape {x.shape}"
        )
    batch = x.shape[:batch_rank]
    x = x.reshape(math.prod(batch), *x.shape[batch_rank:])
    y = hinge_conv(x, thresholds, ordinals, weights, window, **options)
    return y.reshape(*batch, *y.shape[1:])
