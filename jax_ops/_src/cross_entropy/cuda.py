"""The call of the cross-entropy kernel."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.cross_entropy.options import Options
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.operands import Results

NO_INDEX = 2**32  # No label has this value.


def _best(call: KernelCall, results: Results) -> jax.Array:
    """The prediction's logit. That class is masked only if all are."""
    logits = call.per_logit(call.given.logits)
    best = jnp.take_along_axis(logits, results["prediction"][:, None], 1, mode="clip")[:, 0]
    empty = (results["row_max"] == -jnp.inf) & ~jnp.isnan(results["log_sum"])
    return jnp.where(empty, -jnp.inf, best.astype(call.real))


def cross_entropy(loss: Options, call: KernelCall) -> Results:
    given, cotangents, real = call.given, call.cotangents, call.real
    if given.indexed:
        labels = call.per_row(given.labels, np.int32)
    else:
        labels = call.per_logit(given.labels, None if given.labels.dtype == call.dtype else real)
    weights = call.per_row(given.weights)
    d_loss, d_log_sum = (call.per_row(cotangents.get(name)) for name in ("loss", "log_sum"))
    if loss.partial and cotangents and given.weights is not None:
        # The kernel skips rows of weight 0, which have cotangents in a derivative by that weight.
        weights = ((weights != 0) | (d_loss != 0) | (d_log_sum != 0)).astype(real)

    scalars = given.label_smoothing, given.temperature, given.softcap
    smooths, tempers, caps = (scalar is not None for scalar in scalars)
    has_scalars = smooths or tempers or caps or given.z_loss is not None
    stats = (call.rows, real) if "row_max" in call.wanted else None
    results = call.run(
        "cross_entropy",
        {
            "loss": (call.rows, real) if "loss" in call.wanted else None,
            "log_sum": stats,
            "target_sum": stats,
            "row_max": stats,
            "prediction": (call.rows, np.int32) if "prediction" in call.wanted else None,
        },
        labels,
        weights,
        call.per_vmap_index(given.class_weights),
        call.per_vmap_index(given.limit, np.int32),
        call.per_vmap_index(given.class_flags, bool),
        call.per_logit(given.flags, bool),
        call.scalars("softcap", "label_smoothing", "z_loss") if has_scalars else call.absent,
        call.per_row(given.unmasked),
        call.per_vmap_index(given.scale),
        d_loss,
        d_log_sum,
        ignore_index=np.int64(NO_INDEX if loss.ignore_index is None else loss.ignore_index),
        smooths=smooths,
        tempers=tempers,
        caps=caps,
        shard=loss.partial,
    )
    return results | {"best": _best(call, results)} if "best" in call.wanted else results
