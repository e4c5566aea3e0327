"""Cross entropy fused with the product that makes its logits."""

from collections.abc import Hashable
from typing import Any

from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.rows import check_classes
from jax_ops._src.cross_entropy.api import check_settings, check_weights
from jax_ops._src.linear_loss import op
from jax_ops._src.linear_loss.chunks import Inputs

CHUNK_ELEMENTS = 2**27
# Each chunk reads and writes the kernel's gradient, which takes 4096 rows to hide. A chunk of no
# more rows than D is no larger than that gradient.
LEAST_CHUNK, AMPLE_CHUNK = 1024, 4096


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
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
    """`cross_entropy(hidden @ kernel + bias, labels, ...)`, without holding all the logits.

    The kernel's gradient is summed in float32. A NaN in an ignored row of `hidden` reaches no
    gradient. The keywords from `weights` on are those of `cross_entropy`.

    Args:
      hidden: `(..., D)`.
      kernel: `(D, classes)`.
      labels: Class indices, in the shape of `hidden` without its last axis.
      bias: `(classes,)`.
      transpose_kernel: Whether `kernel` is `(classes, D)`, as a tied embedding is.
      precision: That of the matrix products, as in `jnp.dot`.
      chunk_size: The most rows of logits that exist at once. The default is the rows of `2**27`
        logits, or if that is more, `D` rows clipped to between 1024 and 4096.
      axis: Must name the last axis, where a product has its classes.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> hidden, embedding = jnp.ones((2, 5, 16)), jnp.ones((100, 16))
      >>> labels = jnp.zeros((2, 5), int)
      >>> loss = jax_ops.linear_cross_entropy(hidden, embedding, labels, transpose_kernel=True)
      >>> print(f"{jnp.exp(loss):.1f}")
      100.0
    """
    hidden, kernel = checks.floating("hidden", hidden), checks.floating("kernel", kernel)
    labels, transposed = (
        checks.indices("labels", labels),
        checks.flag("transpose_kernel", transpose_kernel),
    )
    if hidden.ndim == 0:
        raise ValueError(f"hidden must have shape (..., D), got {hidden.shape}")
    depth = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[transposed] != depth:
        needed = f"(classes, {depth})" if transposed else f"({depth}, classes)"
        raise ValueError(f"kernel must have shape {needed} to match hidden, got {kernel.shape}")
    classes = kernel.shape[not transposed]
    check_classes("kernel", kernel.shape, classes)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must have shape {hidden.shape[:-1]}, got {labels.shape}")
    bias = None if bias is None else checks.floating("bias", bias)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"bias must have shape ({classes},), got {bias.shape}")
    if checks.integer("axis", axis, -checks.INT32_MAX) not in (-1, labels.ndim):
        raise ValueError(f"axis must be -1, since the classes of a product come last, got {axis}")
    real = checks.compute_dtype(hidden, kernel)
    weights, class_weights = check_weights(weights, class_weights, labels.shape, classes, real)
    settings = check_settings(
        1,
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
    chunk = _default_chunk(depth, classes) if chunk_size is None else chunk_size
    options = op.Options(
        settings,
        transposed,
        checks.precision(precision),
        checks.integer("chunk_size", chunk, 1),
        checks.common_dtype(hidden, kernel),
    )
    return op.linear_cross_entropy(
        options, Inputs(hidden, kernel, bias, labels, weights, class_weights)
    )


def _default_chunk(depth: int, classes: int) -> int:
    if not (isinstance(depth, int) and isinstance(classes, int)):  # Symbolic, in `jax.export`.
        return LEAST_CHUNK
    return max(CHUNK_ELEMENTS // classes, min(max(depth, LEAST_CHUNK), AMPLE_CHUNK))
