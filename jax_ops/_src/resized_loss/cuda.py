"""The call of the kernels. They see three spatial axes, and the vmap axis as more images."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, extension
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of
from jax_ops._src.cross_entropy.cuda import NO_INDEX
from jax_ops._src.cross_entropy.options import Options
from jax_ops._src.resize import geometry
from jax_ops._src.resize.options import Axis, Resizing
from jax_ops._src.row_loss.operands import Operands, Results

PACK_BYTES = 16  # The kernels move a pixel's classes so many bytes at a time. Masks fill them up.


def _three_axes(options: Resizing) -> tuple[Axis, ...]:
    """A lone axis is y, along which a thread's pixels share their loads."""
    axes, unit = options.axes, Axis(options.axes[0].filter, 1, 1)
    return (unit, *axes, unit) if len(axes) == 1 else (unit, *axes)[-3:]


def _tables(axes: tuple[Axis, ...], real: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The handler's `places` and `blends`."""
    xp: Any = np if all(map(geometry.is_constant, axes)) else jnp
    places, blends = [], []
    for axis in axes:
        cells, weights = geometry.cells(axis, real)
        places += [cells, geometry.count_below(cells, axis.source + 1)]
        blends.append(weights)
    return jnp.asarray(xp.concatenate(places)), jnp.asarray(xp.concatenate(blends))


def resized_cross_entropy(
    options: Resizing, loss: Options, given: Operands, d_loss: Any, wanted: Mapping[str, int]
) -> Results:
    """The results and the gradient that are `wanted`, with vmap axes of those lengths."""
    axes, real, labels = _three_axes(options), given.real, given.labels
    vmap_size = vmap_size_of([a for a in (*given, d_loss) if a is not None])
    batch, class_axis = labels.shape[1], -1 if options.channels_last else 2
    images, classes = vmap_size * batch, given.logits.shape[class_axis]
    each, absent = (images, *(axis.target for axis in axes)), jnp.zeros(0, real)

    def per_pixel(array: jax.Array | None) -> jax.Array:
        return absent if array is None else fold(array, vmap_size, each).astype(real)

    def per_image(array: jax.Array | None) -> jax.Array:
        if array is None:
            return absent
        rest = array.shape[1:]
        spread = jnp.broadcast_to(array[:, None], (vmap_size, batch, *rest))
        return spread.reshape(images, *rest).astype(real)

    logits = jnp.moveaxis(given.logits, class_axis, -1)
    small, dtype = logits.shape[1:], real if real == "float64" else logits.dtype
    pack = PACK_BYTES // dtype.itemsize
    pitch = (classes + pack - 1) // pack * pack
    checks.size(
        "the last spatial size of logits times the classes", axes[2].source * pitch, 0, 2**30 - 1
    )
    logits = fold(logits, vmap_size, (images, *(axis.source for axis in axes), classes))
    logits = jnp.pad(
        logits.astype(dtype), [(0, 0)] * 4 + [(0, pitch - classes)], constant_values=-np.inf
    )

    slopes = "d_logits" in wanted
    types = {
        "d_logits": (logits.shape, dtype),
        **dict.fromkeys(("loss", "row_max", "log_sum"), (each, real)),
        "prediction": (each, np.int32),
    }
    *found, _, _ = extension.call(
        "resized_cross_entropy",
        [
            *(
                jax.ShapeDtypeStruct(s if name in wanted else (0,), t)
                for name, (s, t) in types.items()
            ),
            extension.scratch(4 * real.itemsize * math.prod(each) if slopes else 0),
            jax.ShapeDtypeStruct(
                each if slopes and given.label_smoothing is not None else (0,), real
            ),
        ],
        logits,
        fold(labels, vmap_size, each),
        *_tables(axes, real),
        per_pixel(given.weights),
        *map(per_image, (given.class_weights, given.label_smoothing, given.scale)),
        per_pixel(d_loss),
        classes=np.int32(classes),
        ignore_index=np.int64(NO_INDEX if loss.ignore_index is None else loss.ignore_index),
    )

    def shaped(name: str, array: jax.Array) -> jax.Array:
        if name != "d_logits":
            return array.reshape(vmap_size, *labels.shape[1:])
        array = jnp.moveaxis(array[..., :classes].reshape(vmap_size, *small), -1, class_axis)
        return unfold(array, vmap_size, wanted[name], given.logits)

    return {name: shaped(name, a) for name, a in zip(types, found, strict=True) if name in wanted}
