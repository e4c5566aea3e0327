"""The public activations: plain, gated, after a scale and a bias, and normalising over channels."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.activations import op
from jax_ops._src.activations.formulas import ALIASES, NAMES
from jax_ops._src.activations.op import Activation, Normalization
from jax_ops._src.core import checks, rows
from jax_ops._src.core.dispatch import Implementation


def check_name(name: str, argument: str = "name") -> str:
    name = checks.choice(argument, name, (*NAMES, *ALIASES))
    return ALIASES.get(name, name)


def activation(x: ArrayLike, name: str, *, implementation: Implementation = None) -> jax.Array:
    """One of Darknet's activations, with its true derivative.

    An infinite `x` gives the limit, and NaN gives NaN.

    Args:
      x: An array of any shape.
      name: In any letter case, one of linear, logistic (or sigmoid), loggy, tanh, relu, relu6,
        hardtan, leaky, relie, ramp, lhtan, plse, stair, elu, selu, gelu, swish (or silu) and mish.
        Each is also a function in `jax_ops.activations`, whose docstring has the formula.
      implementation: `"cuda"` or `"xla"`. None means `"xla"`, since XLA then fuses the activation
        into its neighbours.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.activation(jnp.array([-10.0, 2.0]), "leaky"))
      [-1.  2.]
    """
    x = checks.floating("x", x)
    return op.elementwise("activation", Activation(check_name(name)), implementation, x)


def gated_activation(
    x: ArrayLike | Sequence[ArrayLike],
    name: str = "linear",
    *,
    axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(a, name) * b`. With `"swish"` that is SwiGLU.

    Args:
      x: A pair `(a, b)` of one shape, or an array whose halves along `axis` they are. Unlike in
        `jax.nn.glu`, the first half is the activated one.
      name: As for `activation`.
      axis: The axis to split. A pair ignores it.
      implementation: `"cuda"` or `"xla"`. None takes the kernels for one array, wherever they can
        run, and the reference for a pair.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.gated_activation(jnp.array([-1.0, 2, 3, 4]), "relu"))
      [0. 8.]
    """
    name, implementation = check_name(name), checks.implementation(implementation)
    if isinstance(x, tuple | list):
        if len(x) != 2:
            raise TypeError(f"x must be an array or a pair of arrays, got {len(x)} entries")
        a, b = (checks.floating("x", half) for half in x)
        if a.shape != b.shape:
            raise ValueError(f"x must be a pair of one shape, got {a.shape} and {b.shape}")
        dtype = checks.common_dtype(a.dtype, b.dtype)
        pair = a.astype(dtype), b.astype(dtype)
        return op.elementwise("gated_activation", Activation(name), implementation, *pair).astype(
            a.dtype
        )
    x = checks.floating("x", x)  # type: ignore[arg-type]
    axis = checks.axis("axis", axis, "x", x.shape)
    if x.shape[axis] % 2:
        raise ValueError(f"x must have an even length along axis {axis}, got {x.shape}")
    if isinstance(half := math.prod(x.shape[axis:]) // 2, int) and half > checks.INT32_MAX:
        if implementation == "cuda":
            raise ValueError(
                f"x must have halves of less than 2**31 values from axis {axis} on for "
                f'implementation="cuda", got {x.shape}'
            )
        implementation = "xla"
    return op.elementwise("gated_activation", Activation(name, axis), implementation, x)


def scale_bias_activation(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    name: str,
    *,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(x * scale + bias, name)`: the tail of a Darknet convolution block.

    The kernel makes all three gradients in one pass over the data, reproducibly.

    Args:
      x: `(N, *spatial, C)` or a bare `(C,)`, or with `channel_axis=1` `(N, C, *spatial)`.
      scale: `(C,)`, or None for 1.
      bias: `(C,)`, or None for 0.
      name: As for `activation`.
      channel_axis: -1 or 1.
      implementation: `"cuda"` or `"xla"`. None takes the reference, which XLA can fuse, except for
        the backward pass of an activation that is not piecewise linear.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.scale_bias_activation(jnp.ones(2), jnp.array([-2.0, 3]), None, "relu"))
      [0. 3.]
    """
    x = checks.floating("x", x)
    options = Activation(check_name(name), checks.channel_axis(channel_axis, x.shape))
    assert options.axis is not None
    channels = x.shape[options.axis]
    if isinstance(channels, int):
        checks.integer("the number of channels of x", channels, 0, op.MAX_CHANNELS)

    def per_channel(argument: str, value: ArrayLike | None, default: int) -> jax.Array:
        if value is None:
            return jnp.full(channels, default, x.dtype)
        array = checks.floating(argument, value)
        if array.shape != (channels,):
            raise ValueError(f"{argument} must have shape ({channels},), got {array.shape}")
        return array

    parameters = per_channel("scale", scale, 1), per_channel("bias", bias, 0)
    return op.scale_bias(options, implementation, x, *parameters)


def normalize_channels(
    x: ArrayLike,
    *,
    gradient: str = "exact",
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """`relu(x) / (1e-4 + sum(relu(x)))` over the channels.

    Args:
      x: `(N, *spatial, C)` or a bare `(C,)`, or with `channel_axis=1` `(N, C, *spatial)`.
      gradient: `"exact"`, or `"darknet"` for the stand-in that Darknet trains with. For the result
        `y` and its cotangent `g`, that is `g * y` where `y > 0`, and `g` elsewhere.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.normalize_channels(jnp.array([1.0, -5, 3])).round(2))
      [0.25 0.   0.75]
    """
    return _normalize(x, False, False, gradient, channel_axis, implementation)


def normalize_channels_softmax(
    x: ArrayLike,
    *,
    subtract_max: bool = True,
    gradient: str = "exact",
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """`exp(x - m) / (1e-4 + sum(exp(x - m)))` over the channels. It never overflows.

    Args:
      x: As for `normalize_channels`.
      subtract_max: Whether `m` is the maximum over the channels, or 0.
      gradient: `"exact"`, which includes the path through `m` and shares it equally between ties,
        or `"darknet"` for `g * y * (1 - y)`.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.
    """
    subtract_max = checks.flag("subtract_max", subtract_max)
    return _normalize(x, True, subtract_max, gradient, channel_axis, implementation)


def _normalize(
    x: ArrayLike,
    softmax: bool,
    subtract_max: bool,
    gradient: str,
    channel_axis: int,
    implementation: Implementation,
) -> jax.Array:
    x = checks.floating("x", x)
    axis = checks.channel_axis(channel_axis, x.shape)
    if isinstance(x.shape[axis], int):
        checks.integer("the number of channels of x", x.shape[axis], 1, rows.MAX_CLASSES)
    darknet = checks.choice("gradient", gradient, ("exact", "darknet")) == "darknet"
    return op.normalize(Normalization(axis, softmax, subtract_max, darknet), implementation, x)
