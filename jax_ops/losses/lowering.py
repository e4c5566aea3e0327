"""Softmax and cross entropy in plain `jnp`.

Nothing here gathers along the classes, so XLA can fuse each pass and shard that axis. The softmax
functions also take the mesh axes that the classes are split over.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._core import checks
from jax_ops._core.fusion import materialize
from jax_ops._core.op import Arrays, Axes
from jax_ops.losses.options import Loss, Operands, Softmax


def _sum(x: jax.Array, axis: Any, names: Axes = ()) -> jax.Array:
    own = x.sum(axis, keepdims=True)
    return lax.psum(own, names) if names else own


def _shifted(x: jax.Array, axis: Any, names: Axes = ()) -> tuple[jax.Array, jax.Array]:
    """`x` less each row's top, and that top."""
    top = lax.stop_gradient(x).max(axis, keepdims=True)
    top = lax.pmax(top, names) if names else top
    return x - jnp.where(top == -jnp.inf, 0, top), top


def _log_sum(shifted: jax.Array, axis: Any, names: Axes = ()) -> jax.Array:
    """`log(sum(exp(shifted)))`, or 0 if all are masked.

    The top class's 1 stays out of the sum, where it would round the small terms away.
    """
    tops = (shifted == 0).astype(shifted.dtype)
    ties = jnp.maximum(_sum(tops, axis, names) - 1, 0)
    return jnp.log1p(_sum(jnp.exp(shifted) - tops, axis, names) + ties)


def softmax(options: Softmax, x: jax.Array, names: Axes = ()) -> tuple[jax.Array]:
    wide = materialize(x).astype(checks.compute_dtype(x))
    masked = wide == -jnp.inf
    shifted, _ = _shifted(freeze(wide, masked), options.axes, names)
    if options.log:
        y = freeze(shifted - _log_sum(shifted, options.axes, names), masked)
    else:
        powers = jnp.exp(shifted)
        total = _sum(powers, options.axes, names)
        y = powers / jnp.where(total == 0, 1, total)
    return (y.astype(x.dtype),)


def softmax_tangent(
    options: Softmax, y: jax.Array, tangent: jax.Array, names: Axes = ()
) -> tuple[jax.Array]:
    """The Jacobian of softmax is symmetric, so this is its pullback too."""
    wide = y.astype(checks.compute_dtype(y))
    tangent = jnp.where(wide == 0, 0, tangent.astype(wide.dtype))
    change = jnp.where(wide == 0, 0, tangent - _sum(wide * tangent, options.axes, names))
    return ((wide * change).astype(y.dtype),)


def freeze(x: jax.Array, where: Any) -> jax.Array:
    """Stops the gradient in places. Unlike a product with 0, this also stops a NaN."""
    return jnp.where(where, lax.stop_gradient(x), x)


def class_index(logits: jax.Array, axis: int) -> jax.Array:
    shape = [n if i == axis else 1 for i, n in enumerate(logits.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def masked_logits(options: Loss, given: Operands) -> jax.Array:
    x = given.logits.astype(given.real)
    if given.limit is None:
        return x
    return jnp.where(class_index(x, options.axis) < given.limit, x, -jnp.inf)


def judge(options: Loss, labels: jax.Array, classes: int) -> tuple[Any, Any]:
    """Which rows are ignored, and which have a label out of range. Either may be a plain False."""
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        return False, False
    ignored = False if options.ignore_index is None else labels == options.ignore_index
    return ignored, ((labels < 0) | (labels >= classes)) & jnp.logical_not(ignored)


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


def z_term(options: Loss, top: jax.Array, log_sum: jax.Array) -> jax.Array | float:
    if not options.z_loss:
        return 0.0
    empty = top == -jnp.inf
    return options.z_loss * jnp.where(empty, jnp.inf, jnp.where(empty, 0, top + log_sum) ** 2)


def _unweighted(options: Loss, given: Operands, x: jax.Array, frozen: Any) -> dict[str, jax.Array]:
    """The rows' results, from their final logits `x`. The `frozen` rows pass no gradient."""
    axis, real = options.axis, given.real
    frozen = frozen if isinstance(frozen, bool) else jnp.expand_dims(frozen, axis)
    masked, index = x == -jnp.inf, class_index(x, axis)
    shifted, top = _shifted(freeze(x, frozen | masked), axis)
    log_sum = _log_sum(shifted, axis)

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

    # A masked class, or one whose distance from the top overflows, is infinitely far.
    far = shifted == -jnp.inf
    endless = lax.stop_gradient(target) * jnp.where(target == 0, 0, jnp.inf)
    gap = jnp.where(far, endless, target * -jnp.where(far, 0, shifted)).sum(axis)
    mass, top, log_sum = (
        jnp.where(masked, 0, target).sum(axis),
        top.squeeze(axis),
        log_sum.squeeze(axis),
    )
    loss = gap + mass * log_sum + z_term(options, top, log_sum)
    return {"loss": loss, "log_sum": log_sum, "mass": mass, "top": top}


def _rows(options: Loss, given: Operands) -> dict[str, jax.Array]:
    axis, classes = options.axis, given.logits.shape[options.axis]
    ignored, bad = (False, False) if options.shard else judge(options, given.labels, classes)

    x = masked_logits(options, given._replace(logits=materialize(given.logits)))
    # On a GPU, `argmax` may take any of several NaNs.
    first_nan = jnp.where(jnp.isnan(x), class_index(x, axis), classes).min(axis)
    best = jnp.argmax(x, axis).astype(jnp.int32)
    prediction = jnp.where(first_nan < classes, first_nan, best)
    if options.softcap is not None:
        # The slope at a NaN would turn the zero gradient of a row that does not count into NaN.
        dead = ignored | bad | (given.weights is not None and given.weights == 0)
        dead = dead if isinstance(dead, bool) else jnp.expand_dims(dead, axis)
        capped = options.softcap * jnp.tanh(freeze(x, dead & jnp.isnan(x)) / options.softcap)
        x = jnp.where(x == -jnp.inf, -jnp.inf, materialize(capped))

    unweighted = functools.partial(_unweighted, options, given, x)
    results = guarded(unweighted, given.weights, ignored | bad)
    if not options.shard:
        results["loss"] = weigh(results["loss"], given.weights, ignored, bad)
    return results | {"prediction": prediction}


def with_gradient(options: Loss, function: Any, *args: jax.Array, share: Any = 1) -> Arrays:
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


def cross_entropy(options: Loss, *args: jax.Array) -> Arrays:
    def rows(options: Loss, *args: jax.Array) -> Arrays:
        results = _rows(options, options.unpack(args))
        return tuple(results[name] for name in options.results)

    return with_gradient(options, rows, *args)
