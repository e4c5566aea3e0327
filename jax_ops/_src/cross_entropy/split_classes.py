"""Cross entropy whose classes are split over devices, which exchange a few numbers for each row."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks
from jax_ops._src.core.logsumexp import freeze
from jax_ops._src.cross_entropy import reference
from jax_ops._src.cross_entropy.operands import STATS, Operands, classify_labels

if TYPE_CHECKING:
    from jax_ops._src.cross_entropy.op import Options


def _combine(
    options: Options, shard: dict[str, jax.Array], names: Any, frozen: Any
) -> dict[str, jax.Array]:
    """Whole rows' results before weights, from each shard's. The `frozen` rows pass no gradient."""
    own_loss, own_log_sum, own_target_sum = (freeze(shard[name], frozen) for name in STATS[:3])
    own_max = lax.stop_gradient(shard["row_max"])
    row_max, empty = lax.pmax(own_max, names), own_max == -jnp.inf
    # The shard's logsumexp, less the row's maximum.
    above = jnp.where(empty, -jnp.inf, (own_max - jnp.where(empty, 0, row_max)) + own_log_sum)
    # The largest class's 1 stays out of the sum, where it would round the small terms away.
    leads = (own_max == row_max) & ~empty
    power = jnp.where(leads, jnp.expm1(above), jnp.exp(above))
    rest, leaders = lax.psum((power, leads.astype(power.dtype)), names)
    log_sum = jnp.log1p(rest + jnp.maximum(leaders - 1, 0))
    # A shard measured its classes from its own logsumexp. The whole row's is this much higher.
    rise = jnp.where(empty, 0, log_sum - above)
    rise = jnp.where((own_target_sum == 0) & (rise == jnp.inf), 0, rise)
    loss, target_sum = lax.psum((own_loss + own_target_sum * rise, own_target_sum), names)
    loss += reference.z_term(options, row_max, log_sum)
    return {"loss": loss, "log_sum": log_sum, "target_sum": target_sum, "row_max": row_max}


def run(
    on_shard: Callable[..., dict[str, jax.Array]], options: Options, given: Operands, names: Any
) -> dict[str, jax.Array]:
    """Whole rows' results. `on_shard(options, operands)` gives those of this device's classes."""
    axis, classes, real = options.axis, given.logits.shape[options.axis], given.real
    everywhere = classes * lax.psum(1, names)
    checks.integer("the number of classes of logits on all devices", everywhere, 1)
    first = lax.axis_index(names) * classes
    ignored, bad = classify_labels(options, given.labels, everywhere)
    no_gradient = ignored | bad | (given.weights is not None and given.weights == 0)
    own = given._replace(
        labels=jnp.maximum(given.labels, -1) - first if given.indexed else given.labels,
        weights=None if no_gradient is False else jnp.where(no_gradient, 0, 1).astype(real),
        limit=None if given.limit is None else given.limit - first,
    )
    if options.smoothing:
        unmasked = jnp.sum(reference.masked_logits(options, own) != -jnp.inf, axis, real)
        own = own._replace(unmasked=lax.psum(unmasked, names))
    wanted = STATS if "prediction" in options.results else STATS[:-1]
    shard = on_shard(dataclasses.replace(options, z_loss=0.0, results=wanted, shard=True), own)

    combined = functools.partial(_combine, options, shard, names)
    results = reference.guarded(combined, given.weights, ignored | bad)
    results["loss"] = reference.weigh(results["loss"], given.weights, ignored, bad)
    if "prediction" in wanted:
        index = shard["prediction"]
        best = jnp.take_along_axis(given.logits, jnp.expand_dims(index, axis), axis).squeeze(axis)
        best = lax.stop_gradient(best).astype(real)
        if own.limit is not None:
            best = jnp.where(index < own.limit, best, -jnp.inf)
        spoilt = lax.pmax(jnp.isnan(best).astype(jnp.int32), names) > 0
        wins = jnp.where(spoilt, jnp.isnan(best), best == lax.pmax(best, names))
        results["prediction"] = lax.pmin(jnp.where(wins, first + index, checks.INT32_MAX), names)
    return results
