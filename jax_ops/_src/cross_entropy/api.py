"""The public cross entropy."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy.op import CrossEntropy
from jax_ops._src.row_loss import arguments
from jax_ops._src.row_loss.op import Source
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.row_loss.reduction import Settings, reduced
from jax_ops._src.row_loss.stored import Stored
from jax_ops._src.rows.kernels import check_classes


class CrossEntropyStats(NamedTuple):
    """By-products of cross entropy. They have no gradient."""

    logsumexp: jax.Array
    """Of each example's logits, after the cap and the temperature."""
    prediction: jax.Array
    """Each example's first largest class."""
    total_weight: jax.Array
    """The divisor of the mean."""


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: str = "mean",
    scale: ArrayLike = 1.0,
    num_classes: int | None = None,
    axis_name: Hashable = None,
    return_stats: bool = False,
    overwrite_logits: bool = True,
    implementation: Implementation = None,
) -> Any:
    """Softmax cross entropy, with the meaning and defaults of Torch's and the classes last.

    With `p` the probabilities or the one-hot label, `e = label_smoothing` and `C` unmasked classes:

        logits = softcap * tanh(logits / softcap) / temperature
        target = (1 - e) * p + e / C
        loss = weights * (z_loss * logsumexp(logits)**2
                          - sum(class_weights * target * log_softmax(logits)))

    A logit of `-inf` masks its class. A positive target there makes the loss `+inf`. An example
    that is ignored or has weight 0 gives 0 and no gradient, whatever it holds. Any other label out
    of range gives NaN and no gradient.

    `label_smoothing`, `z_loss`, `softcap`, `temperature` and `scale` may be traced, so that a
    schedule compiles once. They are then differentiable, and give NaN outside their range.

    Args:
      logits: Any floating dtype, with the classes along `axis`.
      labels: Class indices in the shape of `logits` without `axis`, or probabilities in its shape.
      axis: The axis of the classes.
      where: Booleans that broadcast against `logits`. False masks a class.
      weights: Broadcasts against the examples. May be a boolean mask.
      class_weights: `(classes,)`.
      ignore_index: The label of examples to leave out, or None.
      label_smoothing: From 0 to 1.
      z_loss: The factor of the squared logsumexp.
      softcap: The bound of the logits, or None.
      temperature: Positive: a scalar, or an array that broadcasts against the examples. The
        quotient is not rounded to the dtype of `logits`.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of
        `weights * class_weights[label]` over the examples that are not ignored, or for
        probabilities by that of `weights`. It is 0 when that sum is.
      scale: Multiplies the loss, as for gradient accumulation. It costs nothing, where a factor
        outside the op may cost a pass over the gradient.
      num_classes: Masks the classes from this index on, as in a padded vocabulary.
      axis_name: Inside `shard_map`, the mesh axis that the classes are split over. Indices and
        `num_classes` then count through all shards, and `class_weights` is split too.
      return_stats: Whether to return `(loss, CrossEntropyStats)`.
      overwrite_logits: Whether the kernel writes the gradient into the buffer of `logits`, which
        suits logits that come from a product. No result depends on it: XLA first copies logits
        that are needed later, or that are an argument of `jit` and not donated. False avoids that.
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
    given = Operands(logits=logits, labels=labels)
    if where is not None:
        where = checks.mask("where", where, "logits", logits.shape)
        where = jnp.expand_dims(where, range(logits.ndim - where.ndim))
        if all(n == 1 for a, n in enumerate(where.shape) if a != axis):
            given = given._replace(class_flags=jnp.broadcast_to(where.ravel(), (classes,)))
        else:
            given = given._replace(flags=jnp.broadcast_to(where, logits.shape))
    return of_source(
        Stored(names=checks.axis_names(axis_name)),
        given,
        axis,
        examples,
        weights=weights,
        class_weights=class_weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        reduction=reduction,
        scale=scale,
        num_classes=num_classes,
        return_stats=return_stats,
        overwrite_logits=overwrite_logits,
        implementation=implementation,
    )


def of_source(
    source: Source,
    given: Operands,
    axis: int,
    examples: tuple[int, ...],
    *,
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    ignore_index: int | None,
    reduction: str,
    num_classes: int | None,
    return_stats: bool,
    overwrite_logits: bool = True,
    implementation: Implementation,
    **scalars: ArrayLike | None,
) -> Any:
    """`cross_entropy`, given the checked labels and whatever makes the logits."""
    loss = CrossEntropy(
        axis=axis,
        implementation=checks.implementation(implementation),
        overwrite=checks.flag("overwrite_logits", overwrite_logits),
        ignore_index=arguments.ignore_index(ignore_index),
        predicts=checks.flag("return_stats", return_stats),
    )
    if class_weights is not None:
        class_weights = checks.floating("class_weights", class_weights)
        if class_weights.shape != (needed := (source.classes(loss, given),)):
            raise ValueError(f"class_weights must have shape {needed}, got {class_weights.shape}")
        class_weights = arguments.widened(class_weights, given.real)
    given = given._replace(
        weights=arguments.weights(weights, examples, given.real),
        class_weights=class_weights,
        **arguments.scalars(examples, **scalars),
    )
    num_classes, reduction = arguments.num_classes(num_classes), arguments.reduction(reduction)
    value, stats = reduced(Settings(loss, source, num_classes, reduction), given)
    return (value, CrossEntropyStats(**stats)) if return_stats else value
