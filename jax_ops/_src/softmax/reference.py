"""Softmax in plain `jnp`.

Nothing here gathers along the classes, so XLA can fuse each pass and shard that axis.
"""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.fusion import end_fusion, materialize, on_materialized
from jax_ops._src.rows.logsumexp import freeze, log_sum_exp, row_sum, subtract_max, tempered
from jax_ops._src.softmax.options import Options


def softmax(options: Options, *args: jax.Array) -> tuple[jax.Array]:
    x, temperature, _ = options.unpack(sharding.vary_like(args, args))
    masked = x == -jnp.inf
    y = _shares(options, freeze(x, masked), temperature)
    return ((freeze(y, masked) if options.log else y).astype(x.dtype),)


def _exponents(options: Options, x: jax.Array, temperature: jax.Array | None) -> jax.Array:
    shifted, _ = subtract_max(x.astype(checks.compute_dtype(x)), options.axes, options.names)
    return tempered(shifted, temperature)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shares(options: Options, x: jax.Array, temperature: jax.Array | None) -> jax.Array:
    """The result before it is rounded. Its derivative in `x` reads no other array."""

    def of_rows(x: jax.Array) -> jax.Array:
        exponents = _exponents(options, x, temperature)
        if options.log:
            return exponents - log_sum_exp(exponents, options.axes, options.names)
        powers = jnp.exp(exponents)
        total = row_sum(powers, options.axes, options.names)
        return powers / jnp.where(total == 0, 1, total)

    return on_materialized(of_rows, x)


@functools.partial(_shares.defjvp, symbolic_zeros=True)
def _shares_jvp(options: Options, args: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, temperature), (d_x, d_temperature), y = args, tangents, _shares(options, *args)
    change = jnp.zeros_like(y) if isinstance(d_x, SymbolicZero) else d_x.astype(y.dtype)
    if temperature is not None:
        change /= temperature
        if not isinstance(d_temperature, SymbolicZero):
            exponents = functools.partial(_exponents, options, materialize(x))
            change += jax.jvp(exponents, (temperature,), (d_temperature,))[1]
    if options.log:
        return y, change - row_sum(jnp.exp(y) * change, options.axes, options.names)
    return y, _jacobian(options, y, change)


def _jacobian(options: Options, *args: jax.Array) -> jax.Array:
    """Takes any temperature, the result, and the vector to multiply."""
    *temperature, y, vector = args
    wide = y.astype(checks.compute_dtype(y))
    vector = jnp.where(wide == 0, 0, vector.astype(wide.dtype))
    mean = end_fusion(row_sum(wide * vector, options.axes, options.names))
    change = jnp.where(wide == 0, 0, vector - mean)
    return tempered(wide * change, next(iter(temperature), None)).astype(y.dtype)


def tangent(options: Options, *args: jax.Array) -> tuple[jax.Array]:
    """A temperature's own derivative does not come from the result, so its tangent here is None."""
    return (_jacobian(options, *args[: 2 + options.tempered]),)


def pullback(options: Options, *args: jax.Array) -> tuple[jax.Array | None, ...]:
    """The Jacobian is symmetric."""
    return _jacobian(options, *args), *[None] * options.tempered
