"""The activations as ops: their axes, and where the default leaves them to XLA.

XLA's own loop is slow on some shapes. A thread takes 4 elements if 4 divides the array's size, else
2 or 1, and with under 8 bytes it cannot keep memory busy. It also loads them one by one if they can
straddle two items of the first axis: in a half type, where an item is no multiple of 4 elements and
the size none of 512. On an H100, `scale_bias_activation` with `swish` on 158 million bfloat16
elements takes 0.23 ms forward with 96 channels, and 0.75 ms if every axis is odd, where the kernel
takes 0.24. The default leaves those shapes to XLA all the same: a block usually has such a loop
anyway, which the activation joins, and in a convolution block the kernels added 3 to 16%.
"""

import jax

from jax_ops._src.activations import cuda, reference
from jax_ops._src.activations.formulas import CURVED
from jax_ops._src.activations.options import Activation, Normalization
from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Op, numbered

MAX_CHANNELS = cuda.MAX_PERIOD


def elementwise(
    name: str, options: Activation, implementation: Implementation, *args: jax.Array
) -> jax.Array:
    axes = numbered("axis", args[0].ndim)
    # XLA fuses the forward pass into its neighbours, which no kernel can beat. It loses only the
    # backward pass of a split array, whose gradient it has to join.
    fused = implementation is None
    if fused and options.axis is None:
        implementation = "xla"
    op = Op(
        name=name,
        options=options,
        ins=(axes,) * len(args),
        outs=(tuple("half" if a == options.axis else axis for a, axis in enumerate(axes)),),
        independent=tuple(axis for a, axis in enumerate(axes) if a != options.axis),
        batch=None,
        reference=reference.elementwise,
        forward=None if fused else cuda.elementwise,
        backward=cuda.elementwise_backward,
    )
    return dispatch.run(op, implementation, *args)[0]


def scale_bias(
    options: Activation, implementation: Implementation, x: jax.Array, *parameters: jax.Array
) -> jax.Array:
    assert options.axis is not None
    real, axes = checks.compute_dtype(x, *parameters), numbered("axis", x.ndim)
    data = x if checks.compute_dtype(x) == real else x.astype(real)
    # XLA fuses the forward pass into its neighbours. It loses the backward one, except for lines.
    fused = implementation is None
    if fused and options.name not in CURVED:
        implementation = "xla"
    op = Op(
        name="scale_bias_activation",
        options=options,
        ins=(axes, (axes[options.axis],), (axes[options.axis],)),
        outs=(axes,),
        independent=axes,
        batch=axes[0] if options.axis else None,
        reference=reference.scale_bias,
        forward=None if fused else cuda.scale_bias,
        backward=cuda.scale_bias_backward,
    )
    (y,) = dispatch.run(op, implementation, data, *(p.astype(real) for p in parameters))
    return sharding.like(y.astype(x.dtype), x)


def normalize(options: Normalization, implementation: Implementation, x: jax.Array) -> jax.Array:
    axis, axes = options.axis, numbered("axis", x.ndim)
    op = Op(
        name="normalize_channels" + "_softmax" * options.softmax,
        options=options,
        ins=(axes,),
        outs=(axes,),
        independent=axes[:axis] + axes[axis + 1 :],
        batch=None,
        reference=reference.normalize,
        forward=cuda.normalize,
        backward=cuda.normalize,
    )
    return dispatch.run(op, implementation, x)[0]
