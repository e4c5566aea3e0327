"""Steps in plain `jnp` that the losses' references share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.rows.logsumexp import tempered


def class_index(logits: jax.Array, axis: int) -> jax.Array:
    shape = [n if i == axis else 1 for i, n in enumerate(logits.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def masked(logits: jax.Array, given: Operands, axis: int) -> jax.Array:
    """The logits with `-inf` for every masked class."""
    x, index = logits, class_index(logits, axis)
    if given.limit is not None:
        x = jnp.where(index < given.limit, x, -jnp.inf)
    if given.class_flags is not None:
        x = jnp.where(given.class_flags.reshape(index.shape), x, -jnp.inf)
    return x if given.flags is None else jnp.where(given.flags, x, -jnp.inf)


def capped(x: jax.Array, cap: jax.Array | None) -> jax.Array:
    """What is not finite goes around `tanh`, whose slope would turn a gradient of 0 into NaN."""
    if cap is None:
        return x
    x = x.astype(cap.dtype)
    finite = jnp.isfinite(x)
    y = cap * jnp.tanh(jnp.where(finite, x, 0) / cap)
    return jnp.where(finite, y, jnp.where(x == jnp.inf, cap, x))


def per_class(values: Any, axis: int) -> Any:
    """Rows' values in a form that broadcasts against their classes. A scalar or None does so."""
    return values if values is None or jnp.ndim(values) == 0 else jnp.expand_dims(values, axis)


def logsumexp(rows: Results, temperature: jax.Array | None) -> jax.Array:
    return tempered(rows["row_max"], temperature) + rows["log_sum"]


def guarded(
    rows: Callable[[Any], Results], weights: jax.Array | None, left_out: Any, of: str = "loss"
) -> Results:
    """`rows(frozen)`, frozen where a row is left out or a weight of 0 hides a result not finite.

    Other rows of weight 0 must not be frozen: their gradient is 0, but it grows with the weight.
    The two calls of `rows` have the same values, so XLA merges them.
    """
    if weights is None:
        return rows(left_out)
    return rows(left_out | ((weights == 0) & ~jnp.isfinite(rows(False)[of])))


def weigh(loss: jax.Array, weights: jax.Array | None, ignored: Any, bad: Any) -> jax.Array:
    """Rows' losses, from their values before weights and labels have had their say."""
    if weights is None:
        return jnp.where(ignored | bad, checks.nan_or_zero(bad, loss.dtype), loss)
    weights = weights.astype(loss.dtype)
    unweighted = weights == 0
    hidden = ignored | bad | (unweighted & ~jnp.isfinite(loss))
    product = jnp.where(hidden, 0, weights) * jnp.where(hidden, 0, loss)
    return product + checks.nan_or_zero(bad & ~unweighted, loss.dtype)
