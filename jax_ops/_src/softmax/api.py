"""The public softmax and log-softmax."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rows.kernels import TEMPERATURES, check_classes
from jax_ops._src.softmax import op
from jax_ops._src.softmax.options import Options

Axis = int | Sequence[int] | None


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    implementation: Implementation = None,
) -> jax.Array:
    """`exp(x / temperature) / sum(exp(x / temperature))` along `axis`.

    A value of `-inf` masks its class, which gets probability 0 and no gradient. So does a whole
    row of them, for which `jax.nn.softmax` gives NaN. NaN or `+inf` makes its own row NaN.

    Args:
      x: Logits of any floating dtype.
      axis: The axis of the classes, several axes, or None for all.
      where: Booleans that broadcast against `x`. False masks a class.
      temperature: A positive number, or a scalar that may be traced. The quotient is not rounded to
        the dtype of `x`, and costs no pass over it.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      Probabilities, in the shape and dtype of `x`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.softmax(jnp.array([1e8, -jnp.inf, 1e8])))
      [0.5 0.  0.5]
    """
    return _normalize(x, axis, where, temperature, False, implementation)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    implementation: Implementation = None,
) -> jax.Array:
    """`x - logsumexp(x)` along `axis`. The arguments are those of `softmax`.

    A masked class gives the constant `-inf`: its cotangent is not read.
    """
    return _normalize(x, axis, where, temperature, True, implementation)


def _normalize(
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    temperature: ArrayLike,
    log: bool,
    implementation: Implementation,
) -> jax.Array:
    x, implementation = checks.floating("x", x), checks.implementation(implementation)
    temperature = checks.scalar("temperature", temperature, *TEMPERATURES)
    if where is not None:
        x = jnp.where(checks.mask("where", where, "x", x.shape), x, -jnp.inf)
    named = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = sorted(checks.axis("axis", a, "x", x.shape) for a in named)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not name an axis twice, got {axis} for x of shape {x.shape}")
    classes = math.prod(x.shape[a] for a in axes)
    if classes == 0:
        return x
    check_classes("x", x.shape, classes)

    start = axes[-1] + 1 - len(axes) if axes else x.ndim
    scalars = []
    if isinstance(temperature, jax.Array) or temperature != 1:
        scalars.append(checks.within(temperature, *TEMPERATURES, checks.compute_dtype(x)))
    options = Options(start, start + len(axes), log, bool(scalars))
    described = op.describe(options, implementation, x.ndim)
    (y,) = dispatch.run(described, implementation, jnp.moveaxis(x, axes, options.axes), *scalars)
    return sharding.like(jnp.moveaxis(y, options.axes, axes), x)
