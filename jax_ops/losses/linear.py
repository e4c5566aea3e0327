"""Cross entropy fused with the product that makes its logits."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import checks, sharding
from jax_ops._core.dispatch import Implementation
from jax_ops._core.op import Arrays, Axes, Call, Mask, Op, Spread, numbered
from jax_ops.losses import chunks, totals
from jax_ops.losses.chunks import Inputs, Plan
from jax_ops.losses.options import Request, check_classes, check_weights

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
    """`cross_entropy(hidden @ kernel + bias, labels, ...)`, without ever holding the logits.

    The kernel's gradient is summed in float32. A NaN in an ignored row of `hidden` reaches no
    gradient. The keywords from `weights` on are those of `cross_entropy`.

    Args:
      hidden: `(..., D)`.
      kernel: `(D, classes)`.
      labels: Class indices, in the shape of `hidden` without its last axis.
      bias: `(classes,)`.
      transpose_kernel: Whether `kernel` is `(classes, D)`, as a tied embedding is.
      precision: That of the matrix products, as in `jnp.dot`.
      chunk_size: The most rows of logits that exist at once. By default 2**27 logits, and at
        least D rows, clipped to between 1024 and 4096.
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
    request = Request.of(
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
    plan = Plan(
        request,
        transposed,
        checks.precision(precision),
        checks.integer("chunk_size", chunk, 1),
        checks.common_dtype(hidden, kernel),
    )
    return _linear_cross_entropy(plan, Inputs(hidden, kernel, bias, labels, weights, class_weights))


def _default_chunk(depth: int, classes: int) -> int:
    if not (isinstance(depth, int) and isinstance(classes, int)):  # Symbolic, in `jax.export`.
        return LEAST_CHUNK
    return max(CHUNK_ELEMENTS // classes, min(max(depth, LEAST_CHUNK), AMPLE_CHUNK))


@functools.partial(jax.jit, static_argnums=0)
def _linear_cross_entropy(plan: Plan, given: Inputs) -> Any:
    request, classes = plan.request, given.kernel.shape[not plan.transposed]
    example = jnp.zeros_like(given.hidden).sum(-1)  # Only its type is used.
    labels, weights = jax.tree.map(
        lambda a: sharding.like(a, example), (given.labels, given.weights)
    )
    real = checks.compute_dtype(*jax.tree.leaves(given))
    reduction = totals.Reduction.of(request, labels, weights, given.class_weights, classes, real)
    given = given._replace(labels=labels, weights=weights, scale=reduction.scale)

    # On an explicit mesh each device goes through its own rows. The rows come first, to keep their
    # sharding if the kernel is sharded over the same devices.
    rows, kernel = numbered("row", labels.ndim), ("depth", "class")[:: -1 if plan.transposed else 1]
    axes = Inputs((*rows, "depth"), kernel, ("class",), rows, rows, ("class",), ())
    names = request.loss.results
    op = Op(
        name="linear_cross_entropy",
        options=(plan, jax.tree.structure(given)),
        ins=tuple(own for own, array in zip(axes, given, strict=True) if array is not None),
        outs=((), *[rows] * len(names)),
        split=rows,
        batch=None,
        lowering=_on_shard,
        spread=Spread("class", _spread),
    )
    call = Call.of(op, request.implementation)
    total, *results = sharding.on_explicit_mesh(call, call.lowering, *jax.tree.leaves(given))
    summed = request.reduction != "none"
    return reduction.finish(total if summed else None, dict(zip(names, results, strict=True)))


def _spread(options: tuple[Plan, Any], _: str | None, names: Axes, *args: jax.Array) -> Arrays:
    plan, tree = options
    names = (*jax.tree.leaves(plan.request.axis_name), *names)
    request = dataclasses.replace(plan.request, axis_name=names)
    return _on_shard((dataclasses.replace(plan, request=request), tree), *args)


def _on_shard(options: tuple[Plan, Any], *args: jax.Array) -> Arrays:
    """The scaled sum of one device's rows, then their results."""
    plan, tree = options
    given, request = tree.unflatten(args), plan.request
    # Marked here, a shared parameter's gradient is summed over devices once, not for each chunk.
    parameters = given.kernel, given.bias, given.class_weights
    kernel, bias, class_weights = jax.tree.map(
        lambda a: sharding.vary_like([a], [given.hidden, given.labels])[0], parameters
    )
    given = given._replace(kernel=kernel, bias=bias, class_weights=class_weights)

    def value(*arrays: Any) -> tuple:
        return chunks.value(plan, Inputs(*arrays))

    def with_gradients(wanted: Mask, *arrays: Any) -> tuple:
        return chunks.value_and_gradients(plan, wanted, Inputs(*arrays))

    # A float16 gradient would underflow before a loss scale reaches it.
    if request.reduction != "none" and request.axis_name is None and plan.dtype != "float16":
        value = totals.in_one_pass(value, with_gradients, 3)
    total, results = value(*given)
    return (total, *(results[name] for name in request.loss.results))
