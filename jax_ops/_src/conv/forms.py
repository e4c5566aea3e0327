"""The ways to compute a pass of a convolution on a GPU. `run` gives the same in all."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.conv import chunks, kernels, reference, resident
from jax_ops._src.conv.passes import FEATURES, IMAGE, KERNEL, Form, Operands, Pass, same
from jax_ops._src.core.windows import Window
from jax_ops._src.im2col import cuda as patch_kernels
from jax_ops._src.im2col.options import Patches

TRANSFORMED = jnp.float32, jnp.float16  # For these cuDNN has Winograd's algorithm and FFTs.


def _along_a_row(
    patches: Patches, groups: int, precision: Any, transposed: bool, x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array]:
    """XLA gives cuDNN a signal as a column. With a dilation, its engines for a row are faster."""
    fields = zip(
        dataclasses.astuple(_pointwise(1)), dataclasses.astuple(patches.window), strict=True
    )
    window = Window(*(plain + own for plain, own in fields))
    row = dataclasses.replace(patches, window=window, image=(1, *patches.image))
    of_x, of_kernel = (1, 0) if patches.channels_last else (2, 2)
    arrays = jnp.expand_dims(x, of_x), jnp.expand_dims(kernel, of_kernel)
    return (reference.on_lax(row, groups, precision, transposed, *arrays)[0].squeeze(of_x),)


def direct(p: Pass, patches: Patches | None = None) -> jax.Array:
    """A strided convolution, or one of its own two gradients, which XLA hands to cuDNN.

    The gradients of `lax.conv_transpose` are the same sums, written in a way that XLA does not
    recognise. With `patches`, the arrays are in its layout.
    """
    (image, kernel, features), patches = p.arrays, patches or p.patches
    is_row = p.wanted != KERNEL and len(patches.image) == 1 < p.window.dilation[0]
    options = patches, p.groups, p.precision, p.wanted == IMAGE
    convolve = functools.partial(_along_a_row if is_row else reference.on_lax, *options)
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
        arrays = arrays._replace(image=patch_kernels.im2col(p.patches, image))
    given = [place for place in range(3) if place != p.wanted]
    product = jnp.einsum(
        f"{axes[given[0]]},{axes[given[1]]}->{axes[p.wanted]}",
        *(arrays[place].reshape([size[axis] for axis in axes[place]]) for place in given),
        precision=p.precision,
        preferred_element_type=p.product_dtype,
    )
    if p.wanted == IMAGE and not plain:
        patches = product.reshape(*features.shape[:-1], window.taps * image.shape[-1])
        product = patch_kernels.col2im(p.patches, patches)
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


def _mapped(p: Pass, maps: Operands, form: Form = direct, **changes: Any) -> jax.Array:
    """A form on linear maps of the arrays. A map's transpose brings the result back."""
    result = form(p.mapped(maps, **changes))
    return jax.vjp(maps[p.wanted], p.zeros(p.result.shape, result.dtype))[1](result)[0]


def blocks(p: Pass) -> jax.Array:
    """Each block of stride x stride pixels becomes one pixel, which leaves a stride of 1."""
    stride, rank = p.window.stride, len(p.window.stride)
    to_kernel = functools.partial(_blocked_kernel, stride, (0,) * rank)
    size = jax.eval_shape(to_kernel, p.arrays.kernel).shape[:rank]
    axes = zip(p.patches.image, p.patches.positions, size, stride, p.window.padding, strict=True)
    padding = tuple((low, max((m + k - 1) * s - low - n, 0)) for n, m, k, s, (low, _) in axes)
    shuffle = Patches(Window(stride, stride, (1,) * rank, padding), p.patches.image)
    maps = Operands(functools.partial(patch_kernels.im2col, shuffle), to_kernel, same)
    window = dataclasses.replace(_pointwise(rank), size=size)
    if p.wanted == IMAGE:
        return patch_kernels.col2im(shuffle, direct(p.mapped(maps, window=window)))
    return _mapped(p, maps, window=window)


def _fold(p: Pass) -> tuple[Operands, Window, tuple[int, int]]:
    """The maps, and the window and `filler` of the pass on their results."""
    window, others = p.window, len(p.window.size) - 1
    stride, (low, _), length = window.stride[-1], window.padding[-1], p.patches.image[-1]
    shifts = (0,) * others + (-low % stride,)  # So that the padding is whole blocks.
    to_kernel = functools.partial(_blocked_kernel, (1,) * others + (stride,), shifts)
    size, before = jax.eval_shape(to_kernel, p.arrays.kernel).shape[:-2], -(-low // stride)
    after = p.patches.positions[-1] + size[-1] - 1 - before - length // stride

    def to_image(image: jax.Array) -> jax.Array:
        return image.reshape(*image.shape[:-2], length // stride, stride * image.shape[-1])

    padding = (*window.padding[:-1], (before, after))
    filler = shifts[-1] * p.fans[0], (size[-1] * stride - shifts[-1] - window.size[-1]) * p.fans[0]
    window = Window(size, (*window.stride[:-1], 1), window.dilation, padding)
    return Operands(to_image, to_kernel, same), window, filler


def folded(p: Pass) -> jax.Array:
    """The same along the last axis alone, where pixels become channels without moving."""
    maps, window, _ = _fold(p)
    return _mapped(p, maps, window=window)


def _interleave(dilation: Sequence[int], before: Sequence[int], array: jax.Array) -> jax.Array:
    """Each set of pixels that are `dilation` apart becomes an image of its own."""
    axes = list(zip(array.shape[1:-1], dilation, before, strict=True))
    padded = jnp.pad(array, [(0, 0), *((low, -(low + n) % d) for n, d, low in axes), (0, 0)])
    sizes = [-(-(low + n) // d) for n, d, low in axes]
    pairs = (n for pair in zip(sizes, dilation, strict=True) for n in pair)
    split = padded.reshape(len(array), *pairs, array.shape[-1])
    if len(axes) == 1:  # They lie side by side, as the columns of a 2-D image, and need not move.
        return split
    split = jnp.moveaxis(split, range(2, 2 * len(axes) + 1, 2), range(1, len(axes) + 1))
    return split.reshape(-1, *sizes, array.shape[-1])


def interleaved(p: Pass) -> jax.Array:
    """A dilated convolution of stride 1 is an ordinary one on sub-images."""
    window, rank = p.window, len(p.window.size)
    axes = zip(window.padding, window.dilation, strict=True)
    lows, rests = zip(*(divmod(low, d) for (low, _), d in axes), strict=True)
    maps = Operands(
        functools.partial(_interleave, window.dilation, rests),
        (lambda kernel: kernel[:, None]) if rank == 1 else same,
        functools.partial(_interleave, window.dilation, (0,) * rank),
    )
    image, kernel, features = (a.shape for a in map(jax.eval_shape, maps, p.arrays))
    sizes = zip(image[1:-1], kernel[:-2], features[1:-1], (*lows, 0), strict=False)
    padding = tuple((low, m + k - 1 - low - n) for n, k, m, low in sizes)
    window = dataclasses.replace(_pointwise(len(padding)), size=kernel[:-2], padding=padding)
    return _mapped(p, maps, window=window)


def _is_plain(window: Window, axis: int) -> bool:
    return (window.size[axis], window.stride[axis], window.padding[axis]) == (1, 1, (0, 0))


def _is_reversible(p: Pass) -> bool:
    axes = zip(p.window.padding, p.window.span, strict=True)
    return p.groups == 1 and max(p.window.stride) == 1 and all(max(pair) < n for pair, n in axes)


def _flipped(kernel: jax.Array) -> jax.Array:
    return lax.rev(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)


def _reversed(form: Form, p: Pass) -> jax.Array:
    """With a stride of 1, the image is the features of a convolution that goes the other way."""
    image, kernel, features = p.mapped(Operands(same, _flipped, same)).arrays
    axes = zip(p.window.span, p.window.padding, strict=True)
    padding = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in axes)
    window = dataclasses.replace(p.window, padding=padding)
    result = form(
        Pass(Operands(features, kernel, image), FEATURES - p.wanted, window, 1, p.precision)
    )
    return _flipped(result) if p.wanted == KERNEL else result


def stacks(p: Pass) -> bool:
    """Whether `flat` has to copy the image, once for each tap along its first axis."""
    return not (_is_plain(p.window, 0) or (_is_plain(p.window, 1) and _is_plain(p.window, 2)))


def _goes_in_reverse(p: Pass) -> bool:
    # The gradients copy the features: a sum over copies of the image would round twice, and XLA
    # would keep the result's copies for the kernel's gradient.
    return p.wanted != FEATURES and stacks(p) and _is_reversible(p)


def flat(p: Pass) -> jax.Array:
    """A volume as 2-D images. Its slices join the batch, or else their rows join up."""
    return _reversed(_flat, p) if _goes_in_reverse(p) else _flat(p)


def _flat(p: Pass) -> jax.Array:
    fields, rest = dataclasses.astuple(p.window), dataclasses.astuple(_pointwise(2))
    if not stacks(p) and not _is_plain(p.window, 0):

        def join(array: jax.Array) -> jax.Array:
            return lax.collapse(array, 2, 4)

        window = Window(*(field[:2] for field in fields))
        return _mapped(p, Operands(join, lambda kernel: kernel[:, 0], join), window=window)

    def merge(array: jax.Array) -> jax.Array:
        return lax.collapse(array, 0, 2)

    def to_image(image: jax.Array) -> jax.Array:
        window = Window(*(field[:1] + plain for field, plain in zip(fields, rest, strict=True)))
        return merge(
            patch_kernels.im2col(Patches(window, p.patches.image), image) if stacks(p) else image
        )

    def to_kernel(kernel: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)

    window = Window(*(field[1:] for field in fields))
    return _mapped(p, Operands(to_image, to_kernel, merge), window=window)


def narrow(p: Pass, bias: jax.Array | None = None) -> jax.Array:
    """The narrow kernels. They pad a pixel to 16 bytes, so thinner ones are folded first."""
    form = functools.partial(kernels.narrow, bias=bias)
    size = p.window.stride[-1] * p.fans[0] * p.given[0].dtype.itemsize
    if p.wanted == IMAGE or size > 16 or not _folds(p):
        return form(p)
    maps, window, filler = _fold(p)
    drops_pixels = window.padding[-1][1] < 0  # The kernels take no negative padding.
    return form(p) if drops_pixels else _mapped(p, maps, form, window=window, filler=filler)


FUSED = {"depthwise": kernels.depthwise, "narrow": narrow}  # These add a bias themselves.
FORMS: dict[str, Form] = {
    f.__name__: f for f in (direct, columns, blocks, folded, interleaved, flat, *FUSED.values())
} | {"resident": resident.features}


def risks_transform(name: str, p: Pass) -> bool:
    """Whether the form might let cuDNN use Winograd's algorithm or an FFT, where `lax` would not.

    Those lose digits and spread a NaN. They are mainly for 2-D windows without stride or dilation,
    which is just what these forms make.
    """
    rearranged = name in ("blocks", "folded", "interleaved", "flat") and p.window.overlaps
    return rearranged and p.given[0].dtype in TRANSFORMED


def _mended(name: str, p: Pass) -> jax.Array:
    """The form's result, without the NaNs that come from multiplying by zeros of its own."""
    result = FORMS[name](p)
    # These pad both arrays, or hand cuDNN another problem than `lax` would.
    if name in ("blocks", "folded", "interleaved") or risks_transform(name, p):
        return kernels.mend(p, result, by_source=True)
    # The columns hold the padding's zeros, but `col2im` drops what falls on those.
    padded = name == "columns" and p.wanted != IMAGE and any(map(any, p.window.padding))
    # `flat` has the products of `lax`, unless it pads the features in place of the image.
    swapped = name == "flat" and p.wanted == KERNEL and _goes_in_reverse(p)
    return kernels.mend(p, result, by_source=False) if padded or swapped else result


def run(name: str | None, p: Pass, bias: jax.Array | None) -> jax.Array:
    """The pass in that form, or without one zeros, and with a bias for each of its channels."""
    if name in FUSED:
        return FUSED[name](p, bias)
    result = _mended(name, p) if name else p.zeros(p.result.shape, p.result.dtype)
    return reference.with_bias(result, bias)


def _is_plainly_strided(p: Pass) -> bool:
    return p.groups == 1 and max(p.window.dilation) == 1 and max(p.window.stride) > 1


def _folds(p: Pass) -> bool:
    stride = p.window.stride[-1]
    return _is_plainly_strided(p) and stride > 1 and p.patches.image[-1] % stride == 0


def _flattens(p: Pass) -> bool:
    window = p.window
    if len(window.size) < 3 or not stacks(p):
        return len(window.size) == 3
    return _is_reversible(p) if p.wanted == IMAGE else p.groups == 1


def applicable(p: Pass) -> list[str]:
    """The forms that can compute the pass."""
    window = p.window
    suits = {
        "blocks": _is_plainly_strided(p) and window.overlaps,  # Or else it would equal columns.
        "folded": _folds(p),
        "interleaved": max(window.stride) == 1 < max(window.dilation),
        "flat": _flattens(p),
        "depthwise": kernels.suits_depthwise(p),
        "narrow": kernels.suits_narrow(p),
        "resident": p.wanted == FEATURES and resident.suits(p),
    }
    return [name for name in FORMS if suits.get(name, True)]
