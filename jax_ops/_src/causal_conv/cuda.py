"""The calls of the causal convolution's kernels."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.causal_conv import reference
from jax_ops._src.causal_conv.options import Operands, Options
from jax_ops._src.core import extension
from jax_ops._src.core.op import Arrays, merge
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of

VmapSizes = Sequence[int | None]

BUSY_CHANNELS = 2**19  # About the most that a large card works on at once.


def _whole(array: jax.Array | None, vmap_size: int) -> jax.Array:
    """Along the whole vmap axis, or an empty array for one that is not given."""
    if array is None:
        return jnp.zeros(0, "float32")
    return fold(array, vmap_size, (vmap_size, *array.shape[1:]))


def _buffers(operands: Operands, vmap_size: int) -> list[jax.Array]:
    if (ids := operands.ids) is not None:
        if ids.dtype.itemsize > 4:  # Counts the changes, since a cast could make two ids equal.
            changes = ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], 2)
            ids = jnp.cumsum(changes, 2, "int32")
        operands = operands._replace(ids=ids.astype("int32"))
    return [_whole(operand, vmap_size) for operand in operands]


def _type(like: jax.Array, wanted: bool = True) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape if wanted else (0,), like.dtype)


def _scratch_bytes(x: jax.Array, kernel: jax.Array) -> Any:
    """Room for the partial sums of many bands of steps. The launcher takes as many as it can use.

    Beyond the least that it needs, that is at most a byte for each value of `x`.
    """
    vmap_size, batch, steps, channels = x.shape
    band = 3 * (kernel.shape[1] + 1) * kernel.dtype.itemsize
    bands = batch * steps // band
    if all(isinstance(size, int) for size in x.shape):
        bands = min(bands, BUSY_CHANNELS // (vmap_size * channels))
    return vmap_size * channels * band * (bands + 1)


def forward(options: Options, vmap_sizes: VmapSizes, *args: jax.Array) -> Arrays:
    operands = options.operands(args)
    *buffers, _ = x, kernel, *_ = _buffers(operands, vmap_size_of(args))
    # The kernels end with a row's last steps in hand. Any other state is a small gather.
    gathered = options.return_state and (operands.lengths is not None or 0 in x.shape)
    y = state = x
    if 0 not in x.shape:
        shape = *x.shape[:2], kernel.shape[1] - 1, x.shape[3]
        wanted = options.return_state and not gathered
        types = _type(x), jax.ShapeDtypeStruct(shape if wanted else (0,), x.dtype)
        y, state = extension.call(
            "causal_conv_forward", types, *buffers, formula=options.activation
        )
    if gathered:
        whole = jax.tree.map(lambda array: _whole(array, len(x)), operands)
        state = jax.vmap(reference.next_state)(whole)
    return (y, state)[: len(vmap_sizes)]


def backward(options: Options, vmap_sizes: VmapSizes, *args: jax.Array) -> Arrays:
    count, vmap_size = sum(options.given), vmap_size_of(args)
    sizes = merge(options.given, vmap_sizes, [None] * len(options.given))
    originals = args[:count]
    if sizes[0] not in (None, vmap_size) or sizes[4] not in (None, vmap_size):
        # The gradient of data that the vmap axis shares is a sum, which comes before the rounding.
        real = args[1].dtype
        args = tuple(a.astype(real) if a.dtype == args[0].dtype else a for a in args)
    operands = options.operands(args[:count])
    buffers = x, kernel, bias, _, state, lengths = _buffers(operands, vmap_size)
    cotangent, d_next_state = (_whole(c, vmap_size) for c in (*args[count:], None)[:2])

    if 0 in x.shape:
        d_x, d_kernel, d_bias, d_state = map(jnp.zeros_like, (x, kernel, bias, state))
        d_state = d_next_state if options.return_state else d_state
        if operands.lengths is not None:
            d_state = jnp.where(lengths[..., None, None] == 0, d_state, 0)
    else:
        types = [_type(buffers[i], sizes[i] is not None) for i in (0, 1, 2, 4)]
        d_x, d_kernel, d_bias, d_state, _ = extension.call(
            "causal_conv_backward",
            [*types, extension.scratch(_scratch_bytes(x, kernel))],
            *buffers,
            cotangent,
            d_next_state,
            formula=options.activation,
        )
    gradients: Any = compress((d_x, d_kernel, d_bias, None, d_state, None), options.given)
    triples = zip(gradients, vmap_sizes, originals, strict=True)
    return tuple(unfold(g, vmap_size, size, like) for g, size, like in triples if size is not None)
