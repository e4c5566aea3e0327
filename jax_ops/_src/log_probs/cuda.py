"""The call of the log-probability kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core.vmap import fold
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.operands import Results


def log_probs(call: KernelCall) -> Results:
    given, cotangents, real = call.given, call.cotangents, call.real
    rows, classes, _ = call.shape
    picks = rows, given.indices.shape[-1]

    def per_pick(array: jax.Array) -> jax.Array:
        return fold(array, call.vmap_size, picks)

    indices, d_log_probs = per_pick(given.indices), call.absent
    if cotangents:  # The kernel adds up the cotangents of equal picks, which must be neighbours.
        d_log_probs = per_pick(cotangents["log_probs"])
        indices, d_log_probs = lax.sort((indices, d_log_probs), num_keys=1)

    # The picks are read first, since the gradient may overwrite them.
    owned = unmasked = (indices >= 0) & (indices < classes)
    if given.limit is not None:
        limit = jnp.expand_dims(given.limit, range(1, given.indices.ndim))
        unmasked &= indices < per_pick(
            jnp.broadcast_to(limit, (len(limit), *given.indices.shape[1:]))
        )
    picked = jnp.take_along_axis(call.per_logit(given.logits)[..., 0], indices, 1, mode="clip")
    picked = jnp.where(unmasked, picked.astype(real), -jnp.inf)

    backward = [call.absent] * 5
    if cotangents:
        weights = (
            jnp.ones(call.rows, real) if given.weights is None else call.per_row(given.weights)
        )
        to_normaliser = jnp.where(picked == -jnp.inf, 0, d_log_probs).sum(1, keepdims=True)
        d_entropy, d_log_sum = (call.per_row(cotangents[name]) for name in ("entropy", "log_sum"))
        backward = [weights, indices, d_log_probs, d_entropy, d_log_sum - to_normaliser]
    results = call.run(
        "log_probs",
        {"log_probs": None if cotangents else (picks, real)}
        | dict.fromkeys(("entropy", "log_sum", "row_max"), (call.rows, real)),
        call.per_vmap_index(given.limit, np.int32),
        call.scalars("softcap"),
        picked,
        *backward,
        caps=given.softcap is not None,
    )
    if cotangents:
        return results
    return results | {
        "log_probs": jnp.where(owned, results["log_probs"], 0),
        "owned": owned.astype(real),
    }
