"""The public cross entropy."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import checks, sharding
from jax_ops._core.dispatch import Implementation
from jax_ops.losses import rows, totals
from jax_ops.losses.options import Operands, Request, check_classes, check_weights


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
      The loss, in float32 or float64.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> loss = jax_ops.cross_entropy(jnp.zeros((3, 4)), jnp.array([2, -100, 0]))
      >>> print(f"{jnp.exp(loss):.3f}")
      4.000
    """
    logits = checks.floating("logits", logits)
    axis = checks.axis("axis", axis, "logits", logits.shape)
    request = Request.of(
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
    return _cross_entropy(request, Operands(logits, labels, weights, class_weights))


def limit_of(request: Request, classes: int) -> jax.Array | None:
    if request.num_classes is None:
        return None
    most = totals.all_classes(request, classes)
    most = most if isinstance(most, int) else checks.INT32_MAX  # Symbolic, in `jax.export`.
    return jnp.int32(checks.integer("num_classes", request.num_classes, 1, most))


def of_rows(request: Request, given: Operands) -> dict[str, jax.Array]:
    """Each row's results. With a `scale` operand, the logits' gradient too."""
    options = request.loss
    if request.axis_name is not None:
        return rows.across(options, given, request.implementation, request.axis_name)
    if given.scale is not None:
        options = dataclasses.replace(options, results=(*options.results, "gradient"))
    return rows.run(options, given, request.implementation)


@functools.partial(jax.jit, static_argnums=0)
def _cross_entropy(request: Request, given: Operands) -> Any:
    logits, axis = given.logits, request.loss.axis
    classes = logits.shape[axis]
    example = jnp.zeros_like(logits).sum(axis)  # Only its type is used.
    given = given._replace(
        labels=sharding.like(given.labels, example if given.indexed else logits),
        weights=None if given.weights is None else sharding.like(given.weights, example),
        limit=limit_of(request, classes),
    )
    labels = given.labels if given.indexed else example
    reduction = totals.Reduction.of(
        request, labels, given.weights, given.class_weights, classes, given.real
    )
    if request.reduction == "none":
        return reduction.finish(None, of_rows(request, given))

    def value(logits: jax.Array, others: tuple, bad: Any, scale: jax.Array) -> tuple:
        results = of_rows(request, Operands(logits, *others))
        return totals.scaled_sum(results["loss"], bad, scale), results

    def with_gradient(
        _: Any, logits: jax.Array, others: tuple, bad: Any, scale: jax.Array
    ) -> tuple:
        results = of_rows(request, Operands(logits, *others)._replace(scale=scale))
        gradient = results.pop("gradient")
        return (totals.scaled_sum(results["loss"], bad, scale), results), (gradient,)

    # A float16 gradient would underflow before a loss scale reaches it.
    if request.axis_name is None and logits.dtype != "float16" and request.implementation != "xla":
        value = totals.in_one_pass(value, with_gradient, 1)
    return reduction.finish(*value(logits, tuple(given[1:]), reduction.bad, reduction.scale))
