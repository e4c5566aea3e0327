"""The calls of the kernel. It sees (outer, classes, inner), with the vmap axis as more of outer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, extension
from jax_ops._src.core import rows as row_kernels
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of
from jax_ops._src.cross_entropy.operands import STATS

if TYPE_CHECKING:
    from jax_ops._src.cross_entropy.op import Options


NO_INDEX = 2**32  # No label has this value.


def _cross_entropy(
    options: Options, results: Sequence[str], args: Arrays, cotangents: Arrays
) -> tuple[dict[str, jax.Array], int]:
    given, vmap_size = options.unpack(args), vmap_size_of((*args, *cotangents))
    real = given.real
    shape = row_kernels.three_axes(given.logits.shape, vmap_size, options.axis, options.axis + 1)
    rows, absent = (shape[0], shape[2]), jnp.zeros(0, real)

    def per_row(array: jax.Array | None) -> Any:
        return absent if array is None else fold(array, vmap_size, rows).astype(real)

    def per_vmap_index(array: jax.Array | None, dtype: Any = real) -> Any:
        return absent if array is None else array.astype(dtype)

    logits = fold(given.logits, vmap_size, shape)
    if checks.compute_dtype(logits) != real:
        logits = logits.astype(real)
    labels = fold(given.labels, vmap_size, rows if given.indexed else shape)
    if not given.indexed and labels.dtype != logits.dtype:
        labels = labels.astype(real)
    d_loss, d_log_sum, *_ = (*cotangents, None, None)

    types: dict[str, Any] = dict.fromkeys(STATS, (rows, real))
    types |= {"prediction": (rows, np.dtype("int32")), "gradient": (shape, logits.dtype)}
    plain = given.indexed and not (options.smoothing or options.softcap or "prediction" in results)
    timeout, scratch = row_kernels.plan(logits, 1, state_words=3 if plain else 10)
    ignore_index = NO_INDEX if options.ignore_index is None else options.ignore_index
    outputs = extension.call(
        "cross_entropy",
        [jax.ShapeDtypeStruct(s if n in results else (0,), t) for n, (s, t) in types.items()]
        + [scratch],
        logits,
        labels,
        per_row(given.weights),
        per_vmap_index(given.class_weights),
        per_vmap_index(given.limit, np.int32),
        per_row(given.unmasked),
        per_vmap_index(given.scale),
        per_row(d_loss),
        per_row(d_log_sum),
        timeout=timeout,
        vmap_size=np.int64(vmap_size),
        options={
            "ignore_index": np.int64(ignore_index),
            "smoothing": np.float64(options.smoothing),
            "z_loss": np.float64(options.z_loss),
            "softcap": np.float64(options.softcap or 0),
            "shard": options.shard,
        },
    )
    return dict(zip(types, outputs, strict=False)), vmap_size


def cross_entropy(options: Options, _: Sequence[int], *args: jax.Array) -> Arrays:
    outputs, vmap_size = _cross_entropy(options, options.results, args, ())
    logits = args[0]
    rows = (vmap_size, *logits.shape[1 : options.axis + 1], *logits.shape[options.axis + 2 :])
    return tuple(
        unfold(outputs[name], vmap_size, vmap_size, logits)
        if name == "gradient"
        else outputs[name].reshape(rows)
        for name in options.results
    )


def cross_entropy_backward(
    options: Options, wanted: Sequence[int | None], *args: jax.Array
) -> Arrays:
    count = len(options.operands)
    outputs, vmap_size = _cross_entropy(options, ("gradient",), args[:count], args[count:])
    return (unfold(outputs["gradient"], vmap_size, wanted[0], args[0]),)


def shard_backward(options: Options, wanted: Sequence[int | None], *args: jax.Array) -> Arrays:
    """The kernel skips rows of weight 0, which have cotangents in a derivative by that weight."""
    count = len(options.operands)
    given, cotangents = options.unpack(args[:count]), args[count:]
    if given.weights is not None:
        needed = (given.weights != 0) | (cotangents[0] != 0) | (cotangents[1] != 0)
        given = given._replace(weights=needed.astype(given.weights.dtype))
    return cross_entropy_backward(options, wanted, *given.arrays, *cotangents)
