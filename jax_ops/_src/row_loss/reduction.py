"""From a loss's checked arguments to its rows' results, and their sum or mean."""

import dataclasses
import functools
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.op import Arrays, Mask
from jax_ops._src.row_loss import origin, reference
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.one_pass import in_one_pass
from jax_ops._src.row_loss.op import Source
from jax_ops._src.row_loss.operands import SCALAR_RANGES, Operands, Results


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked static arguments of a loss."""

    loss: Loss
    source: Source
    num_classes: int | None
    reduction: str = "none"

    @property
    def name(self) -> str:
        return self.source.prefix + self.loss.name


def prepared(settings: Settings, given: Operands) -> Operands:
    """With scalars as arrays, the limit of the classes, and rows' arrays sharded as rows are."""
    loss, source, present = settings.loss, settings.source, given.present
    changes = {
        name: checks.within(present[name], *bounds, given.real)
        for name, bounds in SCALAR_RANGES.items()
        if name in present
    }
    rows, example = source.axes("loss", loss, given), source.example(loss, given)
    if "temperature" in changes and changes["temperature"].ndim:
        each = jnp.broadcast_to(changes["temperature"], example.shape)
        changes["temperature"] = sharding.like(each, example)
    for name in sorted(present.keys() & {"labels", "weights", "flags"}):
        model = example if source.axes(name, loss, given) == rows else given.logits
        changes[name] = sharding.like(present[name], model)
    if settings.num_classes is not None:
        most = source.all_classes(loss, given)
        most = most if isinstance(most, int) else checks.INT32_MAX  # Symbolic, in `jax.export`.
        changes["limit"] = jnp.int32(checks.integer("num_classes", settings.num_classes, 1, most))
    return given._replace(**changes)


def replicated(source: Source, results: Any) -> Any:
    """Shows in the type that all shards of the classes hold the same results."""
    return jax.tree.map(lambda result: sharding.replicated(result, source.names), results)


def _total_weight(settings: Settings, given: Operands, ignored: Any) -> jax.Array:
    """The divisor of the mean. It is known before any logit is read."""
    loss, source, real = settings.loss, settings.source, given.real
    shares = (
        source.example(loss, given) + 1 if given.weights is None else given.weights.astype(real)
    )
    if given.class_weights is not None and given.indexed:
        index = given.from_class(source.first_class(loss, given)).labels
        table = sharding.like(given.class_weights.astype(real), None)
        # `checkify` reports an index out of range, even one that is to be filled.
        inside = jnp.clip(index, 0, source.classes(loss, given) - 1)
        looked_up = table.at[inside].get(out_sharding=sharding.of(index))
        looked_up = jnp.where(inside == index, looked_up, 0)
        shares *= lax.psum(looked_up, source.names) if source.names else looked_up
    return jnp.where(ignored, 0, shares).sum()


def _evaluate(settings: Settings, given: Operands) -> tuple[tuple[jax.Array, Results], Arrays]:
    """The loss and its statistics, and the gradients that it is asked for."""
    loss, source, given = settings.loss, settings.source, prepared(settings, given)
    ignored, bad = loss.left_out(given, source.all_classes(loss, given))
    total_weight = _total_weight(settings, given, ignored)
    scale = jnp.ones_like(total_weight) if given.scale is None else given.scale
    empty: Any = False
    if settings.reduction == "mean":
        empty = total_weight == 0
        scale = jnp.where(empty, 0, scale / jnp.where(empty, 1, total_weight))

    rows = source.rows(loss, given._replace(scale=scale if loss.gradients else None))
    value, stats = rows["loss"], {}
    if settings.reduction != "none":
        value = jnp.where(empty, 0, jnp.where(bad, 0, value).sum()) * scale
    elif given.scale is not None:
        value = jnp.where(bad, 0, value) * scale
    if settings.reduction != "none" or given.scale is not None:
        # The NaN of a bad label is added last. It would reach the scale's gradient, and every
        # weight's through the divisor.
        bad = bad if given.weights is None else bad & (given.weights != 0)
        value += checks.nan_or_zero(jnp.any(bad) if value.ndim == 0 else bad, value.dtype)
    if "prediction" in rows:
        stats = {
            "logsumexp": reference.logsumexp(rows, given.temperature),
            "prediction": rows["prediction"],
            "total_weight": total_weight,
        }
    gradients = [sharding.like(rows[f"d_{n}"], getattr(given, n)) for n in loss.gradients]
    return replicated(source, (value, lax.stop_gradient(stats))), gradients


@functools.partial(jax.jit, static_argnums=0)
def reduced(settings: Settings, given: Operands) -> tuple[jax.Array, Results]:
    """The loss after its `reduction`, and its statistics if it has any."""
    value, stats = _reduced(settings, given)
    return origin.mark(value, settings, given), stats


def _reduced(settings: Settings, given: Operands) -> tuple[jax.Array, Results]:
    loss, source = settings.loss, settings.source
    if settings.reduction == "none" or source.is_split(loss, given) or source.underflows(given):
        return _evaluate(settings, given)[0]
    names = tuple(name for name in source.parameters if name in given.present)

    def both(wanted: Mask, arrays: Arrays, others: Operands) -> tuple:
        asking = dataclasses.replace(loss, gradients=tuple(compress(names, wanted)))
        whole = others._replace(**dict(zip(names, arrays, strict=True)))
        return _evaluate(dataclasses.replace(settings, loss=asking), whole)

    def value(arrays: Arrays, others: Operands) -> tuple:
        return both((), arrays, others)[0]

    function = in_one_pass(value, both)
    return function(tuple(getattr(given, n) for n in names), given._replace(**dict.fromkeys(names)))
