"""The public activations: plain, gated, after a scale and a bias, and normalising over channels."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.activations import op
from jax_ops._src.activations.formulas import ALIASES, ALPHAS, NAMES
from jax_ops._src.activations.options import Activation, Normalization
from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rows import kernels as row_kernels


def check_name(name: str, argument: str = "name") -> str:
    name = checks.choice(argument, name, (*NAMES, *ALIASES))
    return ALIASES.get(name, name)


def check_formula(name: str, alpha: float | None, argument: str = "name") -> tuple[str, float]:
    """The name and the alpha of an `Activation`."""
    known = check_name(name, argument)
    if alpha is None:
        return known, ALPHAS.get(known, 0.0)
    if known not in ALPHAS:
        raise ValueError(
            f"alpha must be None for {argument}={name!r}, since only {', '.join(ALPHAS)} take one, "
            f"got {alpha!r}"
        )
    alpha = checks.number("alpha", alpha)
    if 0 < abs(alpha) < 2**-126:
        raise ValueError(f"alpha must be 0 or at least 2**-126 in magnitude, got {alpha}")
    # A slope of 0 times an infinite x would be NaN.
    if (known, alpha) == ("leaky_relu", 0):
        raise ValueError(f"alpha must not be 0 for {argument}={name!r}. Use 'relu'")
    return ("relu", 0.0) if (known, alpha) == ("leaky", 0) else (known, alpha)


def activation(
    x: ArrayLike, name: str, *, alpha: float | None = None, implementation: Implementation = None
) -> jax.Array:
    """One of Darknet's activations, with its true derivative.

    An infinite `x` gives the limit, and NaN gives NaN. A piecewise linear function has a finite
    slope at NaN, as in `jax.nn`.

    Args:
      x: An array of any shape.
      name: In any letter case, one of linear, logistic (or sigmoid), loggy, tanh, relu, relu6,
        hardtan, leaky (or revleaky), relie, ramp, lhtan, plse, stair, elu, selu, gelu, gelu_exact,
        swish (or silu), hard_swish, mish, hard_mish, maximum and leaky_relu. Each is also a
        function in `jax_ops.activations`, whose docstring has the formula.
      alpha: A Python number that replaces the slope of leaky or leaky_relu below 0, or scales the
        negative side of elu. The other names refuse it.
      implementation: `"cuda"` or `"xla"`. None takes the reference, which XLA fuses into its
        neighbours.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.activation(jnp.array([-10.0, 2.0]), "leaky"))
      [-1.  2.]
    """
    x = checks.floating("x", x)
    return op.elementwise("activation", Activation(*check_formula(name, alpha)), implementation, x)


def gated_activation(
    x: ArrayLike | Sequence[ArrayLike],
    name: str = "linear",
    *,
    alpha: float | None = None,
    axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(a, name) * b`. With `"swish"` that is SwiGLU.

    Args:
      x: A pair `(a, b)` of one shape, or an array whose halves along `axis` they are. Unlike in
        `jax.nn.glu`, the first half is the activated one.
      name: As for `activation`.
      alpha: As for `activation`.
      axis: The axis to split. A pair ignores it.
      implementation: `"cuda"` or `"xla"`. None takes the reference, which XLA can fuse, except for
        the backward pass of one array.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.gated_activation(jnp.array([-1.0, 2, 3, 4]), "relu"))
      [0. 8.]
    """
    formula, implementation = check_formula(name, alpha), checks.implementation(implementation)
    if isinstance(x, tuple | list):
        if len(x) != 2:
            raise TypeError(f"x must be an array or a pair of arrays, got {len(x)} entries")
        a, b = (checks.floating("x", half) for half in x)
        if a.shape != b.shape:
            raise ValueError(f"x must be a pair of one shape, got {a.shape} and {b.shape}")
        dtype = checks.common_dtype(a.dtype, b.dtype)
        pair = a.astype(dtype), b.astype(dtype)
        y = op.elementwise("gated_activation", Activation(*formula), implementation, *pair)
        return y.astype(a.dtype)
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
    return op.elementwise("gated_activation", Activation(*formula, axis), implementation, x)


def scale_bias_activation(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    name: str,
    *,
    alpha: float | None = None,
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
      alpha: As for `activation`.
      channel_axis: -1 or 1.
      implementation: `"cuda"` or `"xla"`. None takes the reference, which XLA can fuse, except for
        the backward pass of a curved activation.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.scale_bias_activation(jnp.ones(2), jnp.array([-2.0, 3]), None, "relu"))
      [0. 3.]
    """
    x = checks.floating("x", x)
    options = Activation(*check_formula(name, alpha), checks.channel_axis(channel_axis, x.shape))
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
        checks.integer("the number of channels of x", x.shape[axis], 1, row_kernels.MAX_CLASSES)
    darknet = checks.choice("gradient", gradient, ("exact", "darknet")) == "darknet"
    return op.normalize(Normalization(axis, softmax, subtract_max, darknet), implementation, x)
