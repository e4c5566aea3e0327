"""Cross entropy in plain `jnp`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks
from jax_ops._src.core.fusion import materialize
from jax_ops._src.cross_entropy.options import Options
from jax_ops._src.row_loss import reference
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.passes import Logits, alone, masks, summed
from jax_ops._src.rows.logsumexp import freeze, tempered


def _endless(factor: jax.Array) -> jax.Array:
    """`factor * inf` without a gradient, where 0 gives 0."""
    return lax.stop_gradient(factor) * jnp.where(factor == 0, 0, jnp.inf)


def with_z(rows: Results, given: Operands, frozen: Any) -> Results:
    """With the z-loss added to `loss`. In the `frozen` rows it passes no gradient."""
    if given.z_loss is None:
        return rows
    z, empty = freeze(given.z_loss, frozen), rows["row_max"] == -jnp.inf
    own = {
        "row_max": jnp.where(empty, 0, rows["row_max"]),
        "log_sum": freeze(rows["log_sum"], frozen),
    }
    logsumexp = reference.logsumexp(own, freeze(given.temperature, frozen))
    return rows | {"loss": rows["loss"] + jnp.where(empty, _endless(z), z * logsumexp * logsumexp)}


def _distance(target: jax.Array, shifted: jax.Array) -> jax.Array:
    """A masked class, or one whose distance from the maximum overflows, is infinitely far."""
    far = shifted == -jnp.inf
    return jnp.where(far, _endless(target), target * -jnp.where(far, 0, shifted))


def _unweighted(loss: Options, given: Operands, x: jax.Array, frozen: Any) -> Results:
    """The rows' results, from their capped logits `x`. The `frozen` rows pass no gradient."""
    axis, real, still = loss.axis, given.real, reference.per_class(frozen, loss.axis)
    logits = Logits.of(x, axis, real, given.temperature, frozen)
    smoothing, even = freeze(given.label_smoothing, still), None
    if smoothing is not None:
        unmasked = given.unmasked
        if unmasked is None:
            unmasked = summed(lambda own: (own.x != -jnp.inf).astype(real), logits)
        even = smoothing / jnp.expand_dims(jnp.maximum(unmasked, 1), axis)

    def targets(own: Logits) -> jax.Array:
        index = reference.class_index(own.x, axis)
        if given.indexed:
            target = (index == jnp.expand_dims(given.labels, axis)).astype(real)
        else:
            target = freeze(given.labels.astype(real), still)
        if even is not None:
            target = (1 - smoothing) * target + jnp.where(own.x == -jnp.inf, 0, even)
        if given.class_weights is not None:
            target *= freeze(given.class_weights.astype(real).reshape(index.shape), still)
        return target

    label = picked = distance = target_sum = None
    if given.indexed:
        label = jnp.expand_dims(given.labels, axis)
        inside = jnp.clip(label, 0, x.shape[axis] - 1)
        picked = jnp.where(inside == label, logits.at(inside), -jnp.inf)
        if smoothing is None:  # Both sums have one term, so their values need no pass.
            target = (inside == label).astype(real)
            if given.class_weights is not None:
                target *= lax.stop_gradient(given.class_weights).astype(real)[inside]
            distance = _distance(target, logits.shift(picked)).squeeze(axis)
            target_sum = jnp.where(picked == -jnp.inf, 0, target).squeeze(axis)
    else:
        target_sum = alone(x, lambda: (targets(logits) * (1 - masks(x.astype(real)))).sum(axis))
    distance = summed(lambda own: _distance(targets(own), own.shifted), logits, value=distance)
    target_sum = summed(
        lambda own: jnp.where(own.x == -jnp.inf, 0, targets(own)), logits, value=target_sum
    )

    _, log_sum = logits.normaliser() if loss.predicts else logits.normaliser(label, picked)
    rows = {"log_sum": log_sum, "target_sum": target_sum, "row_max": logits.row_max}
    rows["loss"] = tempered(distance, logits.temperature) + target_sum * log_sum
    return with_z(rows, given, frozen)


def cross_entropy(loss: Options, given: Operands) -> Results:
    axis, classes = loss.axis, given.logits.shape[loss.axis]
    ignored, bad = loss.left_out(given, classes)
    x = reference.masked(given.logits, given, axis)
    unweighted = functools.partial(_unweighted, loss, given, reference.capped(x, given.softcap))
    results = reference.guarded(unweighted, given.weights, ignored | bad)
    if not loss.partial:
        results["loss"] = reference.weigh(results["loss"], given.weights, ignored, bad)
    if loss.predicts:
        x = materialize(x).astype(given.real)
        # On a GPU, `argmax` may take any of several NaNs.
        first_nan = jnp.where(jnp.isnan(x), reference.class_index(x, axis), classes).min(axis)
        largest = jnp.argmax(x, axis).astype(jnp.int32)
        results["prediction"] = jnp.where(first_nan < classes, first_nan, largest)
        results["best"] = checks.nan_where(first_nan < classes, lax.stop_gradient(x).max(axis))
    return results
