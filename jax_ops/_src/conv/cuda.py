"""The passes of `conv` and `conv_transpose` on a GPU, each as a `Pass` for one of the forms."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.conv import forms, kernels, reference, resident, rule
from jax_ops._src.conv.options import Options
from jax_ops._src.conv.passes import FEATURES, IMAGE, KERNEL, Operands, Pass
from jax_ops._src.core import fusion
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of


def _order(options: Options, place: int) -> tuple[int, ...]:
    """The axes of an array in the order of a `Pass`, with the vmap axis before the last."""
    rank = len(options.patches.image)
    if options.patches.channels_last:
        return (*range(1, rank + 2), 0, rank + 2)
    spatial = range(3, rank + 3)
    return (*spatial, 2, 0, 1) if place == KERNEL else (1, *spatial, 0, 2)


def _pass(options: Options, arrays: Operands, wanted: int, count: int) -> Pass:
    """From arrays with a vmap axis, which becomes `count` times as many groups."""
    like = jax.ShapeDtypeStruct((1, *arrays[wanted].shape[1:]), arrays[wanted].dtype)
    arrays = Operands(*(like if place == wanted else a for place, a in enumerate(arrays)))
    whole = Pass(
        arrays, wanted, options.patches.window, count * options.groups, options.precision, count
    )
    return whole.mapped(Operands(*(functools.partial(_merge, options, i, count) for i in range(3))))


def _merge(options: Options, place: int, count: int, array: jax.Array) -> jax.Array:
    array = jnp.broadcast_to(array, (count, *array.shape[1:])).transpose(_order(options, place))
    return array.reshape(*array.shape[:-2], count * array.shape[-1])


def _split(options: Options, place: int, count: int, array: jax.Array, length: int) -> jax.Array:
    """Undoes `_merge`, to a vmap axis of that length."""
    order = _order(options, place)
    array = array.reshape(*array.shape[:-1], count, array.shape[-1] // count)
    array = array.transpose([order.index(axis) for axis in range(array.ndim)])
    if length < count:
        return array.sum(0, keepdims=True)
    return jnp.broadcast_to(array, (length, *array.shape[1:]))


def _form(options: Options, p: Pass, with_bias: bool = False) -> str | None:
    """None if the pass sums nothing."""
    if any(0 in array.shape for array in p.arrays):
        return None
    return rule.choose_kernel(p) if options.own_kernels else rule.choose(p, with_bias)


def _run(
    options: Options, arrays: Operands, wanted: int, length: int, bias: jax.Array | None = None
) -> jax.Array:
    """The array in the place `wanted`, with a vmap axis of that length."""
    given = [array for place, array in enumerate(arrays) if place != wanted]
    count = vmap_size_of(given if bias is None else [*given, bias])
    p = _pass(options, arrays, wanted, count)
    if length == 0 or count == 0:
        return p.zeros((length, *arrays[wanted].shape[1:]), p.result.dtype)
    form = _form(options, p, bias is not None)
    if bias is not None:
        bias = fold(bias, count, (p.result.shape[-1],))
        # XLA has cuDNN add a bias, and a residual behind it, only in the type of the result.
        bias = bias if form in forms.FUSED else bias.astype(options.bias_dtype)
    if form == "direct" and count == length == 1 and not options.patches.channels_last:
        # XLA transposes these itself, but only after it has given cuDNN the sum that follows.
        own = dataclasses.replace(p, arrays=arrays).mapped(Operands(*[lambda a: a[0]] * 3))
        result = reference.with_bias(forms.direct(own, options.patches), bias, False)[None]
    else:
        result = _split(options, wanted, count, forms.run(form, p, bias), length)
    # An update that has a transposition fused into it cannot work in place, so XLA would copy the
    # parameter and each of its moments. Behind a weight norm this layout is the one that costs.
    reordered = wanted == KERNEL and options.for_optimizer and form not in forms.FUSED
    return fusion.in_order(result) if reordered else result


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


def forward(
    options: Options, vmap_sizes: Sequence[int], x: jax.Array, kernel: jax.Array, *bias: jax.Array
) -> Arrays:
    arrays, places = (x, kernel, _result_type(options, x, kernel)), _places(options)
    return (_run(options, Operands(*(arrays[i] for i in places)), places[2], vmap_sizes[0], *bias),)


def _both_at_once(options: Options, arrays: Operands, lengths: Sequence[int]) -> Arrays | None:
    """The gradients of the input and the kernel, if one kernel can make them together."""
    place, count = _places(options)[0], vmap_size_of(arrays)
    p = _pass(options, arrays, place, count)
    if (form := _form(options, p)) is None or 0 in lengths:
        return None
    if form == "depthwise":
        both = kernels.depthwise_with_kernel
    elif place == IMAGE and not options.own_kernels and rule.is_resident(p):
        both = resident.gradients
    else:
        return None
    results = both(p, _merge(options, place, count, arrays[place]))
    triples = zip((place, KERNEL), results, lengths, strict=True)
    return [_split(options, place, count, result, n) for place, result, n in triples]


def backward(options: Options, vmap_sizes: Sequence[int | None], *arrays: jax.Array) -> Arrays:
    (x, kernel, *bias, cotangent), places = arrays, _places(options)
    patches = options.patches
    if options.for_optimizer and not patches.channels_last and patches.window.taps == 1:
        # XLA transposes this kernel for the input's gradient. It would do that in the optimizer's
        # update, which reads the parameter too, and could then not update in place.
        kernel = lax.optimization_barrier(kernel)
    operands = Operands(*((x, kernel, cotangent)[i] for i in places))
    wanted = {place: n for place, n in zip(places, vmap_sizes[:2], strict=False) if n is not None}
    gradients = _both_at_once(options, operands, [*wanted.values()]) if len(wanted) == 2 else None
    gradients = gradients or [_run(options, operands, place, n) for place, n in wanted.items()]
    if not bias or vmap_sizes[2] is None:
        return tuple(gradients)
    # XLA fuses this sum into whatever makes the cotangent.
    channels = cotangent.ndim - 1 if patches.channels_last else 2
    others = [axis for axis in range(1, cotangent.ndim) if axis != channels]
    sums = cotangent.sum(others, bias[0].dtype)
    count = vmap_size_of(arrays)
    return (
        *gradients,
        unfold(fold(sums, count, (count, sums.shape[1])), count, vmap_sizes[2], bias[0]),
    )
