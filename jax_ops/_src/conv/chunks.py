"""Bounds the memory of the columns: a large pass runs on a few images, or rows, at a time."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.conv.passes import FEATURES, IMAGE, Form, Operands, Pass, same
from jax_ops._src.core import checks

COLUMN_BYTES = 256 * 2**20


def _column_bytes(p: Pass) -> int:
    dtype = p.product_dtype if p.wanted == IMAGE else p.given[0].dtype
    positions = math.prod(p.arrays.features.shape[:-1])
    return positions * p.window.taps * p.arrays.image.shape[-1] * dtype.itemsize


def in_bounded_memory(form: Form, p: Pass, axis: int = 0) -> jax.Array:
    """Cuts the features along `axis`, and along later axes if one slice is still too large."""
    needed, window = _column_bytes(p), p.window
    if not isinstance(needed, int) or needed <= COLUMN_BYTES or axis > len(window.size):
        return form(p)
    length, result = p.arrays.features.shape[axis], p.result
    if length == 1:
        return in_bounded_memory(form, p, axis + 1)

    stride, span, low = 1, 1, 0  # The batch is an axis with a window of one image.
    if axis > 0:
        stride, span = window.stride[axis - 1], window.span[axis - 1]
        p, low = _padded(p, axis), window.padding[axis - 1][0]
    summed = p.wanted != FEATURES and (p.wanted != IMAGE or span > stride)
    dtype = checks.common_dtype(result.dtype, "float32") if summed else result.dtype

    def add(count: int, first: jax.Array | int, total: jax.Array) -> jax.Array:
        def cut(start: jax.Array | int, size: int) -> Callable[[jax.Array], jax.Array]:
            return lambda array: lax.dynamic_slice_in_dim(array, start, size, axis)

        cuts = Operands(cut(first * stride, (count - 1) * stride + span), same, cut(first, count))
        chunk = p.mapped(cuts)
        wide = jax.ShapeDtypeStruct(chunk.result.shape, dtype)
        arrays = Operands(*(wide if i == p.wanted else a for i, a in enumerate(chunk.arrays)))
        part = in_bounded_memory(form, dataclasses.replace(chunk, arrays=arrays), axis + 1)
        part = part + cuts[p.wanted](total) if summed else part
        start = Operands(first * stride, 0, first)[p.wanted]
        return lax.dynamic_update_slice_in_dim(total, part, start, axis)

    size = max(length * COLUMN_BYTES // needed, 1)
    whole, rest = divmod(length, size)
    total = p.zeros(p.result.shape, dtype)
    total = lax.fori_loop(0, whole, lambda i, total: add(size, i * size, total), total)
    total = add(rest, whole * size, total) if rest else total
    if p.wanted == IMAGE:
        total = lax.slice_in_dim(total, low, low + result.shape[axis], axis=axis)
    return total.astype(result.dtype)


def _padded(p: Pass, axis: int) -> Pass:
    """The same pass, with the padding along one spatial axis as part of the image."""
    edges = [(0, 0), *p.window.padding, (0, 0)]
    now = [pair if a == axis else (0, 0) for a, pair in enumerate(edges)]
    later = tuple((0, 0) if a == axis else pair for a, pair in enumerate(edges))[1:-1]
    window = dataclasses.replace(p.window, padding=later)
    return p.mapped(Operands(lambda image: jnp.pad(image, now), same, same), window=window)
