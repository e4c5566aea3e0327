"""The public cross entropy on resized logits."""

from typing import Any

from jax.typing import ArrayLike

from jax_ops._src.core import checks, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy.api import of_source
from jax_ops._src.resize.api import resizing
from jax_ops._src.resize.options import Filter
from jax_ops._src.resized_loss.op import Resized
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.rows.kernels import check_classes


def resized_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    align_corners: bool = False,
    channel_axis: int = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    reduction: str = "mean",
    scale: ArrayLike = 1.0,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """The loss of semantic segmentation: `cross_entropy` on logits resized to the labels' size.

    The resizing is `resize(logits, labels.shape[1:], antialias=False)`, but the large logits are
    never in memory, nor rounded to a half type. The arguments from `weights` on are those of
    `cross_entropy`, whose examples are here the labels' pixels.

    Args:
      logits: `(N, *spatial, classes)` or `(N, classes, *spatial)`, with 1 to 3 spatial axes.
      labels: Class indices, `(N, *size)` with as many spatial axes.
      align_corners: Whether the first and last labels lie on the first and last logits.
      channel_axis: That of the classes: -1 or 1.

    Returns:
      The loss, in float32 or float64. With `return_stats`, the loss and a `CrossEntropyStats`,
      whose `prediction` has the shape of `labels`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> logits = jnp.array([[[1.0, 0], [0, 1]]])
      >>> labels = jnp.zeros((1, 4), int)
      >>> _, stats = jax_ops.resized_cross_entropy(logits, labels, return_stats=True)
      >>> print(stats.prediction)
      [[0 0 1 1]]
    """
    logits, last = checks.floating("logits", logits), checks.channels_last(channel_axis)
    image = windows.spatial_shape("logits", logits.shape, last)
    axis = logits.ndim - 1 if last else 1
    check_classes("logits", logits.shape, logits.shape[axis])
    labels = checks.indices("labels", labels)
    if labels.ndim != logits.ndim - 1 or labels.shape[0] != logits.shape[0]:
        raise ValueError(
            f"labels must have shape ({logits.shape[0]}, *size), with {len(image)} spatial axes "
            f"as in logits of shape {logits.shape} and no axis of classes, got {labels.shape}"
        )
    own = Filter("linear", "torch", checks.flag("align_corners", align_corners), antialias=False)
    sizes = "each spatial size of labels", labels.shape[1:]
    return of_source(
        Resized(resizing=resizing(own, "logits", image, *sizes, last)),
        Operands(logits=logits, labels=labels),
        axis,
        labels.shape,
        weights=weights,
        class_weights=class_weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        scale=scale,
        num_classes=None,
        return_stats=return_stats,
        implementation=implementation,
    )
