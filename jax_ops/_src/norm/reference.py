"""The norms in plain `jnp`. All arithmetic is in float32 or more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.activations import formulas
from jax_ops._src.activations import reference as activations
from jax_ops._src.core import checks, fusion, sharding
from jax_ops._src.core.op import Arrays, Axes, restrict
from jax_ops._src.norm.options import Operands, Options, pack


def moments(
    values: jax.Array,
    names: Axes,
    *,
    variances: jax.Array | None = None,
    average: Callable[[jax.Array], jax.Array] = lambda array: array,
    spread: Callable[[jax.Array], jax.Array] = lambda array: array,
) -> Arrays:
    """The mean and the variance of values that lie in equal shares along the axes `names`.

    They are taken about a first estimate of the mean, so that a large one does not cancel the
    variance, and equal values have a variance of 0.

    Args:
      variances: If each value is itself the mean of a share, those shares' variances.
      average: Gives one share's means of an array like `values`.
      spread: Makes such means broadcast against `values`.
    """

    def mean(*arrays: jax.Array) -> Arrays:
        own = tuple(map(average, arrays))
        return lax.pmean(own, names) if names else own

    (estimate,) = mean(lax.stop_gradient(values))
    distance = values - spread(estimate)
    squares = distance * distance
    offset, square = mean(distance, squares if variances is None else squares + variances)
    variance = square - offset * offset
    return estimate + offset, variance - lax.stop_gradient(jnp.minimum(variance, 0))


def _along(options: Options, per_channel: jax.Array) -> jax.Array:
    """An array `(channels,)` or `(batch, channels)`, so that it broadcasts against `x`."""
    return jnp.expand_dims(jnp.atleast_2d(per_channel), options.pixel_axis)


def _activated(options: Options, x: jax.Array, z: jax.Array) -> jax.Array:
    return activations.behind_parameters(options.activation, options.alpha, x.dtype, z)


def _shifted(options: Options, given: Operands) -> jax.Array:
    x = given.x.astype(checks.compute_dtype(given.x))
    return x if given.shift is None else x + _along(options, given.shift)


def _standardised(options: Options, given: Operands) -> Arrays:
    """What the residual is added to, the mean and the variance."""
    x, pixel_axis, groups = _shifted(options, given), options.pixel_axis, options.groups
    batch, pixels, channels = x.shape[0], x.shape[pixel_axis], x.shape[3 - pixel_axis]

    def average(values: jax.Array) -> jax.Array:
        if groups is None:
            total, count = values.sum((0, pixel_axis)), batch * pixels
        else:  # Each channel is summed first, so that XLA need not reshape `x` itself.
            total = values.sum(pixel_axis).reshape(batch, groups, channels // groups).sum(2)
            count = pixels * (channels // groups)
        return total / jnp.asarray(jax.core.max_dim(count, 1)).astype(x.dtype)

    def spread(statistic: jax.Array) -> jax.Array:
        if groups is not None:
            repeated = jnp.broadcast_to(statistic[..., None], (batch, groups, channels // groups))
            statistic = repeated.reshape(batch, channels)
        return _along(options, statistic)

    mean, variance = given.mean, given.variance
    if mean is None:
        mean, variance = moments(x, options.names, average=average, spread=spread)
    factor = spread(lax.rsqrt(variance + options.epsilon))
    factor = factor if given.scale is None else factor * _along(options, given.scale)
    z = (x - spread(mean)) * factor
    z = z if given.bias is None else z + _along(options, given.bias)
    return _activated(options, given.x, z) if options.add_last else z, mean, variance


def norm(options: Options, *args: jax.Array) -> Arrays:
    given = options.operands(args)
    z, *statistics = _standardised(options, given)
    z = z if given.residual is None else z + given.residual.astype(z.dtype)
    y = fusion.rounded(z if options.add_last else _activated(options, given.x, z), given.x.dtype)
    results = [y] if options.has.mean else [y, *statistics]
    if options.signs:
        size = pack(given.x)
        bits = (z > 0).reshape(*z.shape[:2], z.shape[2] // size, size).astype("uint8")
        results.append((bits << _places(size)).sum(3, "uint8"))
    if options.has.shift:
        results.append(_shifted(options, given).mean(options.pixel_axis))
    return results


def _places(size: int) -> jax.Array:
    return lax.broadcasted_iota("uint8", (1, 1, 1, size), 3)


def _through_activation(options: Options, x: jax.Array, signs: Any, change: jax.Array) -> jax.Array:
    """`change` times the slope, for an activation whose slope its input's sign gives."""
    if signs is None:
        return change
    positive = ((signs[..., None] >> _places(pack(x))) & 1).reshape(x.shape).astype(change.dtype)
    return formulas.tangent(options.activation, options.alpha, x.dtype, 2 * positive - 1, change)


def _before_the_residual(options: Options, saved: Operands, varied: Operands) -> tuple[Any, tuple]:
    """`_standardised` as a function of the operands that `varied` marks, and those operands."""
    if not options.has.mean:
        saved = saved._replace(mean=None, variance=None)

    def function(*operands: Any) -> Arrays:
        results = _standardised(options, Operands(*operands))
        return sharding.vary_like(results[: options.differentiable], [saved.x])

    return restrict(function, saved, tuple(varied._replace(residual=False)))


def tangent(options: Options, *args: Any) -> Arrays:
    """For a call that has not kept its residual."""
    saved, (signs, _), rest = options.saved(args)
    tangents = options.operands(rest)
    varied = Operands(*(t is not None for t in tangents))
    function, at = _before_the_residual(options, saved, varied)
    along = tuple(t for t in tangents._replace(residual=None) if t is not None)
    change, *statistics = jax.jvp(function, at, along)[1]
    if tangents.residual is not None:
        change += tangents.residual.astype(change.dtype)
    return _through_activation(options, saved.x, signs, change).astype(saved.x.dtype), *statistics


def pullback(options: Options, *args: Any) -> Arrays:
    """The transpose of `tangent`."""
    saved, (signs, _), cotangents = options.saved(args)
    function, at = _before_the_residual(options, saved, options.has)
    results, pull = jax.vjp(function, *at)
    pairs = zip(cotangents, results, strict=True)
    d_y, *others = (jnp.zeros_like(r) if c is None else c.astype(r.dtype) for c, r in pairs)
    d_z = _through_activation(options, saved.x, signs, d_y)
    gradients = list(pull((d_z, *others)))
    gradients.insert(sum(options.given[:3]), d_z.astype(saved.x.dtype))
    return gradients
