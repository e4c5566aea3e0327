"""The ways to compute a pass of a convolution on a GPU. All give the same result."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.conv import chunks, depthwise, reference
from jax_ops._src.conv.passes import IMAGE, KERNEL, Form, Operands, Pass, same
from jax_ops._src.core import checks
from jax_ops._src.core.windows import Window
from jax_ops._src.im2col.op import Patches, col2im_kernel, im2col_kernel


def direct(p: Pass) -> jax.Array:
    """A strided convolution, or one of its own two gradients, which XLA hands to cuDNN.

    The gradients of `lax.conv_transpose` are the same sums, written in a way that XLA does not
    recognise.
    """
    image, kernel, features = p.arrays
    options = p.patches, p.groups, p.precision, p.wanted == IMAGE
    convolve = functools.partial(reference.on_lax, *options, on_shard=True)
    if p.wanted != KERNEL:
        return convolve(features if p.wanted == IMAGE else image, kernel)[0]
    zeros = p.zeros(kernel.shape, image.dtype)
    return jax.vjp(functools.partial(convolve, image), zeros)[1]((features,))[0]


def _columns(p: Pass) -> jax.Array:
    (image, kernel, features), window = p.arrays, p.window
    rows = features.shape[:-1]
    # JAX cannot always tell that a product of symbolic sizes is not negative.
    rows = (math.prod(rows),) if all(isinstance(n, int) for n in rows[1:]) else rows
    r = "rstu"[: len(rows)]
    size = dict(zip(r, rows, strict=True)) | {
        "k": window.taps,
        "g": p.groups,
        "c": kernel.shape[-2],
        "o": kernel.shape[-1] // p.groups,
    }
    axes = Operands(f"{r}kgc", "kcgo", f"{r}go")
    # One tap on every pixel: the image is its own columns.
    plain = window == _pointwise(len(window.size))
    arrays = p.arrays
    if p.wanted != IMAGE and not plain:
        arrays = arrays._replace(image=im2col_kernel(p.patches, image))
    given = [place for place in range(3) if place != p.wanted]
    product = jnp.einsum(
        f"{axes[given[0]]},{axes[given[1]]}->{axes[p.wanted]}",
        *(arrays[place].reshape([size[axis] for axis in axes[place]]) for place in given),
        precision=p.precision,
        preferred_element_type=p.product_dtype,
    )
    if p.wanted == IMAGE and not plain:
        patches = product.reshape(*features.shape[:-1], window.taps * image.shape[-1])
        product = col2im_kernel(p.patches, patches)
    return product.reshape(p.result.shape).astype(p.result.dtype)


def columns(p: Pass) -> jax.Array:
    """The patch kernels around a matrix product."""
    return chunks.in_bounded_memory(_columns, p)


def _pointwise(rank: int) -> Window:
    return Window((1,) * rank, (1,) * rank, (1,) * rank, ((0, 0),) * rank)


def _blocked_kernel(blocks: Sequence[int], shifts: Sequence[int], kernel: jax.Array) -> jax.Array:
    """The taps within a block become channels."""
    axes = list(zip(kernel.shape, blocks, shifts, strict=False))
    counts, rank = [-(-(shift + k) // b) for k, b, shift in axes], len(axes)
    padded = jnp.pad(kernel, [(shift, -(shift + k) % b) for k, b, shift in axes] + [(0, 0)] * 2)
    split = padded.reshape(
        *(n for pair in zip(counts, blocks, strict=True) for n in pair), *kernel.shape[-2:]
    )
    split = jnp.moveaxis(split, range(0, 2 * rank, 2), range(rank))
    return split.reshape(*counts, -1, kernel.shape[-1])


def _direct_on(p: Pass, maps: Operands, **changes: Any) -> jax.Array:
    """The direct form on linear maps of the arrays. A map's transpose brings the result back."""
    result = direct(p.mapped(maps, **changes))
    return jax.vjp(maps[p.wanted], p.zeros(p.result.shape, result.dtype))[1](result)[0]


def blocks(p: Pass) -> jax.Array:
    """Each block of stride x stride pixels becomes one pixel, which leaves a stride of 1."""
    stride, rank = p.window.stride, len(p.window.stride)
    to_kernel = functools.partial(_blocked_kernel, stride, (0,) * rank)
    size = jax.eval_shape(to_kernel, p.arrays.kernel).shape[:rank]
    axes = zip(p.patches.image, p.patches.positions, size, stride, p.window.padding, strict=True)
    padding = tuple((low, max((m + k - 1) * s - low - n, 0)) for n, m, k, s, (low, _) in axes)
    shuffle = Patches(Window(stride, stride, (1,) * rank, padding), p.patches.image)
    maps = Operands(functools.partial(im2col_kernel, shuffle), to_kernel, same)
    window = dataclasses.replace(_pointwise(rank), size=size)
    if p.wanted == IMAGE:
        return col2im_kernel(shuffle, direct(p.mapped(maps, window=window)))
    return _direct_on(p, maps, window=window)


def folded(p: Pass) -> jax.Array:
    """The same along the last axis alone, where pixels become channels without moving."""
    window, others = p.window, len(p.window.size) - 1
    stride, (low, _), length = window.stride[-1], window.padding[-1], p.patches.image[-1]
    shifts = (0,) * others + (-low % stride,)  # So that the padding is whole blocks.
    to_kernel = functools.partial(_blocked_kernel, (1,) * others + (stride,), shifts)
    size, before = jax.eval_shape(to_kernel, p.arrays.kernel).shape[:-2], -(-low // stride)
    after = p.patches.positions[-1] + size[-1] - 1 - before - length // stride

    def to_image(image: jax.Array) -> jax.Array:
        return image.reshape(*image.shape[:-2], length // stride, stride * image.shape[-1])

    padding = (*window.padding[:-1], (before, after))
    window = Window(size, (*window.stride[:-1], 1), window.dilation, padding)
    return _direct_on(p, Operands(to_image, to_kernel, same), window=window)


def as_2d(p: Pass) -> jax.Array:
    """A volume whose last axis is cut into windows is a 2-D problem with a group for each."""
    count = p.patches.positions[-1]

    def merge(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:3], math.prod(array.shape[3:]))

    def to_kernel(kernel: jax.Array) -> jax.Array:
        wide = kernel.astype(checks.compute_dtype(kernel))  # For the sum in its transpose.
        copies = jnp.tile(wide.reshape(*kernel.shape[:2], -1, kernel.shape[-1]), (1, 1, 1, count))
        return copies.astype(kernel.dtype)

    window = Window(*(field[:2] for field in dataclasses.astuple(p.window)))
    return _direct_on(p, Operands(merge, to_kernel, merge), window=window, groups=count)


FORMS: dict[str, Form] = {f.__name__: f for f in (direct, columns, blocks, folded, as_2d)}
FORMS["depthwise"] = depthwise.run


def is_plainly_strided(p: Pass) -> bool:
    return p.groups == 1 and max(p.window.dilation) == 1 and max(p.window.stride) > 1


def applicable(p: Pass) -> list[str]:
    names, stride = ["direct", "columns"], p.window.stride[-1]
    if depthwise.suits(p):
        names.append("depthwise")
    if is_plainly_strided(p) and p.window.overlaps:  # Without overlap it would equal columns.
        names.append("blocks")
    if is_plainly_strided(p) and stride > 1 and p.patches.image[-1] % stride == 0:
        names.append("folded")
        if p.window.size[2:] == (stride,) and p.window.padding[-1] == (0, 0):
            names.append("as_2d")
    return names
