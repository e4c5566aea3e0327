"""Turns any nest of `vmap` axes into the one leading axis that kernels take."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ops._src.core.call import Call
from jax_ops._src.core.op import Arrays, Axes


def vmap_size_of(arrays: Arrays) -> int:
    """The length of the vmap axis, given a kernel's arrays, of which some may be shared."""
    return next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)


def fold(array: jax.Array, vmap_size: int, shape: Sequence[int]) -> jax.Array:
    """An operand along the whole vmap axis, even if it is shared, in a kernel's shape."""
    return jnp.broadcast_to(array, (vmap_size, *array.shape[1:])).reshape(shape)


def unfold(array: jax.Array, vmap_size: int, wanted: int | None, like: jax.Array) -> jax.Array:
    """A kernel's result in the form of `like`, with a vmap axis of `wanted`: whole, or summed."""
    array = array.reshape(vmap_size, *like.shape[1:])
    return (array if wanted == vmap_size else array.sum(0, keepdims=True)).astype(like.dtype)


def launch(call: Call, *args: jax.Array) -> Arrays:
    """Runs the kernel of `call` on one device's arrays."""
    size = {
        axis: n
        for axes, arg in zip(call.ins, args, strict=True)
        for axis, n in zip(axes, arg.shape, strict=True)
    }
    # An axis that occurs in the same arrays as the batch axis is only more of the batch.
    everywhere = call.ins + call.outs
    merged = tuple(
        name
        for name in call.vmap_axes
        if all((name in axes) == (call.op.batch in axes) for axes in everywhere)
    )
    kept = tuple(name for name in call.vmap_axes if name not in merged)

    def length(axes: Axes) -> int:
        return math.prod(size[name] for name in kept) if set(axes) & set(kept) else 1

    def pack(axes: Axes, array: jax.Array) -> jax.Array:
        own = [name for name in kept + merged if name in axes]
        inner = list(array.shape[len(own) :])
        array = jnp.moveaxis(array, [axes.index(name) for name in own], range(len(own)))
        rest = array.shape[len(set(own) - set(merged)) :]
        if set(axes) & set(kept):
            array = array.reshape(*(size[name] if name in axes else 1 for name in kept), *rest)
            array = jnp.broadcast_to(array, (*(size[name] for name in kept), *rest))
        if call.op.batch in axes:
            inner[0] *= math.prod(size[name] for name in merged)
        return array.reshape(length(axes), *inner)

    def unpack(axes: Axes, array: jax.Array) -> jax.Array:
        outer, inner = kept if set(axes) & set(kept) else (), array.shape[1:]
        if call.op.batch in axes:
            outer, inner = outer + merged, (size[call.op.batch], *inner[1:])
        array = array.reshape((*(size[name] for name in outer), *inner))
        if absent := [i for i, name in enumerate(outer) if name not in axes]:
            array = array.sum(absent)
        own = [name for name in outer if name in axes]
        return jnp.moveaxis(array, range(len(own)), [axes.index(name) for name in own])

    results = call.kernel([length(axes) for axes in call.outs], *map(pack, call.ins, args))
    return tuple(unpack(axes, result) for axes, result in zip(call.outs, results, strict=True))
