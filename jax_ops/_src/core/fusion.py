"""Control over what XLA fuses."""

import jax
from jax import lax


@jax.custom_jvp
def materialize(x: jax.Array) -> jax.Array:
    """`x`, with the same bits for every reader.

    XLA may compute a producer again in each fusion that reads it, and round each copy its own way,
    as with a fused multiply-add. Then `x - max(x)` can be far from 0 at the maximum.
    """

    def behind_a_branch(x: jax.Array) -> jax.Array:
        # On a CPU, XLA may drop a barrier before it fuses. It does not fuse into a conditional.
        return lax.cond(lax.optimization_barrier(True), lambda x: x, lax.neg, x)

    return lax.platform_dependent(x, cpu=behind_a_branch, default=lax.optimization_barrier)


materialize.defjvp(lambda args, tangents: (materialize(args[0]), tangents[0]))
