"""Each row's cross entropy as an op, also when the classes are split over devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._core import checks, dispatch
from jax_ops._core.op import Arrays, Axes, Op, Spread, numbered
from jax_ops.losses import kernels, lowering
from jax_ops.losses.options import STATS, Loss, Operands

CLASS = "class"


def operand_axes(options: Loss, given: Operands) -> dict[str, Axes]:
    """The axes of every operand and result."""
    rows = numbered("row", given.logits.ndim - 1)
    full = (*rows[: options.axis], CLASS, *rows[options.axis :])
    return dict.fromkeys(("weights", "unmasked", *STATS), rows) | {
        "logits": full,
        "gradient": full,
        "labels": rows if given.indexed else full,
        "class_weights": (CLASS,),
        "limit": (),
        "scale": (),
    }


def run(options: Loss, given: Operands, implementation: str | None) -> dict[str, jax.Array]:
    """The results that `options` lists."""
    options = dataclasses.replace(options, operands=given.names)
    axes, both = operand_axes(options, given), given.scale is not None
    # To combine shards takes the gradients of `log_sum` and `mass`.
    differentiable = len(options.results) if both else 3 if options.shard else 1
    op = Op(
        name="cross_entropy",
        options=options,
        ins=tuple(axes[name] for name in options.operands),
        outs=tuple(axes[name] for name in options.results),
        split=axes["loss"],
        batch=None,
        lowering=lowering.cross_entropy,
        forward=kernels.cross_entropy,
        backward=_shard_backward if options.shard else kernels.cross_entropy_backward,
        on_kernel=tuple(name == "logits" and not both for name in options.operands),
        auxiliary=len(options.results) - differentiable,
        spread=None if options.shard else Spread(CLASS, _spread),
        local=options.shard,
    )
    return dict(zip(options.results, dispatch.run(op, implementation, *given.arrays), strict=True))


def _shard_backward(options: Loss, wanted: Sequence[int | None], *args: jax.Array) -> Arrays:
    """The kernel skips rows of weight 0, which have cotangents in a derivative by that weight."""
    count = len(options.operands)
    given, cotangents = options.unpack(args[:count]), args[count:]
    if given.weights is not None:
        needed = (given.weights != 0) | (cotangents[0] != 0) | (cotangents[1] != 0)
        given = given._replace(weights=needed.astype(given.weights.dtype))
    return kernels.cross_entropy_backward(options, wanted, *given.arrays, *cotangents)


def _spread(options: Loss, implementation: str | None, names: Axes, *args: jax.Array) -> Arrays:
    def function(options: Loss, *args: jax.Array) -> Arrays:
        results = across(options, options.unpack(args), implementation, names)
        return tuple(results[name] for name in options.results)

    # Unless types mark the loss as replicated, each device's gradient counts it once.
    share = 1 if jax.typeof(args[0]).mat.varying else 1 / lax.psum(1, names)
    return lowering.with_gradient(options, function, *args, share=share)


def _combine(
    options: Loss, shard: dict[str, jax.Array], names: Any, frozen: Any
) -> dict[str, jax.Array]:
    """Whole rows' results before weights, from each shard's. The `frozen` rows pass no gradient."""
    own_loss, own_log_sum, own_mass = (lowering.freeze(shard[name], frozen) for name in STATS[:3])
    own_top = lax.stop_gradient(shard["top"])
    top, empty = lax.pmax(own_top, names), own_top == -jnp.inf
    # The shard's logsumexp, less the row's top.
    above = jnp.where(empty, -jnp.inf, (own_top - jnp.where(empty, 0, top)) + own_log_sum)
    # The top class's 1 stays out of the sum, where it would round the small terms away.
    leads = (own_top == top) & ~empty
    power = jnp.where(leads, jnp.expm1(above), jnp.exp(above))
    rest, leaders = lax.psum((power, leads.astype(power.dtype)), names)
    log_sum = jnp.log1p(rest + jnp.maximum(leaders - 1, 0))
    # A shard measured its classes from its own logsumexp. The whole row's is this much higher.
    rise = jnp.where(empty, 0, log_sum - above)
    rise = jnp.where((own_mass == 0) & (rise == jnp.inf), 0, rise)
    loss, mass = lax.psum((own_loss + own_mass * rise, own_mass), names)
    loss += lowering.z_term(options, top, log_sum)
    return {"loss": loss, "log_sum": log_sum, "mass": mass, "top": top}


def across(
    options: Loss, given: Operands, implementation: str | None, names: Any
) -> dict[str, jax.Array]:
    """`run` on one shard of the classes. The devices exchange a few numbers for each row."""
    axis, classes, real = options.axis, given.logits.shape[options.axis], given.real
    everywhere = classes * lax.psum(1, names)
    checks.integer("the number of classes of logits on all devices", everywhere, 1)
    first = lax.axis_index(names) * classes
    ignored, bad = lowering.judge(options, given.labels, everywhere)
    dead = ignored | bad | (given.weights is not None and given.weights == 0)
    own = given._replace(
        labels=jnp.maximum(given.labels, -1) - first if given.indexed else given.labels,
        weights=None if dead is False else jnp.where(dead, 0, 1).astype(real),
        limit=None if given.limit is None else given.limit - first,
    )
    if options.smoothing:
        unmasked = jnp.sum(lowering.masked_logits(options, own) != -jnp.inf, axis, real)
        own = own._replace(unmasked=lax.psum(unmasked, names))
    wanted = STATS if "prediction" in options.results else STATS[:-1]
    shard = run(
        dataclasses.replace(options, z_loss=0.0, results=wanted, shard=True), own, implementation
    )

    combined = functools.partial(_combine, options, shard, names)
    results = lowering.guarded(combined, given.weights, ignored | bad)
    results["loss"] = lowering.weigh(results["loss"], given.weights, ignored, bad)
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
