"""The passes of `conv` and `conv_transpose` on a GPU, each as a `Pass` for one of the forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_ops._src.conv import forms, rule
from jax_ops._src.conv.passes import FEATURES, IMAGE, KERNEL, Operands, Pass
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import vmap_size_of

if TYPE_CHECKING:
    from jax_ops._src.conv.op import Options


def _order(options: Options, place: int) -> tuple[int, ...]:
    """The axes of an array in the order of a `Pass`, with the vmap axis before the last."""
    rank = len(options.patches.image)
    if options.patches.channels_last:
        return (*range(1, rank + 2), 0, rank + 2)
    spatial = range(3, rank + 3)
    return (*spatial, 2, 0, 1) if place == KERNEL else (1, *spatial, 0, 2)


def _pass(options: Options, arrays: Operands, wanted: int) -> Pass:
    """From arrays with a vmap axis, which becomes more groups of the convolution."""
    count = vmap_size_of([array for place, array in enumerate(arrays) if place != wanted])

    def to_pass(place: int) -> Callable[[jax.Array], jax.Array]:
        def function(array: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(array, (count, *array.shape[1:]))
            array = array.transpose(_order(options, place))
            return array.reshape(*array.shape[:-2], count * array.shape[-1])

        return function

    whole = Pass(arrays, wanted, options.patches.window, count * options.groups, options.precision)
    return whole.mapped(Operands(*map(to_pass, range(3))))


def _run(options: Options, arrays: Operands, wanted: int, length: int) -> jax.Array:
    """The array in the place `wanted`, with a vmap axis of that length."""
    like = arrays[wanted]
    arrays = Operands(
        *(
            jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype) if place == wanted else a
            for place, a in enumerate(arrays)
        )
    )
    p, order = _pass(options, arrays, wanted), _order(options, wanted)
    shape = (length, *like.shape[1:])
    if any(0 in array.shape for array in p.arrays) or length == 0:
        return p.zeros(shape, like.dtype)
    result = forms.FORMS[rule.choose_kernel(p) if options.own_kernels else rule.choose(p)](p)
    result = result.reshape(*result.shape[:-1], p.groups // options.groups, like.shape[order[-1]])
    result = result.transpose([order.index(axis) for axis in range(result.ndim)])
    return result.sum(0, keepdims=True) if length == 1 else jnp.broadcast_to(result, shape)


def _result_type(options: Options, x: jax.Array, kernel: jax.Array) -> jax.ShapeDtypeStruct:
    patches = options.patches
    inner, outer = kernel.shape[-2:] if patches.channels_last else kernel.shape[2:0:-1]
    spatial, channels = (
        (patches.image, inner * options.groups)
        if options.transposed
        else (patches.positions, outer)
    )
    return jax.ShapeDtypeStruct((1, *patches.shape(x.shape[1], spatial, channels)), x.dtype)


def _places(options: Options) -> tuple[int, int, int]:
    """Those of the input, the kernel and the result."""
    return (FEATURES, KERNEL, IMAGE) if options.transposed else (IMAGE, KERNEL, FEATURES)


def forward(options: Options, vmap_sizes: Sequence[int], x: jax.Array, kernel: jax.Array) -> Arrays:
    arrays, places = (x, kernel, _result_type(options, x, kernel)), _places(options)
    return (_run(options, Operands(*(arrays[i] for i in places)), places[2], vmap_sizes[0]),)


def backward(options: Options, vmap_sizes: Sequence[int | None], *arrays: jax.Array) -> Arrays:
    places = _places(options)
    operands = Operands(*(arrays[i] for i in places))
    pairs = zip(places, vmap_sizes, strict=False)
    return tuple(_run(options, operands, place, n) for place, n in pairs if n is not None)
