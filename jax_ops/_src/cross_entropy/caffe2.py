"""Caffe2's two softmax losses, over `softmax` and `cross_entropy`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy.api import cross_entropy
from jax_ops._src.rows.kernels import check_classes
from jax_ops._src.softmax.api import softmax

# The softmax reads the logits too, so XLA would copy them for a gradient that took their place.
_loss = functools.partial(cross_entropy, overwrite_logits=False)


def softmax_with_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    axis: int = 1,
    scale: ArrayLike = 1.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Caffe2's `SoftmaxWithLoss`. It ignores no label.

    Args:
      logits: The axes before `axis` are the rows, and all others together the classes.
      labels: Integers of shape `(rows,)`, `(rows, 1)` or `logits.shape[:axis]`, or probabilities in
        the shape of `logits`.
      weights: `(rows,)` or `logits.shape[:axis]`.
      scale: The factor of the loss.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The probabilities in the shape of `logits`, which cost nothing under `jit` unless they are
      used, and `scale` times the mean loss.
    """
    logits, labels = checks.floating("logits", logits), checks.array("labels", labels)
    axis = checks.axis("axis", axis, "logits", logits.shape)
    examples = logits.shape[:axis]
    rows, classes = math.prod(examples), math.prod(logits.shape[axis:])
    check_classes("logits", logits.shape, classes)
    indexed = not jnp.issubdtype(labels.dtype, jnp.floating)
    index_shapes = (rows,), (rows, 1), examples
    if labels.shape not in (index_shapes if indexed else (logits.shape,)):
        raise ValueError(
            f"labels must be integers of shape {_either(*index_shapes)}, or probabilities of shape "
            f"{logits.shape}, got {labels.shape} of dtype {labels.dtype}"
        )
    if weights is not None:
        weights = checks.array("weights", weights)
        if weights.shape not in ((rows,), examples, (), (1,)):
            raise ValueError(
                f"weights must have shape {_either((rows,), examples)}, got {weights.shape}"
            )
        weights = weights.reshape(rows) if weights.ndim > 1 else weights
    flat = logits.reshape(rows, classes)
    labels = labels.reshape((rows,) if indexed else flat.shape)
    loss = _loss(
        flat, labels, weights=weights, scale=scale, ignore_index=None, implementation=implementation
    )
    return softmax(flat, implementation=implementation).reshape(logits.shape), loss


def spatial_softmax_with_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Caffe2's `SpatialSoftmaxWithLoss`: it classifies each pixel, and ignores the label -1.

    Args:
      logits: `(N, *spatial, C)`, or `(N, C, *spatial)` with `channel_axis=1`.
      labels: Integers of shape `(N, *spatial)`.
      weights: `(N, *spatial)`.
      scale: The factor of the loss.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The probabilities and `scale` times the mean loss, as from `softmax_with_loss`.
    """
    logits = checks.floating("logits", logits)
    axis = -1 if checks.channels_last(channel_axis) else 1
    axis = checks.axis("channel_axis", axis, "logits", logits.shape)
    loss = _loss(
        logits,
        labels,
        axis=axis,
        weights=weights,
        scale=scale,
        ignore_index=-1,
        implementation=implementation,
    )
    return softmax(logits, axis, implementation=implementation), loss


def _either(*shapes: tuple[int, ...]) -> str:
    return " or ".join(dict.fromkeys(map(str, shapes)))
