"""The steps of a stable softmax in plain `jnp`, for the references of several ops.

`names` are the mesh axes that the classes are split over, if any.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core.op import Axes


def row_sum(x: jax.Array, axis: Any, names: Axes = ()) -> jax.Array:
    own = x.sum(axis, keepdims=True)
    return lax.psum(own, names) if names else own


def subtract_max(x: jax.Array, axis: Any, names: Axes = ()) -> tuple[jax.Array, jax.Array]:
    """`x` less each row's maximum, and that maximum, which is finite in a row of `-inf`."""
    row_max = lax.stop_gradient(x).max(axis, keepdims=True, initial=jnp.finfo(x.dtype).min)
    row_max = lax.pmax(row_max, names) if names else row_max
    return x - row_max, row_max


def tempered(x: jax.Array, temperature: jax.Array | None) -> jax.Array:
    """`x / temperature`. An infinity passes no gradient to the temperature, which would be NaN."""
    if temperature is None:
        return x
    infinite, rate = jnp.isinf(x), lax.stop_gradient(1 / temperature)
    return jnp.where(infinite, x * rate, jnp.where(infinite, 0, x) / temperature)


def log_sum_exp(shifted: jax.Array, axis: Any, names: Axes = ()) -> jax.Array:
    """`log(sum(exp(shifted)))`, or 0 if all are masked.

    The largest class's 1 stays out of the sum, where it would round the small terms away. It is
    found by `floor`, since on a CPU XLA fuses no comparison into a sum. Counting the maximum's ties
    takes a further pass, which makes `log_softmax` slower than `jax.nn`'s on a CPU.
    """
    # The sums share no term and no constant, since a shared one would go through memory.
    rest = row_sum(jnp.exp(shifted) - (jnp.maximum(jnp.floor(shifted), -1) + 1), axis, names)
    ties = 2 * row_sum(jnp.maximum(jnp.floor(shifted + shifted) + 0.5, 0), axis, names)
    return jnp.log1p(rest + jnp.maximum(ties - 1, 0))


def freeze(x: Any, where: Any) -> Any:
    """Stops the gradient in places. Unlike a product with 0, this also stops a NaN."""
    return x if x is None or where is False else jnp.where(where, lax.stop_gradient(x), x)
