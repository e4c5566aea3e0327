"""The public log-probabilities."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.log_probs.op import Picks
from jax_ops._src.row_loss import arguments, reference
from jax_ops._src.row_loss.op import Source
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.row_loss.reduction import Settings, prepared, replicated
from jax_ops._src.row_loss.stored import Stored
from jax_ops._src.rows.logsumexp import freeze


class LogProbs(NamedTuple):
    """The results of `log_probs`. All are differentiable, and at least float32."""

    log_probs: jax.Array
    """Of the chosen classes, in the shape of the indices."""
    logsumexp: jax.Array
    """Of each row's logits, after the cap and the temperature."""
    entropy: jax.Array
    """Of each row's probabilities."""


def log_probs(
    logits: ArrayLike,
    indices: ArrayLike,
    *,
    ignore_index: int | None = -100,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    axis_name: Hashable = None,
    overwrite_logits: bool = True,
    implementation: Implementation = None,
) -> LogProbs:
    """`log_softmax(logits)` at a few classes of each row, with its entropy, as a policy needs them.

    A masked class has the constant log-probability `-inf`, and adds 0 to the entropy. An index of
    `ignore_index` gives 0 and no gradient, and a row with no other index passes no NaN back,
    whatever it holds. Any other index out of range gives NaN, and its row passes no gradient. The
    keywords are those of `cross_entropy`.

    Args:
      logits: `(..., classes)`.
      indices: `(...)`, or `(..., k)` for several classes of each row.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> found = jax_ops.log_probs(jnp.array([0, 0, -jnp.inf]), jnp.array([1, -100]))
      >>> print(jnp.exp(found.log_probs), jnp.exp(found.entropy))
      [0.5 1. ] 2.0
    """
    logits = arguments.logits("logits", logits)
    return of_source(
        Stored(names=checks.axis_names(axis_name)),
        Operands(logits=logits),
        logits.shape[:-1],
        indices,
        ignore_index=ignore_index,
        softcap=softcap,
        temperature=temperature,
        num_classes=num_classes,
        overwrite_logits=overwrite_logits,
        implementation=implementation,
    )


def of_source(
    source: Source,
    given: Operands,
    examples: tuple[int, ...],
    indices: ArrayLike,
    *,
    ignore_index: int | None,
    num_classes: int | None,
    overwrite_logits: bool = True,
    implementation: Implementation,
    **scalars: ArrayLike | None,
) -> LogProbs:
    """`log_probs`, given whatever makes the logits."""
    indices = checks.indices("indices", indices)
    if examples not in (indices.shape, indices.shape[:-1]):
        raise ValueError(
            f"indices must have shape {examples}, or that and one more axis, got {indices.shape}"
        )
    loss = Picks(
        axis=len(examples),
        implementation=checks.implementation(implementation),
        overwrite=checks.flag("overwrite_logits", overwrite_logits),
    )
    given = given._replace(indices=indices, **arguments.scalars(examples, **scalars))
    settings = Settings(loss, source, arguments.num_classes(num_classes))
    return _evaluate(settings, arguments.ignore_index(ignore_index), given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate(settings: Settings, ignore_index: int | None, given: Operands) -> LogProbs:
    loss, source, given = settings.loss, settings.source, prepared(settings, given)
    several = given.indices.ndim > loss.axis
    indices = given.indices if several else given.indices[..., None]
    indices = sharding.like(indices, source.example(loss, given)[..., None])
    ignored = jnp.zeros_like(indices, bool) if ignore_index is None else indices == ignore_index
    indices = jnp.where(ignored, -1, indices)  # It may be a class.
    bad = ((indices < 0) | (indices >= source.all_classes(loss, given))) & ~ignored
    frozen = bad.any(-1)
    idle = frozen | ignored.all(-1)
    rows = source.rows(loss, given._replace(indices=indices, weights=(~idle).astype(given.real)))

    picks = freeze(rows["log_probs"], frozen[..., None]) + checks.nan_or_zero(bad, given.real)
    temperature = freeze(given.temperature, idle & ~jnp.isfinite(rows["log_sum"]))
    logsumexp, entropy = reference.logsumexp(rows, temperature), rows["entropy"]
    found = picks if several else picks[..., 0], freeze(logsumexp, frozen), freeze(entropy, frozen)
    return replicated(source, LogProbs(*found))
