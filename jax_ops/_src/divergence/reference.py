"""The divergences in plain `jnp`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.divergence.options import Options
from jax_ops._src.row_loss import reference
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.passes import LEAST_LOG, Logits, alone, floored, masks, summed, valued
from jax_ops._src.rows.logsumexp import freeze, tempered


def settled(total: jax.Array, infinite: Any, log_sums: jax.Array) -> jax.Array:
    """A row's loss. If infinite it passes no gradient, and a NaN on either side fills all of it."""
    # The terms of nearly equal rows cancel and leave only their rounding, but their slope is sound.
    total = valued(jnp.where(total < 0, 0, total), total)
    total *= 1 + 0 * lax.stop_gradient(log_sums)
    return jnp.where(infinite & ~jnp.isnan(log_sums), jnp.inf, total)


def _weighted(loss: Options, given: Operands, rows: Callable[..., Results]) -> Results:
    """`rows(the student's capped logits, the teacher's, frozen)`, with the weights applied."""
    student, teacher = (
        reference.capped(reference.masked(own.logits, given, loss.axis), own.softcap)
        for own in (given, given.teacher())
    )
    results = reference.guarded(lambda frozen: rows(student, teacher, frozen), given.weights, False)
    if loss.partial:
        return results
    return {"loss": reference.weigh(results["loss"], given.weights, False, False)}


def _gaps(a: Logits, b: Logits) -> tuple[jax.Array, jax.Array]:
    """The sum of a's terms times their gaps to b, and whether b alone masks a class."""
    infinite = alone(a.x, lambda: (masks(b.shifted) - masks(a.shifted)).max(a.axis)) > 0
    value = alone(
        a.x, lambda: (jnp.exp(a.exponents) * (floored(a.shifted) - floored(b.shifted))).sum(a.axis)
    )
    # In a derivative the lowest number would overflow, and meet a term of 0.
    one, other = a.for_derivatives(), b.for_derivatives()
    none = (one.shifted == -jnp.inf) | (other.shifted == -jnp.inf)
    gaps = jnp.where(none, 0, one.shifted) - jnp.where(none, 0, other.shifted)
    formula = (jnp.exp(one.exponents) * gaps).sum(a.axis)
    return valued(jnp.where(infinite, 0, value), formula), infinite


def kullback_leibler(loss: Options, given: Operands) -> Results:
    def side(x: jax.Array, frozen: Any) -> tuple[Logits, jax.Array, jax.Array]:
        logits = Logits.of(x, loss.axis, given.real, given.temperature, frozen)
        return logits, *logits.normaliser()

    def rows(student: jax.Array, teacher: jax.Array, frozen: Any) -> Results:
        own, teachers = side(student, frozen), side(teacher, frozen)
        (a, a_total, a_log_sum), (b, _, b_log_sum) = (
            (own, teachers) if loss.reverse else (teachers, own)
        )
        gaps, infinite = _gaps(a, b)
        total = tempered(gaps / a_total, a.temperature) + (b_log_sum - a_log_sum)
        log_sums = a_log_sum + b_log_sum
        total = jnp.where((a.row_max == -jnp.inf) & ~jnp.isnan(log_sums), 0, total)
        return {
            "loss": settled(total, infinite, log_sums),
            "row_max": own[0].row_max,
            "log_sum": own[2],
            "teacher_row_max": teachers[0].row_max,
            "teacher_log_sum": teachers[2],
        }

    return _weighted(loss, given, rows)


def jensen_shannon(loss: Options, given: Operands) -> Results:
    # The smaller part is rounded first, so that it keeps its digits and the two add up to 1.
    smaller = given.real.type(min(loss.beta, 1 - loss.beta))
    beta, rest = (smaller, 1 - smaller) if loss.beta < 0.5 else (1 - smaller, smaller)

    def side(x: jax.Array, row_max: Any, log_sum: Any, frozen: Any) -> tuple[Logits, jax.Array]:
        logits = Logits.of(x, loss.axis, given.real, given.temperature, frozen, row_max)
        return logits, logits.normaliser()[1] if row_max is None else freeze(log_sum, frozen)

    def rows(student: jax.Array, teacher: jax.Array, frozen: Any) -> Results:
        q, q_log_sum = side(student, given.row_max, given.log_sum, frozen)
        p, p_log_sum = side(teacher, given.teacher_row_max, given.teacher_log_sum, frozen)

        def terms(q: Logits, p: Logits) -> jax.Array:
            logs = q.exponents - q_log_sum[..., None], p.exponents - p_log_sum[..., None]
            log_q, log_p = (jnp.where(log < LEAST_LOG, LEAST_LOG, log) for log in logs)
            # Relative to the larger probability, equal ones give 0 and small ones stay finite.
            high = lax.stop_gradient(jnp.maximum(log_q, log_p))
            own, teachers = log_q - high, log_p - high
            log_m = jnp.log(rest * jnp.exp(own) + beta * jnp.exp(teachers))
            return rest * jnp.exp(log_q) * (own - log_m) + beta * jnp.exp(log_p) * (
                teachers - log_m
            )

        return {"loss": settled(summed(terms, q, p), False, q_log_sum + p_log_sum)}

    return _weighted(loss, given, rows)
