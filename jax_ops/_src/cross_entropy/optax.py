"""Stand-ins for Optax's two softmax losses, over `cross_entropy`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy.api import cross_entropy
from jax_ops._src.softmax.api import log_softmax


def _axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    named = (
        range(len(shape)) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    )
    axes = tuple(checks.axis("axis", a, "logits", shape) for a in named)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name one or more axes, each once, got {axis}")
    return axes


def _flags(where: ArrayLike | None, axes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """As in Optax, a mask without the classes' axes is one of whole examples."""
    if where is None:
        return None
    where = checks.array("where", where)
    if where.ndim == len(shape) - len(axes):
        where = jnp.expand_dims(where, axes)
    elif where.ndim != len(shape):
        raise ValueError(
            f"where must have the rank of logits, {shape}, or of the examples, got {where.shape}"
        )
    return checks.mask("where", where.astype(bool), "logits", shape)


def _one_axis(axes: tuple[int, ...], shape: tuple[int, ...], *arrays: Any) -> tuple[int, list]:
    """The axis of the classes, and the arrays with several such axes joined into a last one."""
    if len(axes) == 1:
        return axes[0], list(arrays)
    count = len(shape) - len(axes)

    def joined(array: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(array, axes, range(count, len(shape)))
        if array.dtype == bool and all(n == 1 for n in moved.shape[count:]):
            return moved.reshape(*moved.shape[:count], 1)
        moved = jnp.broadcast_to(moved, (*moved.shape[:count], *(shape[a] for a in axes)))
        return moved.reshape(*moved.shape[:count], math.prod(moved.shape[count:]))

    return count, [None if array is None else joined(array) for array in arrays]


def _broadcast(shape: tuple[int, ...], labels: jax.Array) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(shape, labels.shape)
    except ValueError:
        raise ValueError(f"labels must broadcast against {shape}, got {labels.shape}") from None


def _not_by_rows(
    logits: jax.Array,
    labels: jax.Array,
    axes: tuple[int, ...],
    summed: tuple[int, ...],
    flags: jax.Array | None,
    implementation: Implementation,
) -> jax.Array:
    """Optax's formula, where broadcasting makes it sum over other classes than its softmax has."""
    real = checks.compute_dtype(logits, labels)
    if flags is not None:
        logits = jnp.broadcast_to(logits, jnp.broadcast_shapes(logits.shape, flags.shape))
        labels = jnp.where(flags, labels, 0)
    log_p = log_softmax(logits.astype(real), axes, flags, implementation=implementation)
    left_out = (labels == 0) & (log_p == -jnp.inf)
    return -(labels.astype(real) * jnp.where(left_out, 0, log_p)).sum(summed)


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
    *,
    overwrite_logits: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """Optax's loss of this name: `-sum(labels * log_softmax(logits))` for each example.

    Args:
      logits: Any floating dtype. Do not widen them first: the sums are in float32 anyway.
      labels: Probabilities, which broadcast against `logits`.
      axis: The axis or axes of the classes in `logits`, or None for all.
      where: With the rank of `logits`, False leaves out a class and its label. Without the classes'
        axes, it leaves out a whole example.
      overwrite_logits: As in `cross_entropy`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The losses, in float32 or float64.
    """
    logits, labels = checks.floating("logits", logits), checks.array("labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.floating):  # One-hot.
        labels = labels.astype(checks.compute_dtype(logits))
    shape = _broadcast(logits.shape, labels)
    # Optax reads `axis` and `where` against the logits, to which the labels may add leading axes.
    own, added = _axes(axis, logits.shape), len(shape) - logits.ndim
    axes, summed = tuple(a + added for a in own), _axes(axis, shape)
    if where is not None:
        where = checks.array("where", where)
        if where.ndim in (logits.ndim, logits.ndim - len(axes)):
            where = jnp.expand_dims(where, range(added))
    logits, flags = jnp.expand_dims(logits, range(added)), _flags(where, axes, shape)
    labels = jnp.broadcast_to(labels, shape)
    if summed != axes or any(logits.shape[a] != shape[a] for a in axes):
        return _not_by_rows(logits, labels, axes, summed, flags, implementation)
    axis, (logits, labels, flags) = _one_axis(
        axes, shape, jnp.broadcast_to(logits, shape), labels, flags
    )
    options: dict[str, Any] = {"overwrite_logits": overwrite_logits}
    if flags is not None and flags.shape[axis] == 1:
        options["weights"] = flags.squeeze(axis)
    elif flags is not None:
        labels, options["where"] = jnp.where(flags, labels, 0), flags
    return cross_entropy(
        logits, labels, axis=axis, reduction="none", implementation=implementation, **options
    )


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    overwrite_logits: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """Optax's loss of this name: `logsumexp(logits) - logits[label]` for each example.

    As there, no label is ignored, and a negative one counts from the end. One out of range gives
    NaN.

    Args:
      logits: Any floating dtype. Do not widen them first: the sums are in float32 anyway.
      labels: Class indices, which broadcast against the examples. Over several axes they count in
        the order of `axis`.
      axis: The axis or axes of the classes.
      where: False leaves a class out of the logsumexp, or without the classes' axes a whole
        example. An example with no class left gives 0.
      overwrite_logits: As in `cross_entropy`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      The losses, in float32 or float64.

    Example:
      >>> import jax.numpy as jnp
      >>> from jax_ops.losses import softmax_cross_entropy_with_integer_labels
      >>> losses = softmax_cross_entropy_with_integer_labels(jnp.zeros((2, 4)), jnp.array([3, 0]))
      >>> print(jnp.exp(losses).round(3))
      [4. 4.]
    """
    logits, labels = checks.floating("logits", logits), checks.indices("labels", labels)
    axes = _axes(axis, logits.shape)
    axis, joined = _one_axis(axes, logits.shape, logits, _flags(where, axes, logits.shape))
    logits, flags = jnp.asarray(joined[0]), joined[1]
    classes, own = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.ndim > len(own):
        raise ValueError(f"labels must broadcast against {own}, got {labels.shape}")
    examples = _broadcast(own, labels)
    logits = jnp.broadcast_to(logits, (*examples[:axis], classes, *examples[axis:]))
    labels = jnp.broadcast_to(jnp.where(labels < 0, labels + classes, labels), examples)
    options: dict[str, Any] = {"axis": axis, "ignore_index": None, "reduction": "none"}
    options["implementation"] = implementation
    overwrite = checks.flag("overwrite_logits", overwrite_logits)
    if flags is None or flags.shape[axis] == 1:
        weights = None if flags is None else flags.squeeze(axis)
        return cross_entropy(logits, labels, weights=weights, overwrite_logits=overwrite, **options)

    # Optax subtracts a masked label's logit like any other. So the loss is taken at an unmasked
    # class, and moved from there. That reads the logits too, so the loss leaves them whole.
    flags = jnp.broadcast_to(flags, logits.shape)

    def at(array: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, jnp.expand_dims(index, axis), axis, mode="clip").squeeze(
            axis
        )

    stands = at(flags, labels) | (labels < 0) | (labels >= classes)
    other, counts = jnp.where(stands, labels, flags.argmax(axis).astype(jnp.int32)), flags.any(axis)
    loss = cross_entropy(
        logits, other, where=flags, weights=counts, overwrite_logits=False, **options
    )
    start, end = (
        jnp.where(counts & ~stands, at(logits, i), 0).astype(loss.dtype) for i in (other, labels)
    )
    return loss + (start - end)
