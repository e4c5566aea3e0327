"""The losses that are fused with the product that makes their logits."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy import api as cross_entropy
from jax_ops._src.divergence import api as divergence
from jax_ops._src.linear_loss.op import Linear
from jax_ops._src.linear_loss.products import Products
from jax_ops._src.log_probs import api as log_probs
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.rows.kernels import check_classes

# Each chunk reads and writes the float32 gradient that is summed over the chunks, which takes 4096
# rows or classes to hide. A chunk of no more than D of them is no larger than that gradient.
LEAST_CHUNK, AMPLE_CHUNK = 1024, 4096
CHUNK_BYTES = {"rows": 2**28, "classes": 2**27}


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    logits_dtype: DTypeLike | None = None,
    chunk_size: int | None = None,
    chunk_axis: str = "rows",
    axis: int = -1,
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
    implementation: Implementation = None,
) -> Any:
    """`cross_entropy(hidden @ kernel + bias, labels, ...)`, without holding all the logits.

    Gradients are summed in float32. A NaN in an ignored row of `hidden` reaches no gradient. The
    keywords from `weights` on are those of `cross_entropy`.

    Args:
      hidden: `(..., D)`.
      kernel: `(D, classes)`.
      labels: Class indices, in the shape of `hidden` without its last axis.
      bias: `(classes,)`.
      transpose_kernel: Whether `kernel` is `(classes, D)`, as a tied embedding is.
      precision: That of the matrix products, as in `jnp.dot`.
      logits_dtype: What the product is rounded to. Its own dtype is used if that is wider, or with
        None.
      chunk_size: The most rows, or classes, whose logits exist at once. By default a chunk takes
        256 MiB, or half that by classes, but it has at least `D` clipped to between 1024 and 4096.
      chunk_axis: `"rows"` is usually the faster. `"classes"` takes one more product, and keeps a
        float32 copy of the gradient of `hidden` in place of one of the kernel's.
      axis: Must name the last axis, where a product has its classes.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> hidden, embedding = jnp.ones((2, 5, 16)), jnp.ones((100, 16))
      >>> labels = jnp.zeros((2, 5), int)
      >>> loss = jax_ops.linear_cross_entropy(hidden, embedding, labels, transpose_kernel=True)
      >>> print(f"{jnp.exp(loss):.1f}")
      100.0
    """
    given = Operands(**_factors("", hidden, kernel, bias, transpose_kernel))
    labels, examples = checks.indices("labels", labels), given.hidden.shape[:-1]
    if labels.shape != examples:
        raise ValueError(f"labels must have shape {examples}, got {labels.shape}")
    if checks.integer("axis", axis, -checks.INT32_MAX) not in (-1, labels.ndim):
        raise ValueError(f"axis must be -1, since the classes of a product come last, got {axis}")
    return cross_entropy.of_source(
        _source(
            given, transpose_kernel, precision, logits_dtype, chunk_size, chunk_axis, axis_name
        ),
        given._replace(labels=labels),
        len(examples),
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
        implementation=implementation,
    )


def linear_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    indices: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    logits_dtype: DTypeLike | None = jnp.float32,
    chunk_size: int | None = None,
    chunk_axis: str = "rows",
    ignore_index: int | None = -100,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    num_classes: int | None = None,
    axis_name: Hashable = None,
    implementation: Implementation = None,
) -> log_probs.LogProbs:
    """`log_probs(hidden @ kernel + bias, indices, ...)`, without holding all the logits.

    The arguments are those of `linear_cross_entropy` and `log_probs`. The logits are float32 by
    default, since a ratio of two policies' probabilities magnifies their rounding.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> found = jax_ops.linear_log_probs(jnp.ones((2, 16)), jnp.ones((16, 4)), jnp.array([3, 0]))
      >>> print(jnp.exp(found.log_probs).round(3))
      [0.25 0.25]
    """
    given = Operands(**_factors("", hidden, kernel, bias, transpose_kernel))
    return log_probs.of_source(
        _source(
            given, transpose_kernel, precision, logits_dtype, chunk_size, chunk_axis, axis_name
        ),
        given,
        given.hidden.shape[:-1],
        indices,
        ignore_index=ignore_index,
        softcap=softcap,
        temperature=temperature,
        num_classes=num_classes,
        implementation=implementation,
    )


def linear_divergence(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    logits_dtype: DTypeLike | None = jnp.float32,
    chunk_size: int | None = None,
    chunk_axis: str = "rows",
    kind: str = "kl",
    beta: float = 0.5,
    weights: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: str = "mean",
    scale: ArrayLike = 1.0,
    num_classes: int | None = None,
    axis_name: Hashable = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The `divergence` of two output layers, without holding all the logits of either.

    The arguments are those of `linear_cross_entropy` and `divergence`. The teacher has the
    student's rows, and may have another `D`, or with `num_classes` another padding of the classes.
    `transpose_kernel` is for both kernels. The logits are float32 by default, since a small
    divergence magnifies their rounding.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> student = jnp.ones((2, 8)), jnp.ones((8, 4))
      >>> teacher = jnp.ones((2, 16)), jnp.ones((16, 4))
      >>> print(jax_ops.linear_divergence(*student, *teacher))
      0.0
    """
    own = _factors("", hidden, kernel, bias, transpose_kernel)
    teachers = _factors("teacher_", teacher_hidden, teacher_kernel, teacher_bias, transpose_kernel)
    given = Operands(**own, **lax.stop_gradient(teachers))
    examples, classes = given.hidden.shape[:-1], given.kernel.shape[not transpose_kernel]
    if given.teacher_hidden.shape[:-1] != examples:
        raise ValueError(
            f"teacher_hidden must have the rows of hidden, {examples}, got shape "
            f"{given.teacher_hidden.shape}"
        )
    fitted = functools.partial(
        divergence.padded_alike, classes=classes, num_classes=num_classes, axis_name=axis_name
    )
    given = given._replace(
        teacher_kernel=fitted("teacher_kernel", given.teacher_kernel, int(not transpose_kernel))
    )
    if teacher_bias is not None:
        given = given._replace(teacher_bias=fitted("teacher_bias", given.teacher_bias, 0))
    return divergence.of_source(
        _source(
            given, transpose_kernel, precision, logits_dtype, chunk_size, chunk_axis, axis_name
        ),
        given,
        examples,
        kind=kind,
        beta=beta,
        weights=weights,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        temperature=temperature,
        reduction=reduction,
        scale=scale,
        num_classes=num_classes,
        implementation=implementation,
    )


def _factors(
    side: str, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, transposed: bool
) -> dict[str, Any]:
    """The checked factors of a product, by their names, which start with `side`."""
    hidden, kernel = (
        checks.floating(f"{side}hidden", hidden),
        checks.floating(f"{side}kernel", kernel),
    )
    transposed = checks.flag("transpose_kernel", transposed)
    if hidden.ndim == 0:
        raise ValueError(f"{side}hidden must have shape (..., D), got {hidden.shape}")
    depth = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[transposed] != depth:
        needed = f"(classes, {depth})" if transposed else f"({depth}, classes)"
        raise ValueError(
            f"{side}kernel must have shape {needed} to match {side}hidden, got {kernel.shape}"
        )
    classes = kernel.shape[not transposed]
    check_classes(f"{side}kernel", kernel.shape, classes)
    bias = None if bias is None else checks.floating(f"{side}bias", bias)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"{side}bias must have shape ({classes},), got {bias.shape}")
    return {f"{side}hidden": hidden, f"{side}kernel": kernel, f"{side}bias": bias}


def _source(
    given: Operands,
    transposed: bool,
    precision: lax.PrecisionLike,
    logits_dtype: DTypeLike | None,
    chunk_size: int | None,
    chunk_axis: str,
    axis_name: Hashable,
) -> Linear:
    dtype = None
    if isinstance(logits_dtype, jax.Array | np.ndarray):
        raise TypeError(f"logits_dtype must be a dtype, got an array of {logits_dtype.dtype}")
    if logits_dtype is not None:
        dtype = jnp.dtype(
            jax.dtypes.canonicalize_dtype(checks.float_dtype("logits_dtype", logits_dtype))
        )
    products = Products(bool(transposed), checks.precision(precision), dtype)
    chunk_axis = checks.choice("chunk_axis", chunk_axis, tuple(CHUNK_BYTES))
    if chunk_size is None:
        chunk_size = _default_chunk(given, products, chunk_axis)
    return Linear(
        names=checks.axis_names(axis_name),
        products=products,
        chunk=checks.integer("chunk_size", chunk_size, 1),
        by_classes=chunk_axis == "classes",
    )


def _default_chunk(given: Operands, products: Products, chunk_axis: str) -> int:
    *examples, depth = given.hidden.shape
    across = (
        given.kernel.shape[not products.transposed] if chunk_axis == "rows" else math.prod(examples)
    )
    if not (isinstance(depth, int) and isinstance(across, int)):  # Symbolic, in `jax.export`.
        return LEAST_CHUNK
    sides = 1 if given.teacher_hidden is None else 2
    itemsize = products.dtype(given.hidden, given.kernel).itemsize
    least = min(max(depth // sides, LEAST_CHUNK), AMPLE_CHUNK // sides)
    return max(CHUNK_BYTES[chunk_axis] // (max(across, 1) * itemsize * sides), least)
