"""The public softmax and log-softmax."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import checks, dispatch, sharding
from jax_ops._core.dispatch import Implementation
from jax_ops._core.op import Arrays, Axes, Op, Spread, numbered
from jax_ops.losses import kernels, lowering
from jax_ops.losses.options import Softmax, check_classes

Axis = int | Sequence[int] | None


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `axis`, in one pass over memory.

    A value of `-inf` masks its class, which gets probability 0 and no gradient. Unlike in
    `jax.nn.softmax`, so does a whole row of them. NaN or `+inf` makes its own row NaN.

    Args:
      x: Logits of any floating dtype.
      axis: The axis of the classes, several axes, or None for all.
      where: Booleans that broadcast against `x`. False masks a class.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      Probabilities, in the shape and dtype of `x`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.softmax(jnp.array([1e8, -jnp.inf, 1e8])))
      [0.5 0.  0.5]
    """
    return _normalize(x, axis, where, False, implementation)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`x - logsumexp(x)` along `axis`. The arguments are those of `softmax`.

    A masked class gives the constant `-inf`: its cotangent is not read.
    """
    return _normalize(x, axis, where, True, implementation)


def _normalize(
    x: ArrayLike, axis: Axis, where: ArrayLike | None, log: bool, implementation: Implementation
) -> jax.Array:
    x, implementation = checks.floating("x", x), checks.implementation(implementation)
    if where is not None:
        where = checks.array("where", where)
        if where.dtype != bool:
            raise TypeError(f"where must have dtype bool, got {where.dtype}")
        x = jnp.where(checks.broadcastable("where", where, "x", x.shape), x, -jnp.inf)
    named = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = sorted(checks.axis("axis", a, "x", x.shape) for a in named)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not name an axis twice, got {axis} for x of shape {x.shape}")
    classes = math.prod(x.shape[a] for a in axes)
    if classes == 0:
        return x
    check_classes("x", x.shape, classes)

    start = axes[-1] + 1 - len(axes) if axes else x.ndim
    options = Softmax(start, start + len(axes), log)
    function = _log_softmax if log else _softmax
    if tuple(axes) == options.axes:
        return sharding.like(function(options, implementation, x), x)
    y = function(options, implementation, jnp.moveaxis(x, axes, options.axes))
    return sharding.like(jnp.moveaxis(y, options.axes, axes), x)


def _spread(options: Softmax, _: str | None, names: Axes, *args: jax.Array) -> Arrays:
    if len(args) == 1:
        return lowering.softmax(options, args[0], names)
    return lowering.softmax_tangent(options, args[0], args[1], names)


def _describe(name: str, options: Softmax, implementation: Implementation, rank: int) -> Op:
    axes = numbered("axis", rank)
    # With split classes XLA's passes do the work, so "cuda" gathers them.
    spreads = len(options.axes) == 1 and implementation != "cuda"
    return Op(
        name=name,
        options=options,
        ins=(axes,),
        outs=(axes,),
        split=axes[: options.start] + axes[options.stop :],
        batch=None,
        lowering=lowering.softmax,
        forward=kernels.softmax,
        backward=kernels.softmax_backward,
        spread=Spread(axes[options.start], _spread) if spreads else None,
    )


def _log_softmax(options: Softmax, implementation: Implementation, x: jax.Array) -> jax.Array:
    op = _describe("log_softmax", options, implementation, x.ndim)
    return dispatch.run(op, implementation, x)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _softmax(options: Softmax, implementation: Implementation, x: jax.Array) -> jax.Array:
    op = _describe("softmax", options, implementation, x.ndim)
    return dispatch.run(op, implementation, x)[0]


@_softmax.defjvp
def _softmax_jvp(
    options: Softmax, implementation: Implementation, args: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Keeps the result for the backward pass and not the input, as the next layer does anyway."""
    y = _softmax(options, implementation, *args)
    op = _describe("softmax", options, implementation, y.ndim)
    op = dataclasses.replace(
        op,
        name="softmax_tangent",
        ins=op.ins * 2,
        lowering=lowering.softmax_tangent,
        forward=kernels.softmax_backward,
        on_kernel=(False, True),
    )
    return y, dispatch.run(op, implementation, y, *tangents)[0]
