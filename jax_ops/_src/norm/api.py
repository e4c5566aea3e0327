"""The public batch norm and group norm."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jax_ops._src.activations.api import check_formula
from jax_ops._src.core import checks, sharding, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays
from jax_ops._src.norm import op, reference
from jax_ops._src.norm.options import Operands, Options

MAX_CHANNELS, MAX_VALUES = 2**26, 2**31 - 2**24


class Statistics(NamedTuple):
    """Those of a batch norm. Each is `(C,)`, and at least float32."""

    mean: jax.Array
    """Of each channel, over the batch and the pixels."""
    variance: jax.Array
    """The biased one, which divides by the number of values."""


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    statistics: Sequence[ArrayLike] | None = None,
    activation: str = "linear",
    alpha: float | None = None,
    residual: ArrayLike | None = None,
    add_last: bool = False,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> tuple[jax.Array, Statistics]:
    """Normalises each channel over the batch and the pixels, then adds and activates.

        y = activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)

    Nothing is rounded to a half type before `y`, and a large mean does not cancel the variance. A
    batch that is sharded over devices has one set of statistics.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 0 to 3 spatial axes.
      scale: `(C,)`, or None for 1.
      bias: `(C,)`, or None for 0.
      statistics: A mean and a variance to use in place of the batch's own, as for inference.
      activation: A name that `jax_ops.activation` takes.
      alpha: As for `jax_ops.activation`.
      residual: In the shape of `x`.
      add_last: Add `residual` after the activation and not before it, as Darknet's shortcuts do.
      epsilon: A Python number that is not negative.
      axis_name: Inside `shard_map` or `vmap`, the axis or axes that the batch is split over.
      channel_axis: -1 or 1.
      implementation: `"cuda"` or `"xla"`. None takes the kernels. With `statistics` it takes the
        reference, which XLA can fuse, except for the backward pass of a curved activation.

    Returns:
      `y`, in the shape and dtype of `x`, and the `Statistics` that were used. All are
      differentiable.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> y, (mean, variance) = jax_ops.batch_norm(jnp.array([[9999.0], [10001]]), epsilon=0)
      >>> print(y.ravel(), mean, variance)
      [-1.  1.] [10000.] [1.]
    """
    more = activation, alpha, residual, add_last, epsilon, axis_name, channel_axis
    options, given = checked(x, scale, bias, statistics, *more)
    y, *used = evaluate(options, checks.implementation(implementation), given)
    return y, Statistics(*used)


def checked(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    statistics: Sequence[ArrayLike] | None,
    activation: str = "linear",
    alpha: float | None = None,
    residual: ArrayLike | None = None,
    add_last: bool = False,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
    channel_axis: int = -1,
) -> tuple[Options, Operands]:
    """The arguments of `batch_norm`, as `evaluate` takes them."""
    given, last = _data(x, residual, channel_axis)
    channels = given.x.shape[-1 if last else 1]
    given = given._replace(**_parameters([(channels,)], scale=scale, bias=bias))
    if statistics is not None:
        if not isinstance(statistics, tuple | list) or len(statistics) != 2:
            raise TypeError(f"statistics must be a pair (mean, variance), got {statistics!r}")
        mean, variance = (_parameter("statistics", array, [(channels,)]) for array in statistics)
        given = given._replace(mean=mean, variance=variance)
    names = checks.axis_names(axis_name)
    options = _options(given, None, activation, alpha, epsilon, last, add_last)
    return dataclasses.replace(options, names=names if statistics is None else ()), given


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    shift: ArrayLike | None = None,
    activation: str = "linear",
    alpha: float | None = None,
    residual: ArrayLike | None = None,
    add_last: bool = False,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalises each example over its pixels and each group of channels, then adds and activates.

    The formula, and the arguments that are not listed here, are those of `batch_norm`.

    Args:
      scale: `(C,)`, `(N, C)` for one that depends on the example, or None for 1.
      bias: The same, or None for 0.
      groups: The number of blocks of consecutive channels. With `C` it is instance norm.
      shift: `(C,)` or `(N, C)`, to add to `x` first, such as a convolution's bias or a time
        embedding. Neither the sum nor its gradient then takes a pass over the data.
      implementation: `"cuda"` or `"xla"`. None takes the kernels, unless an example has fewer than
        16 pixels.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x = jnp.array([[1.0, 3, 50, 10]])
      >>> print(jax_ops.group_norm(x, groups=2, activation="relu", epsilon=0))
      [[0. 1. 1. 0.]]
    """
    given, last = _data(x, residual, channel_axis)
    batch, channels = given.x.shape[0], given.x.shape[-1 if last else 1]
    groups = checks.integer("groups", groups, 1)
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, got {groups}")
    shapes = (channels,), (batch, channels)
    given = given._replace(**_parameters(shapes, scale=scale, bias=bias, shift=shift))
    if given.shift is not None and groups == channels:  # The mean cancels all of it but a NaN.
        given = given._replace(shift=0 * given.shift)
    options = _options(given, groups, activation, alpha, epsilon, last, add_last)
    return evaluate(options, checks.implementation(implementation), given)[0]


def _data(x: ArrayLike, residual: ArrayLike | None, channel_axis: int) -> tuple[Operands, bool]:
    x, last = checks.floating("x", x), checks.channels_last(channel_axis)
    if not 2 <= x.ndim <= windows.MAX_RANK + 2:
        layout = "(N, *spatial, C)" if last else "(N, C, *spatial)"
        raise ValueError(
            f"x must have shape {layout} with 0 to 3 spatial axes, got {x.shape}"
            + windows.batch_hint("x", x.ndim == 1)
        )
    if residual is not None:
        residual = checks.floating("residual", residual)
        if residual.shape != x.shape:
            raise ValueError(f"residual must have the shape of x, {x.shape}, got {residual.shape}")
    return Operands(x, residual=residual), last


def _parameter(name: str, value: ArrayLike, shapes: Sequence[tuple]) -> jax.Array:
    array = checks.floating(name, value)
    if array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, got {array.shape}"
        )
    return array


def _parameters(shapes: Sequence[tuple], **values: ArrayLike | None) -> dict[str, jax.Array]:
    return {name: _parameter(name, v, shapes) for name, v in values.items() if v is not None}


def _options(
    given: Operands,
    groups: int | None,
    activation: str,
    alpha: float | None,
    epsilon: float,
    last: bool,
    add_last: bool = False,
) -> Options:
    shape = list(given.x.shape)
    checks.size("the number of channels of x", shape.pop(-1 if last else 1), 0, MAX_CHANNELS)
    checks.size("the batch of x", shape[0], 0, MAX_VALUES)
    values = math.prod(shape if groups is None else shape[1:])
    checks.size(
        "the number of values that a channel of x is normalised over", values, 0, MAX_VALUES
    )
    formula = check_formula(activation, alpha, "activation")
    epsilon = checks.number("epsilon", epsilon, 0)
    add_last = checks.flag("add_last", add_last) and given.residual is not None
    return Options(groups, *formula, epsilon, last, tuple(a is not None for a in given), add_last)


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluate(options: Options, implementation: Implementation, given: Operands) -> Arrays:
    """`y`, the mean and the variance."""
    x, present = given.x, [array for array in given if array is not None]
    real = checks.compute_dtype(*present)
    # A `vmap` axis is not part of an op's arrays, so the statistics are merged along it outside.
    mapped = not set(options.names) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    data = checks.common_dtype(*(a for a in (x, given.residual) if a is not None))
    data = real if mapped or real == "float64" else data

    def flat(array: jax.Array) -> jax.Array:
        batch, *others = array.shape
        channels = others.pop(-1 if options.channels_last else 0)
        shape = windows.in_layout((batch,), (math.prod(others),), channels, options.channels_last)
        return sharding.by_batch(array).astype(data).reshape(shape)

    # Parameters are widened, so that their gradients are summed over devices before any rounding.
    given = Operands(*(a if a is None else a.astype(real) for a in given))._replace(
        x=flat(x), residual=None if given.residual is None else flat(given.residual)
    )
    if mapped:
        implementation = implementation or "xla"
        alone = Operands(given.x)
        plain = _options(alone, None, "linear", None, options.epsilon, options.channels_last)
        _, mean, variance = op.run(plain, implementation, alone)
        mean, variance = reference.moments(mean, options.names, variances=variance)
        given = given._replace(mean=mean, variance=variance)
        options = dataclasses.replace(options, names=(), given=tuple(a is not None for a in given))
    y, *made = op.run(options, implementation, given)
    statistics = [sharding.replicated(array, options.names) for array in made]
    y = sharding.like(y.reshape(x.shape).astype(x.dtype), x)
    return y, *(statistics or (given.mean, given.variance))
