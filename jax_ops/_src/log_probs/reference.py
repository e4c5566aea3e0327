"""Log-probabilities and entropy in plain `jnp`."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.row_loss import reference
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.passes import LEAST_LOG, Logits, summed, valued
from jax_ops._src.rows.logsumexp import freeze


def _surprise(own: Logits) -> jax.Array:
    exponents = jnp.maximum(own.exponents, LEAST_LOG)
    return -exponents * jnp.exp(exponents)


def log_probs(given: Operands) -> Results:
    axis, classes = given.logits.ndim - 1, given.logits.shape[-1]
    x = reference.capped(reference.masked(given.logits, given, axis), given.softcap)
    inside = jnp.clip(given.indices, 0, classes - 1)
    owned = inside == given.indices

    def rows(frozen: Any) -> Results:
        logits = Logits.of(x, axis, given.real, given.temperature, frozen)
        total, log_sum = logits.normaliser()
        entropy = log_sum + summed(_surprise, logits) / total
        own = logits.tracked
        if inside.shape[-1] == 1:  # This derivative fuses with the others, and a scatter does not.
            formula = jnp.where(reference.class_index(x, axis) == inside, own, 0).sum(axis)[
                ..., None
            ]
        else:
            formula = jnp.take_along_axis(own, inside, axis, mode="promise_in_bounds")
        picked = logits.temper(logits.shift(valued(logits.at(inside), formula)))
        picked = freeze(picked - log_sum[..., None], picked == -jnp.inf)
        return {
            "entropy": entropy,
            "log_sum": log_sum,
            "log_probs": jnp.where(owned, picked, 0),
            "row_max": logits.row_max,
            "owned": owned.astype(given.real),
        }

    return reference.guarded(rows, given.weights, False, of="log_sum")
