"""The causal convolution in plain `jnp`: a sum of shifted copies, in the kernel's dtype."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.activations.api import activation
from jax_ops._src.causal_conv.options import Operands, Options
from jax_ops._src.core import checks
from jax_ops._src.core.op import Arrays


def _starts(operands: Operands) -> jax.Array:
    """For each step of the state and of `x`, whether it is cut off from the step before it."""
    x, kernel, _, ids, state, _ = operands
    starts = (lax.broadcasted_iota("int32", (1, x.shape[1], 1), 1) == 0) & (state is None)
    if ids is not None:
        starts |= (ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], 1))[..., None]
    return jnp.pad(starts, ((0, 0), (len(kernel) - 1, 0), (0, 0)))


def causal_conv(options: Options, *args: jax.Array) -> Arrays:
    operands = x, kernel, bias, _, state, _ = options.operands(args)
    steps, lags, starts = x.shape[1], len(kernel) - 1, _starts(operands)
    wide = x.astype(kernel.dtype)
    if state is None:
        history = jnp.pad(wide, ((0, 0), (lags, 0), (0, 0)))
    else:
        state = state.astype(kernel.dtype)
        history = jnp.concatenate([state, wide], 1)

    def delayed(array: jax.Array, lag: int) -> jax.Array:
        return lax.slice_in_dim(array, lags - lag, lags - lag + steps, axis=1)

    z = kernel[None, None, lags] * wide
    if bias is not None:
        z += bias[None, None]
    hidden = jnp.zeros((), bool)
    for lag in range(1, lags + 1):
        hidden |= delayed(starts, lag - 1)
        # Masking both factors keeps another sequence's NaN out of the sum and of both gradients.
        tap = jnp.where(hidden, 0, kernel[None, None, lags - lag])
        z += tap * jnp.where(hidden, 0, delayed(history, lag))
    y = activation(z, options.activation, implementation="xla").astype(x.dtype)
    if not options.return_state:
        return (y,)
    return y, next_state(operands._replace(x=wide, state=state)).astype(x.dtype)


def _last(before: jax.Array, array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """What takes the place of `before` once so many steps of `array` have followed it."""
    lags, steps = before.shape[1], array.shape[1]
    if lengths is None:
        tail = lax.slice_in_dim(array, steps - jax.core.min_dim(steps, lags), steps, axis=1)
        return lax.slice_in_dim(jnp.concatenate([before, tail], 1), -lags, None, axis=1)

    def take(source: jax.Array, index: jax.Array) -> jax.Array:
        index = jnp.clip(index, 0, source.shape[1] - 1)
        return jnp.take_along_axis(source, index, 1, mode="promise_in_bounds")

    at = lengths[:, None, None] + lax.broadcasted_iota("int32", (1, lags, 1), 1)
    return jnp.where(at < lags, take(before, at), take(array, at - lags))


def next_state(operands: Operands) -> jax.Array:
    """The last steps of each row's last sequence, after zeros."""
    x, kernel, _, ids, state, lengths = operands
    (batch, steps, channels), lags = x.shape, len(kernel) - 1
    if state is None:
        state = jnp.zeros_like(x, shape=(batch, lags, channels))
    if 0 not in (steps, lags):
        state = _last(state, x, lengths)
        if ids is not None:
            ids = ids[..., None]
            ids = _last(jnp.broadcast_to(ids[:, :1], (batch, lags, 1)), ids, lengths)
            others = lax.cumsum((ids != ids[:, -1:]).astype("int32"), 1, reverse=True)
            state = jnp.where(others > 0, 0, state)
    if lengths is None:
        return state
    return checks.nan_where(((lengths < 0) | (lengths > steps))[:, None, None], state)
