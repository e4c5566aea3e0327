"""The public causal convolution."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.activations.api import check_name
from jax_ops._src.causal_conv import op
from jax_ops._src.causal_conv.options import Operands
from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation


@overload
def causal_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: str = ...,
    segment_ids: ArrayLike | None = ...,
    state: ArrayLike | None = ...,
    return_state: Literal[False] = ...,
    lengths: ArrayLike | None = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...


@overload
def causal_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: str = ...,
    segment_ids: ArrayLike | None = ...,
    state: ArrayLike | None = ...,
    return_state: Literal[True],
    lengths: ArrayLike | None = ...,
    implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def causal_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: str = ...,
    segment_ids: ArrayLike | None = ...,
    state: ArrayLike | None = ...,
    return_state: bool,
    lengths: ArrayLike | None = ...,
    implementation: Implementation = ...,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def causal_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str = "linear",
    segment_ids: ArrayLike | None = None,
    state: ArrayLike | None = None,
    return_state: bool = False,
    lengths: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The short depthwise convolution of Mamba and the linear-attention models.

    In each channel, `y[t] = activation(bias + sum(kernel[j] * x[t - (k - 1) + j]))`. The sum and
    the activation are in at least float32, and the result is rounded once.

    Args:
      x: `(N, T, C)`.
      kernel: `(k, C)`, or Flax's `(k, 1, C)`. Its last tap weighs the current step.
      bias: `(C,)`, or None for 0.
      activation: Any name that `jax_ops.activation` takes, such as `"silu"`.
      segment_ids: Integers `(N, T)` that pack several sequences into a row. A new one starts
        wherever the id changes, and sees zeros before it, even if what stands there is NaN.
      state: `(N, k - 1, C)`: the steps before `x`, oldest first, or None for zeros. It belongs to a
        row's first sequence, and is differentiable.
      return_state: Whether to return the state for the next piece too.
      lengths: Integers `(N,)` from 0 to `T`, for rows that are padded on the right. The returned
        state is then the one after so many steps, and `y` does not change. A length out of range
        makes its row of that state NaN, and that row passes no gradient back.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      `y`, with the shape and dtype of `x`, or with `return_state` the pair `(y, state)`. That state
      has the dtype of `x`, and holds only steps of a row's last sequence, after zeros if it is
      short.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x, ids = jnp.array([1.0, 2, 3, 4]).reshape(1, 4, 1), jnp.array([[0, 0, 1, 1]])
      >>> print(jax_ops.causal_conv(x, jnp.ones((2, 1)), segment_ids=ids).ravel())
      [1. 3. 3. 7.]
    """
    x = checks.floating("x", x)
    if x.ndim != 3:
        hint = ". Perhaps it lacks its batch axis, or a single step its axis T" * (x.ndim == 2)
        raise ValueError(f"x must have shape (N, T, C), got {x.shape}{hint}")
    batch, steps, channels = x.shape
    checks.size("the number of steps of x", steps, 0, op.MAX_SIZE)
    checks.size("the number of channels of x", channels, 0, op.MAX_SIZE)

    kernel = checks.floating("kernel", kernel)
    if kernel.shape[1:] not in ((channels,), (1, channels)):
        raise ValueError(
            f"kernel must have shape (k, {channels}) or (k, 1, {channels}), got {kernel.shape}"
        )
    taps = checks.integer("the number of taps of kernel", kernel.shape[0], 1, op.MAX_SIZE)
    kernel = jnp.squeeze(kernel, 1) if kernel.ndim == 3 else kernel

    if bias is not None:
        bias = _shaped("bias", checks.floating("bias", bias), "(C,)", (channels,))
    if segment_ids is not None:
        # Not `checks.indices`: ids that differ must stay different, however large they are.
        ids = checks.array("segment_ids", segment_ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"segment_ids must have an integer dtype, got {ids.dtype}")
        segment_ids = _shaped("segment_ids", ids, "(N, T)", (batch, steps))
    if state is not None:
        shape = batch, taps - 1, channels
        state = _shaped("state", checks.floating("state", state), "(N, k - 1, C)", shape)
    if lengths is not None:
        lengths = _shaped("lengths", checks.indices("lengths", lengths), "(N,)", (batch,))

    name = check_name(activation, "activation")
    return_state = checks.flag("return_state", return_state)
    operands = Operands(x, kernel, bias, segment_ids, state, lengths if return_state else None)
    y, *kept = op.causal_conv(operands, name, return_state, implementation)
    return (y, kept[0]) if return_state else y


def _shaped(name: str, array: jax.Array, axes: str, shape: tuple[int, ...]) -> jax.Array:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {shape}, got {array.shape}")
    return array
