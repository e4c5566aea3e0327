"""The activations as ops: their options and axes, and where the default leaves them to XLA."""

import dataclasses
import math

import jax

from jax_ops._src.activations import cuda, reference
from jax_ops._src.activations.formulas import CURVED
from jax_ops._src.core import checks, dispatch, sharding, tracers
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Op, numbered

MAX_CHANNELS = cuda.MAX_PERIOD
LONG_LOOP = 2**20  # Elements. In a shorter loop a kernel saves less than its launch costs.
LOOP_BLOCK = 512  # The elements of one block of XLA's loop: 4 for each of 128 threads.


@dataclasses.dataclass(frozen=True)
class Activation:
    """
    Attributes:
      name: One of `NAMES` in formulas.py.
      alpha: For the names in `ALPHAS`. Else 0.
      axis: That of the channels that are scaled, or that is split in halves. Else None.
    """

    name: str
    alpha: float
    axis: int | None = None


@dataclasses.dataclass(frozen=True)
class Normalization:
    axis: int
    softmax: bool
    subtract_max: bool
    darknet: bool


def _loop_is_slow(x: jax.Array) -> bool:
    """Whether XLA's loop over `x` would run well below the speed of memory.

    A symbolic size counts as fast, as most sizes are.
    """
    if not isinstance(x.size, int) or x.size < LONG_LOOP:
        return False
    # A thread takes 4, 2 or 1 elements: the most that divide their number. With less than 8 bytes,
    # it has too few on their way.
    narrow = math.gcd(x.size, 4) * x.dtype.itemsize < 8
    # Only a half type leaves no time for the index arithmetic of single elements.
    return narrow or (x.dtype.itemsize == 2 and _loop_is_scalar(x))


def _loop_is_scalar(x: jax.Array) -> bool:
    """Whether a thread of XLA's loop would check, index and load each of its elements by itself.

    The loop checks its bounds on the first axis that is longer than 1, unless its blocks are all
    full. It merges a thread's 4 elements only if they cannot straddle two items of that axis.
    """
    lengths = [length for length in x.shape if length > 1]
    return x.size % LOOP_BLOCK != 0 and len(lengths) > 1 and math.prod(lengths[1:]) % 4 != 0


def _kernel_saves_a_loop(*args: jax.Array) -> bool:
    """Whether it takes the place of a slow loop. One that makes its input would run anyway."""
    return _loop_is_slow(args[0]) and not any(map(tracers.can_fuse, args))


def elementwise(
    name: str, options: Activation, implementation: Implementation, *args: jax.Array
) -> jax.Array:
    axes = numbered("axis", args[0].ndim)
    identity = options.name == "linear" and len(args) == 1
    fused = options.axis is None and (identity or not _kernel_saves_a_loop(*args))
    if implementation is None and fused:
        implementation = "xla"  # XLA fuses it into its neighbours, which no kernel can beat.
    op = Op(
        name=name,
        options=options,
        ins=(axes,) * len(args),
        outs=(tuple("half" if a == options.axis else axis for a, axis in enumerate(axes)),),
        independent=tuple(axis for a, axis in enumerate(axes) if a != options.axis),
        batch=None,
        reference=reference.elementwise,
        forward=cuda.elementwise,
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
    fused = implementation is None and not _kernel_saves_a_loop(data)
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
