"""The public activations: plain, after a scale and a bias, and gated."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import checks, dispatch, sharding
from jax_ops._core.dispatch import Implementation
from jax_ops._core.op import Op, numbered
from jax_ops.activations import kernels, lowering
from jax_ops.activations.formulas import ALIASES, CURVED, NAMES
from jax_ops.activations.options import Activation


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
      implementation: `"cuda"`, `"xla"`, or None for the one that makes a network faster.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.activation(jnp.array([-10.0, 2.0]), "leaky"))
      [-1.  2.]
    """
    x = checks.floating("x", x)
    return _elementwise("activation", Activation(check_name(name)), implementation, x)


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
      name, implementation: As for `activation`.
      axis: The axis to split. A pair ignores it.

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
        return _elementwise("gated_activation", Activation(name), implementation, *pair).astype(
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
    return _elementwise("gated_activation", Activation(name, axis), implementation, x)


def _elementwise(
    name: str, options: Activation, implementation: Implementation, *args: jax.Array
) -> jax.Array:
    axes = numbered("axis", args[0].ndim)
    if options.axis is None and implementation is None:
        implementation = "xla"  # XLA fuses it into its neighbours, which no kernel can beat.
    op = Op(
        name=name,
        options=options,
        ins=(axes,) * len(args),
        outs=(tuple("half" if a == options.axis else axis for a, axis in enumerate(axes)),),
        split=tuple(axis for a, axis in enumerate(axes) if a != options.axis),
        batch=None,
        lowering=lowering.elementwise,
        forward=kernels.elementwise,
        backward=kernels.elementwise_backward,
    )
    return dispatch.run(op, implementation, *args)[0]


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
      channel_axis: -1 or 1.
      name, implementation: As for `activation`.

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
        checks.integer("the number of channels of x", channels, 0, kernels.MAX_PERIOD)

    def per_channel(argument: str, value: ArrayLike | None, default: int) -> jax.Array:
        if value is None:
            return jnp.full(channels, default, x.dtype)
        array = checks.floating(argument, value)
        if array.shape != (channels,):
            raise ValueError(f"{argument} must have shape ({channels},), got {array.shape}")
        return array

    parameters = per_channel("scale", scale, 1), per_channel("bias", bias, 0)
    real, axes = checks.compute_dtype(x, *parameters), numbered("axis", x.ndim)
    # XLA fuses the forward pass into its neighbours. It loses the backward one, except for lines.
    if implementation is None and options.name not in CURVED:
        implementation = "xla"
    op = Op(
        name="scale_bias_activation",
        options=options,
        ins=(axes, (axes[options.axis],), (axes[options.axis],)),
        outs=(axes,),
        split=axes,
        batch=axes[0] if options.axis else None,
        lowering=lowering.scale_bias,
        forward=None if implementation is None else kernels.scale_bias,
        backward=kernels.scale_bias_backward,
    )
    data = x if checks.compute_dtype(x) == real else x.astype(real)
    (y,) = dispatch.run(op, implementation, data, *(p.astype(real) for p in parameters))
    return sharding.like(y.astype(x.dtype), x)
