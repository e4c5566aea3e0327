"""The public ops on boxes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.boxes import op, overlap
from jax_ops._src.boxes.options import Options
from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation


class KeptBoxes(NamedTuple):
    """The result of `nms`.

    Attributes:
      indices: `(..., max_output)`, int32: the kept boxes by falling score, and then -1.
      valid: Of the same shape: False where `indices` is -1.
    """

    indices: jax.Array
    valid: jax.Array


# So that an exported function may return one.
jax.export.register_namedtuple_serialization(KeptBoxes, serialized_name="jax_ops.KeptBoxes")


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    max_output: int,
    *,
    iou_threshold: ArrayLike = 0.5,
    score_threshold: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    implementation: Implementation = None,
) -> KeptBoxes:
    """Greedy non-maximum suppression, as in `torchvision.ops`, with results of a fixed size.

    Boxes are visited by falling score, and the lower index goes first in a tie. One is kept unless
    its IoU with a kept box of its class is above `iou_threshold`. A box that is not finite, or
    whose score is NaN or `-inf`, is never kept and suppresses nothing. No gradient passes.

    Args:
      boxes: `(..., R, 4)`: `x1, y1, x2, y2`. Their arithmetic is at least float32.
      scores: `(..., R)`.
      max_output: The length of the results, which may exceed `R`.
      iou_threshold: A scalar, which may be traced.
      score_threshold: The same. A box whose score is not above it takes no part.
      classes: Integers `(..., R)`. Boxes of different classes do not suppress each other.
      valid: `(..., R)`. False marks padding, which takes no part whatever it holds.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The `indices` of the first `max_output` kept boxes, and which of them are `valid`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> boxes = jnp.array([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]])
      >>> kept = jax_ops.nms(boxes, jnp.array([0.8, 0.9, 0.7]), 3)
      >>> print(kept.indices, kept.valid)
      [ 1  2 -1] [ True  True False]
    """
    boxes, scores = _check_boxes("boxes", boxes, "R"), checks.floating("scores", scores)
    checks.size("the number of boxes", boxes.shape[-2], 0, op.MAX_BOXES)
    labels = None if classes is None else checks.array("classes", classes)
    if labels is not None and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"classes must have an integer dtype, got {labels.dtype}")
    flags = None if valid is None else checks.array("valid", valid)
    if flags is not None and flags.dtype != bool:
        raise TypeError(f"valid must have dtype bool, got {flags.dtype}")
    for name, array in (("scores", scores), ("classes", labels), ("valid", flags)):
        if array is not None and array.shape != boxes.shape[:-1]:
            raise ValueError(
                f"{name} must have shape {boxes.shape[:-1]}, one for each box, got {array.shape}"
            )
    indices = op.nms(
        Options(checks.size("max_output", max_output)),
        checks.implementation(implementation),
        boxes,
        scores,
        _check_threshold("iou_threshold", iou_threshold),
        None if score_threshold is None else _check_threshold("score_threshold", score_threshold),
        labels,
        flags,
    )
    return KeptBoxes(indices, indices >= 0)


def box_iou(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """The intersection over union of each pair of boxes, as in `torchvision.ops.box_iou`.

    A box with a side that is not positive has IoU 0 with every box, and finite gradients. One that
    is not finite gives NaN and no gradient. This is plain `jnp`, which XLA fuses into what follows.

    Args:
      a: `(..., A, 4)`: `x1, y1, x2, y2`. Their arithmetic is at least float32.
      b: `(..., B, 4)`. The leading axes of the two broadcast.

    Returns:
      `(..., A, B)`, in the dtype of `a`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> boxes = jnp.array([[0.0, 0, 4, 4], [0, 0, 4, 1]])
      >>> print(jax_ops.box_iou(boxes[:1], boxes))
      [[1.   0.25]]
    """
    a, b = _check_boxes("a", a, "A"), _check_boxes("b", b, "B")
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"b must have leading axes that broadcast with those of a, {a.shape}, got {b.shape}"
        ) from None
    return overlap.pairwise(a, b)


def _check_boxes(name: str, value: ArrayLike, count: str) -> jax.Array:
    boxes = checks.floating(name, value)
    if boxes.ndim < 2 or boxes.shape[-1] != 4:
        raise ValueError(f"{name} must have shape (..., {count}, 4), got {boxes.shape}")
    return boxes


def _check_threshold(name: str, value: ArrayLike) -> jax.Array:
    if isinstance(value, float | np.floating) and math.isnan(value):
        raise ValueError(f"{name} must be a number, got {value}")
    threshold = checks.array(name, value)
    if not any(jnp.issubdtype(threshold.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be a real number, got {threshold.dtype}")
    if threshold.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {threshold.shape}")
    return threshold
