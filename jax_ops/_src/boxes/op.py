"""Non-maximum suppression as an op, and the form in which both implementations take its arrays."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.boxes import cuda, reference
from jax_ops._src.boxes.options import Options
from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Op, numbered

MAX_BOXES = 2**30  # Indices are int32, and need room to count past the last box.


def _words(classes: jax.Array) -> jax.Array:
    if classes.dtype.itemsize == 8:
        return lax.bitcast_convert_type(classes, jnp.int32)
    return classes.astype(jnp.int32)[..., None]


@functools.partial(jax.jit, static_argnums=(0, 1))
def nms(
    options: Options,
    implementation: Implementation,
    boxes: jax.Array,
    scores: jax.Array,
    iou_threshold: jax.Array,
    score_threshold: jax.Array | None,
    classes: jax.Array | None,
    valid: jax.Array | None,
) -> jax.Array:
    boxes, scores = (lax.stop_gradient(a).astype(checks.compute_dtype(a)) for a in (boxes, scores))
    candidate = sharding.like(jnp.isfinite(boxes).all(-1), scores)
    candidate &= scores > (
        -jnp.inf if score_threshold is None else score_threshold.astype(scores.dtype)
    )
    if valid is not None:
        candidate &= sharding.like(valid, scores)
    images = numbered("image", scores.ndim - 1)
    op = Op(
        name="nms",
        options=options,
        ins=((*images, "box", "corner"), (*images, "box"), images)
        + (() if classes is None else ((*images, "box", "word"),)),
        outs=((*images, "kept"),),
        independent=images,
        batch=images[0] if images else None,
        reference=reference.nms,
        forward=cuda.forward,
    )
    return dispatch.run(
        op,
        implementation,
        boxes,
        jnp.where(candidate, scores, -jnp.inf),
        jnp.broadcast_to(lax.stop_gradient(iou_threshold).astype(boxes.dtype), scores.shape[:-1]),
        *(() if classes is None else (_words(classes),)),
    )[0]
