"""Each axis in turn longer than 65,535, the limit of a grid's second and third dimension."""

import functools

import numpy as np

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes
from tests.helpers import normal
from tests.hinge.data import trees
from tests.paths import activations
from tests.paths.case import Case
from tests.roi.data import corners, fractions, pyramid

LONG = 2**17


def stretched(*shape):
    return [(*shape[:axis], LONG, *shape[axis + 1 :]) for axis in range(len(shape))]


def normals(*shapes):
    return [normal(seed, shape) for seed, shape in enumerate(shapes)]


def hinge(shape, count, features):
    return normal(0, shape), *trees(1, count, 2, features)


def labelled(shape):
    return normal(0, shape), classes(1, shape[:1] + shape[2:], shape[1])


def linear(rows, depth, count):
    hidden, kernel = normals((rows, depth), (depth, count))
    return hidden, kernel / np.float32(depth**0.5), classes(1, (rows,), count)


# The boxes are small and lie on a coarse grid, so that float32 holds their samples' places exactly.
def pooled(images, count, height, width, channels):
    boxes = corners(1, (images, count), 4, 5)
    boxes[:, ::2] += [width - 5, height - 4] * 2
    return normal(0, (images, height, width, channels)), boxes


def light_head(images, count, height, width, channels):
    rois = fractions(1, (images, count))
    rois[..., 2:] = np.where(np.array([height, width]) == LONG, 2 / LONG, rois[..., 2:])
    return normal(0, (images, height, width, channels)), rois


def rows():
    """The op, its options, and the maker of its arrays with its arguments."""
    exact = {"deterministic": True}
    for n, length, channels, outputs in stretched(2, 3, 2, 2):
        op, sizes = jax_ops.hinge_conv, ((n, length, channels), (outputs, min(channels, 2)), 2)
        if channels == LONG:  # As groups: a sum of so many would differ by more than rounding.
            sizes = sizes[0], (LONG, 1), 2
        yield op, {"kernel_size": 2, **exact}, hinge, *sizes
    for n, features, count in stretched(3, 4, 2):
        yield jax_ops.hinge_forest, exact, hinge, (n, features), (count,), features

    for shape in stretched(2, 3, 2):
        for op in (jax_ops.softmax, jax_ops.log_softmax):
            yield op, {"axis": 1}, normals, shape
        yield jax_ops.cross_entropy, {"axis": 1, "reduction": "none"}, labelled, shape
    for sizes in stretched(3, 4, 5):
        yield jax_ops.linear_cross_entropy, {}, linear, *sizes

    for op in (jax_ops.roi_align, jax_ops.ps_roi_align, pyramid):
        for sizes in stretched(2, 2, 4, 5, 4):
            yield op, {"output_size": 2, "sampling_ratio": 2, **exact}, pooled, *sizes
    for sizes in stretched(2, 2, 4, 8, 4):
        yield jax_ops.light_head_roi_align, {"output_size": 2, **exact}, light_head, *sizes

    for shape in stretched(2, 3, 3, 2):
        for axis in (-1, 1):  # The gradient is col2im.
            yield jax_ops.im2col, {"kernel_size": 2, "channel_axis": axis}, normals, shape
    for n, length, channels, outputs in stretched(2, 3, 2, 2):
        x = n, length, channels
        yield jax_ops.conv, {}, normals, x, (2, channels, outputs)
        yield jax_ops.conv_transpose, {"stride": 2}, normals, x, (3, outputs, channels)

    for shape in stretched(2, 4, 2):
        yield jax_ops.activation, {"name": "mish"}, normals, shape
        yield jax_ops.gated_activation, {"name": "swish", "axis": 1}, normals, shape
        options = {"name": "mish", "channel_axis": 1}
        yield jax_ops.scale_bias_activation, options, normals, shape, shape[1:2], shape[1:2]
        for op in (jax_ops.normalize_channels, jax_ops.normalize_channels_softmax):
            yield op, {"channel_axis": 1}, normals, shape


def terms(op, options):
    if op in (jax_ops.softmax, jax_ops.log_softmax):
        return functools.partial(expect.softmax, log=op is jax_ops.log_softmax, **options)
    if op in activations.TERMS:
        return functools.partial(activations.TERMS[op], **options)
    if op in (jax_ops.im2col, jax_ops.conv, jax_ops.conv_transpose):
        return expect.multilinear
    return expect.plain_cross_entropy if op is jax_ops.cross_entropy else expect.homogeneous


def cases():
    for op, options, make, *sizes in rows():
        name = f"long {op.__name__} {sizes}"
        yield Case(
            name,
            functools.partial(op, **options),
            functools.partial(make, *sizes),
            terms=terms(op, options),
        )
