"""The calls of the divergences' kernels."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.divergence.options import Options
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.operands import Results

NORMALISERS = "row_max", "log_sum", "teacher_row_max", "teacher_log_sum"


def _run(
    call: KernelCall,
    normalisers: jax.Array,
    d_total: jax.Array,
    *,
    sums: int,
    partial: bool,
    reverse: bool = False,
    beta: float = 0.5,
    gradient: bool = True,
) -> Results:
    """The result `found` holds so many `sums` for each row."""
    given = call.given
    return call.run(
        "divergence",
        {"loss": (call.rows, call.real), "found": ((sums, call.rows[0]), call.real)},
        call.per_logit(given.teacher_logits),
        call.scalars("softcap", "teacher_softcap"),
        normalisers,
        call.per_row(given.weights),
        call.per_vmap_index(given.limit, np.int32),
        call.per_vmap_index(given.scale),
        call.per_row(call.cotangents.get("loss")),
        d_total,
        gradient=gradient,
        reverse=reverse,
        beta=np.float64(beta),
        caps=given.softcap is not None or given.teacher_softcap is not None,
        shard=partial,
    )


def kullback_leibler(loss: Options, call: KernelCall) -> Results:
    d_log_sum = call.per_row(call.cotangents.get("log_sum"))
    options = {"partial": loss.partial, "reverse": loss.reverse}
    results = _run(call, call.absent, d_log_sum, sums=4, **options)
    return results | dict(zip(NORMALISERS, results["found"], strict=True))


def jensen_shannon(loss: Options, call: KernelCall) -> Results:
    if not loss.partial:
        found = _run(call, call.absent, call.absent, sums=4, partial=False, gradient=False)["found"]
        return _run(call, found, call.absent, sums=2, partial=False, beta=loss.beta)
    found = jnp.stack([call.per_row(getattr(call.given, name))[:, 0] for name in NORMALISERS])
    # The normaliser is an operand, so its part of the gradient goes there.
    fixed = jnp.zeros(call.rows, call.real)
    results = _run(call, found, fixed, sums=2, partial=True, beta=loss.beta)
    if not call.cotangents:
        return results
    d_loss, pull = call.per_row(call.cotangents["loss"]), results["found"][1][:, None]
    spoilt = 0 * results["loss"]
    hidden = call.given.weights is not None and (call.per_row(call.given.weights) == 0) & jnp.isnan(
        spoilt
    )
    return results | {"d_log_sum": jnp.where(hidden, 0, spoilt - d_loss * pull)}
