"""Control over what XLA fuses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def on_materialized(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(materialize(x))`, of the shape of `x`, without the copy that a CPU would make."""

    def behind_a_branch(x: jax.Array) -> jax.Array:
        # On a CPU, XLA may drop a barrier before it fuses. It does not fuse into a conditional.
        dtype = jax.eval_shape(function, x).dtype
        return lax.cond(lax.optimization_barrier(True), function, lambda x: (-x).astype(dtype), x)

    return lax.platform_dependent(
        x, cpu=behind_a_branch, default=lambda x: function(lax.optimization_barrier(x))
    )


@jax.custom_jvp
def materialize(x: jax.Array) -> jax.Array:
    """`x`, with the same bits for every reader.

    XLA may compute a producer again in each fusion that reads it, and round each copy its own way,
    as with a fused multiply-add. Then `x - max(x)` can be far from 0 at the maximum.
    """
    return on_materialized(lambda x: x, x)


materialize.defjvp(lambda args, tangents: (materialize(args[0]), tangents[0]))


def in_order(x: jax.Array) -> jax.Array:
    """`x`, in memory and in row-major order, so that no reader gets a fused transposition."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in that dtype, in which it also goes through memory.

    If a reader widens it again, XLA drops both casts and stores the wide array. A step in the
    narrow type keeps them apart, and costs a loop nothing.
    """
    return x if x.dtype == dtype else -(-x).astype(dtype)


def end_fusion(sums: jax.Array) -> jax.Array:
    """`sums`, rounded to the precision that they have.

    On a CPU, XLA gives a sum to a library, with as much of what follows as the library knows. If
    that stops halfway, as at a `where`, a whole array goes through memory. It knows no rounding.
    """
    limits = jnp.finfo(sums.dtype)
    return lax.reduce_precision(sums, limits.nexp, limits.nmant)
