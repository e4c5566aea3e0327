"""Cross entropy in plain `jnp`.

Nothing here gathers along the classes, so XLA can fuse each pass and shard that axis.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core.fusion import materialize
from jax_ops._src.core.logsumexp import freeze, log_sum_exp, subtract_max
from jax_ops._src.core.op import Arrays
from jax_ops._src.cross_entropy.operands import Operands, classify_labels

if TYPE_CHECKING:
    from jax_ops._src.cross_entropy.op import Options


def class_index(logits: jax.Array, axis: int) -> jax.Array:
    shape = [n if i == axis else 1 for i, n in enumerate(logits.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def masked_logits(options: Options, given: Operands) -> jax.Array:
    x = given.logits.astype(given.real)
    if given.limit is None:
        return x
    return jnp.where(class_index(x, options.axis) < given.limit, x, -jnp.inf)


def nan_where(flags: Any, dtype: np.dtype) -> jax.Array:
    """NaN or 0. A constant NaN would stop `debug_nans` even if no flag is set."""
    return jnp.sqrt(jnp.where(flags, -1, 0).astype(dtype))


def guarded(
    rows: Callable[[Any], dict[str, jax.Array]], weights: jax.Array | None, left_out: Any
) -> dict[str, jax.Array]:
    """`rows(frozen)`, frozen where a row is left out or a weight of 0 hides a loss not finite.

    Other rows of weight 0 must not be frozen: their gradient is 0, but it grows with the weight.
    The two calls of `rows` have the same values, so XLA merges them.
    """
    if weights is None:
        return rows(left_out)
    return rows(left_out | ((weights == 0) & ~jnp.isfinite(rows(False)["loss"])))


def weigh(loss: jax.Array, weights: jax.Array | None, ignored: Any, bad: Any) -> jax.Array:
    """Rows' losses, from their values before weights and labels have had their say."""
    if weights is None:
        return jnp.where(ignored | bad, nan_where(bad, loss.dtype), loss)
    weights = weights.astype(loss.dtype)
    unweighted = weights == 0
    hidden = ignored | bad | (unweighted & ~jnp.isfinite(loss))
    product = jnp.where(hidden, 0, weights) * jnp.where(hidden, 0, loss)
    return product + nan_where(bad & ~unweighted, loss.dtype)


def z_term(options: Options, row_max: jax.Array, log_sum: jax.Array) -> jax.Array | float:
    if not options.z_loss:
        return 0.0
    empty = row_max == -jnp.inf
    return options.z_loss * jnp.where(empty, jnp.inf, jnp.where(empty, 0, row_max + log_sum) ** 2)


def _unweighted(
    options: Options, given: Operands, x: jax.Array, frozen: Any
) -> dict[str, jax.Array]:
    """The rows' results, from their final logits `x`. The `frozen` rows pass no gradient."""
    axis, real = options.axis, given.real
    frozen = frozen if isinstance(frozen, bool) else jnp.expand_dims(frozen, axis)
    masked, index = x == -jnp.inf, class_index(x, axis)
    shifted, row_max = subtract_max(freeze(x, frozen | masked), axis)
    log_sum = log_sum_exp(shifted, axis)

    if given.indexed:
        target = (index == jnp.expand_dims(given.labels, axis)).astype(real)
    else:
        target = freeze(given.labels.astype(real), frozen)
    if options.smoothing:
        own = jnp.sum(~masked, axis, real) if given.unmasked is None else given.unmasked
        even = options.smoothing / jnp.expand_dims(jnp.maximum(own, 1), axis)
        target = (1 - options.smoothing) * target + jnp.where(masked, 0, even)
    if given.class_weights is not None:
        target *= freeze(given.class_weights.astype(real).reshape(index.shape), frozen)

    # A masked class, or one whose distance from the maximum overflows, is infinitely far.
    far = shifted == -jnp.inf
    endless = lax.stop_gradient(target) * jnp.where(target == 0, 0, jnp.inf)
    distance = jnp.where(far, endless, target * -jnp.where(far, 0, shifted)).sum(axis)
    target_sum, row_max, log_sum = (
        jnp.where(masked, 0, target).sum(axis),
        row_max.squeeze(axis),
        log_sum.squeeze(axis),
    )
    loss = distance + target_sum * log_sum + z_term(options, row_max, log_sum)
    return {"loss": loss, "log_sum": log_sum, "target_sum": target_sum, "row_max": row_max}


def _rows(options: Options, given: Operands) -> dict[str, jax.Array]:
    axis, classes = options.axis, given.logits.shape[options.axis]
    ignored, bad = (
        (False, False) if options.shard else classify_labels(options, given.labels, classes)
    )

    x = masked_logits(options, given._replace(logits=materialize(given.logits)))
    # On a GPU, `argmax` may take any of several NaNs.
    first_nan = jnp.where(jnp.isnan(x), class_index(x, axis), classes).min(axis)
    best = jnp.argmax(x, axis).astype(jnp.int32)
    prediction = jnp.where(first_nan < classes, first_nan, best)
    if options.softcap is not None:
        # The slope at a NaN would turn the zero gradient of a row that does not count into NaN.
        no_gradient = ignored | bad | (given.weights is not None and given.weights == 0)
        no_gradient = (
            no_gradient if isinstance(no_gradient, bool) else jnp.expand_dims(no_gradient, axis)
        )
        capped = options.softcap * jnp.tanh(freeze(x, no_gradient & jnp.isnan(x)) / options.softcap)
        x = jnp.where(x == -jnp.inf, -jnp.inf, materialize(capped))

    unweighted = functools.partial(_unweighted, options, given, x)
    results = guarded(unweighted, given.weights, ignored | bad)
    if not options.shard:
        results["loss"] = weigh(results["loss"], given.weights, ignored, bad)
    return results | {"prediction": prediction}


def with_gradient(options: Options, function: Any, *args: jax.Array, share: Any = 1) -> Arrays:
    """Adds `share` of the last result, the gradient, to a `function` that gives the others."""
    given = options.unpack(args)
    if given.scale is None:
        return function(options, *args)
    logits, *others = given._replace(scale=None).arrays
    fewer = dataclasses.replace(
        options, operands=options.operands[:-1], results=options.results[:-1]
    )

    def total(logits: jax.Array) -> tuple[jax.Array, Arrays]:
        results = function(fewer, logits, *others)
        return results[0].sum() * given.scale * share, results

    gradient, results = jax.grad(total, has_aux=True)(logits)
    return (*results, gradient)


def cross_entropy(options: Options, *args: jax.Array) -> Arrays:
    def rows(options: Options, *args: jax.Array) -> Arrays:
        results = _rows(options, options.unpack(args))
        return tuple(results[name] for name in options.results)

    return with_gradient(options, rows, *args)
