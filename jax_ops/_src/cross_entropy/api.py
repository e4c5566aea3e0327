"""The public cross entropy."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.rows import check_classes
from jax_ops._src.cross_entropy import op
from jax_ops._src.cross_entropy.operands import STATS, Operands


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: str = "mean",
    num_classes: int | None = None,
    axis_name: Hashable = None,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Softmax cross entropy, with the meaning and defaults of Torch's and the classes last.

    With `p` the probabilities or the one-hot label, `e = label_smoothing` and `C` unmasked classes:

        logits = softcap * tanh(logits / softcap)
        target = (1 - e) * p + e / C
        loss = weights * (z_loss * logsumexp(logits)**2
                          - sum(class_weights * target * log_softmax(logits)))

    A logit of `-inf` masks its class. A positive target there makes the loss `+inf`. An example
    that is ignored or has weight 0 gives 0 and no gradient, whatever it holds. Any other label out
    of range gives NaN and no gradient.

    Args:
      logits: Any floating dtype, with the classes along `axis`.
      labels: Class indices in the shape of `logits` without `axis`, or probabilities in its shape.
      axis: The axis of the classes.
      weights: Broadcasts against the examples. May be a boolean mask.
      class_weights: `(classes,)`.
      ignore_index: The label of examples to leave out, or None.
      label_smoothing: From 0 to 1.
      z_loss: The factor of the squared logsumexp.
      softcap: The bound of the logits, or None.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of
        `weights * class_weights[label]` over the examples that are not ignored, or for
        probabilities by that of `weights`. It is 0 when that sum is.
      num_classes: Masks the classes from this index on, as in a padded vocabulary.
      axis_name: Inside `shard_map`, the mesh axis that the classes are split over. Indices and
        `num_classes` then count through all shards, and `class_weights` is split too.
      return_stats: Whether to return `(loss, CrossEntropyStats)`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The loss, in float32 or float64. With `return_stats`, the loss and a `CrossEntropyStats`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> loss = jax_ops.cross_entropy(jnp.zeros((3, 4)), jnp.array([2, -100, 0]))
      >>> print(f"{jnp.exp(loss):.3f}")
      4.000
    """
    logits = checks.floating("logits", logits)
    axis = checks.axis("axis", axis, "logits", logits.shape)
    settings = check_settings(
        axis,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        reduction=reduction,
        num_classes=num_classes,
        axis_name=axis_name,
        return_stats=return_stats,
        implementation=implementation,
    )
    classes, examples = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    check_classes("logits", logits.shape, classes)
    labels = checks.array("labels", labels)
    if jnp.issubdtype(labels.dtype, jnp.integer):
        labels, needed = checks.indices("labels", labels), examples
    elif labels.dtype in checks.FLOATS:
        needed = logits.shape
    else:
        raise TypeError(f"labels must be class indices or probabilities, got dtype {labels.dtype}")
    if labels.shape != needed:
        raise ValueError(
            f"labels must be integers of shape {examples} or probabilities of shape "
            f"{logits.shape}, got {labels.shape} of dtype {labels.dtype}"
        )
    real = checks.compute_dtype(logits, labels)
    weights, class_weights = check_weights(weights, class_weights, examples, classes, real)
    return op.cross_entropy(settings, Operands(logits, labels, weights, class_weights))


def check_settings(
    axis: int,
    *,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    reduction: str,
    num_classes: int | None,
    axis_name: Hashable,
    return_stats: bool,
    implementation: str | None,
) -> op.Settings:
    if ignore_index is not None:  # Wider labels saturate to the two values left out here.
        limit = checks.INT32_MAX
        ignore_index = checks.integer("ignore_index", ignore_index, -limit, limit - 1)
    if softcap is not None:
        tiny = float(np.finfo(np.float32).tiny)
        softcap = checks.number("softcap", softcap, tiny, 1 / tiny)
    options = op.Options(
        axis,
        ignore_index,
        checks.number("label_smoothing", label_smoothing, 0, 1),
        checks.number("z_loss", z_loss),
        softcap,
        results=STATS if checks.flag("return_stats", return_stats) else STATS[:1],
    )
    return op.Settings(
        options,
        checks.choice("reduction", reduction, ("none", "sum", "mean")),
        None if num_classes is None else checks.integer("num_classes", num_classes, 1),
        tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        checks.implementation(implementation),
    )


def check_weights(
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    examples: tuple[int, ...],
    classes: int,
    real: np.dtype,
) -> tuple[jax.Array | None, jax.Array | None]:
    """`weights` in the shape of the examples, and `class_weights`, both at least as wide as `real`.

    Their gradients are sums that nearly cancel in a mean, so each is rounded once, by this cast.
    """

    def widened(array: jax.Array) -> jax.Array:
        return array.astype(real) if array.dtype.itemsize < real.itemsize else array

    if weights is not None:
        weights = checks.array("weights", weights)
        if weights.dtype == bool or jax.typeof(weights).weak_type:  # A mask, or a Python number.
            weights = weights.astype("float32")
        weights = checks.floating("weights", weights)
        checks.broadcastable("weights", weights, "the examples", examples)
        weights = jnp.broadcast_to(widened(weights), examples)
    if class_weights is not None:
        class_weights = widened(checks.floating("class_weights", class_weights))
        if class_weights.shape != (classes,):
            raise ValueError(
                f"class_weights must have shape ({classes},), got {class_weights.shape}"
            )
    return weights, class_weights
