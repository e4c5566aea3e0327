"""The activations in plain `jnp`. All arithmetic is in float32 or more."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.activations import formulas
from jax_ops._src.activations.options import Activation, Normalization
from jax_ops._src.core import checks
from jax_ops._src.core.fusion import materialize, on_materialized
from jax_ops._src.core.op import Arrays

EPSILON = 1e-4
SHRINK = 2.0**-32  # Keeps the sum of any finite row finite.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply(options: Activation, dtypes: tuple[str, str], x: jax.Array) -> jax.Array:
    """`dtypes` are those whose accuracy the value and the slope need."""
    return formulas.value(options.name, options.alpha, dtypes[0], x)


@_apply.defjvp
def _apply_jvp(
    options: Activation, dtypes: tuple[str, str], args: Arrays, tangents: Arrays
) -> tuple:
    change = formulas.tangent(options.name, options.alpha, dtypes[1], *args, *tangents)
    return _apply(options, dtypes, *args), change


def elementwise(options: Activation, a: jax.Array, b: jax.Array | None = None) -> Arrays:
    if options.axis is not None:
        a, b = jnp.split(a, 2, options.axis)
    real = checks.compute_dtype(a)
    y = _apply(options, (a.dtype.name, a.dtype.name), a.astype(real))
    return ((y if b is None else y * b.astype(real)).astype(a.dtype),)


def behind_parameters(name: str, alpha: float, dtype: np.dtype, z: jax.Array) -> jax.Array:
    """The activation of what a scale and a bias have made, for a result in `dtype`."""
    # Their gradients are not rounded to a half type, so a coarse slope would show.
    slope = z.dtype if name in formulas.COARSE else dtype
    return _apply(Activation(name, alpha), (dtype.name, slope.name), z)


def scale_bias(options: Activation, x: jax.Array, scale: jax.Array, bias: jax.Array) -> Arrays:
    others = [axis for axis in range(x.ndim) if axis != options.axis]
    z = x.astype(scale.dtype) * jnp.expand_dims(scale, others) + jnp.expand_dims(bias, others)
    return (behind_parameters(options.name, options.alpha, x.dtype, z).astype(x.dtype),)


def _relu_shares(options: Normalization, x: jax.Array) -> jax.Array:
    top = lax.stop_gradient(x).max(options.axis, keepdims=True)
    unit = jnp.where(top > 1 / SHRINK, SHRINK**2, jnp.ones_like(top))
    return _shares(jax.nn.relu(x) * unit, EPSILON * unit, options.axis)


def _exp_shares(options: Normalization, x: jax.Array) -> jax.Array:
    """Without subtract_max, both sides of the quotient are divided by `exp(max(top, 0))`."""
    top = x.max(options.axis, keepdims=True)
    if options.subtract_max:
        return _shares(jnp.exp(x - jnp.where(top == -jnp.inf, 0, top)), EPSILON, options.axis)
    top = jnp.maximum(lax.stop_gradient(top), 0)
    return _shares(jnp.exp(x - top), EPSILON * jnp.exp(-top), options.axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _shares(parts: jax.Array, epsilon: jax.Array | float, axis: int) -> jax.Array:
    return parts / (epsilon + parts.sum(axis, keepdims=True))


@_shares.defjvp
def _shares_jvp(axis: int, args: Arrays, tangents: Arrays) -> tuple:
    """JAX's own rule would square the divisor, which can overflow. `epsilon` is a constant."""
    (parts, epsilon), change, y = args, tangents[0], _shares(*args, axis)
    inverse = 1 / (epsilon + parts.sum(axis, keepdims=True))
    return y, change * inverse - y * (change * inverse).sum(axis, keepdims=True)


def _exact(options: Normalization, x: jax.Array) -> jax.Array:
    return (_exp_shares if options.softmax else _relu_shares)(options, x)


_darknet = jax.custom_jvp(_exact, nondiff_argnums=(0,))


@_darknet.defjvp
def _darknet_jvp(options: Normalization, args: Arrays, tangents: Arrays) -> tuple:
    y = _darknet(options, *args)
    return y, tangents[0] * (y * (1 - y) if options.softmax else jnp.where(y > 0, y, 1))


def _normalized(options: Normalization, x: jax.Array) -> jax.Array:
    function = _darknet if options.darknet else _exact
    return function(options, x.astype(checks.compute_dtype(x))).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalized_softmax(options: Normalization, x: jax.Array) -> jax.Array:
    """Only the derivative, which looks for the maximum in `x` again, needs a copy of it."""
    return on_materialized(functools.partial(_normalized, options), x)


@_normalized_softmax.defjvp
def _normalized_softmax_jvp(options: Normalization, args: Arrays, tangents: Arrays) -> tuple:
    return jax.jvp(lambda x: _normalized(options, materialize(x)), args, tangents)


def normalize(options: Normalization, x: jax.Array) -> Arrays:
    return ((_normalized_softmax if options.softmax else _normalized)(options, x),)
