"""The calls of the kernels. They see (outer, classes, inner), with the groups as more of outer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import checks, extension, tiling
from jax_ops._core.groups import fold, group_count, unfold
from jax_ops._core.op import Arrays
from jax_ops.losses.options import STATS, Loss, Softmax

NO_INDEX = 2**32  # No label has this value.


def _softmax_call(name: str, options: Softmax, wanted: int | None, *args: jax.Array) -> Arrays:
    return (tiling.map_rows(name, options.start, options.stop, wanted, args, 3, log=options.log),)


def softmax(options: Softmax, groups: Sequence[int], x: jax.Array) -> Arrays:
    return _softmax_call("softmax_forward", options, groups[0], x)


def softmax_backward(options: Softmax, groups: Sequence[int | None], *args: jax.Array) -> Arrays:
    """Takes the input of log-softmax or the result of softmax first, and the cotangent last."""
    return _softmax_call("softmax_backward", options, groups[-1], args[0], args[-1])


def _cross_entropy(
    options: Loss, results: Sequence[str], args: Arrays, cotangents: Arrays
) -> tuple[dict[str, jax.Array], int]:
    given, groups = options.unpack(args), group_count((*args, *cotangents))
    real = given.real
    shape = tiling.three_axes(given.logits.shape, groups, options.axis, options.axis + 1)
    rows, absent = (shape[0], shape[2]), jnp.zeros(0, real)

    def per_row(array: jax.Array | None) -> Any:
        return absent if array is None else fold(array, groups, rows).astype(real)

    def per_group(array: jax.Array | None, dtype: Any = real) -> Any:
        return absent if array is None else array.astype(dtype)

    logits = fold(given.logits, groups, shape)
    if checks.compute_dtype(logits) != real:
        logits = logits.astype(real)
    labels = fold(given.labels, groups, rows if given.indexed else shape)
    if not given.indexed and labels.dtype != logits.dtype:
        labels = labels.astype(real)
    d_loss, d_log_sum, *_ = (*cotangents, None, None)

    types: dict[str, Any] = dict.fromkeys(STATS, (rows, real))
    types |= {"prediction": (rows, np.dtype("int32")), "gradient": (shape, logits.dtype)}
    plain = given.indexed and not (options.smoothing or options.softcap or "prediction" in results)
    timeout, scratch = tiling.plan(logits, 1, state_words=3 if plain else 10)
    ignore_index = NO_INDEX if options.ignore_index is None else options.ignore_index
    outputs = extension.call(
        "cross_entropy",
        [jax.ShapeDtypeStruct(s if n in results else (0,), t) for n, (s, t) in types.items()]
        + [scratch],
        logits,
        labels,
        per_row(given.weights),
        per_group(given.class_weights),
        per_group(given.limit, np.int32),
        per_row(given.unmasked),
        per_group(given.scale),
        per_row(d_loss),
        per_row(d_log_sum),
        timeout=timeout,
        vmap_size=np.int64(groups),
        options={
            "ignore_index": np.int64(ignore_index),
            "smoothing": np.float64(options.smoothing),
            "z_loss": np.float64(options.z_loss),
            "softcap": np.float64(options.softcap or 0),
            "shard": options.shard,
        },
    )
    return dict(zip(types, outputs, strict=False)), groups


def cross_entropy(options: Loss, _: Sequence[int], *args: jax.Array) -> Arrays:
    outputs, groups = _cross_entropy(options, options.results, args, ())
    logits = args[0]
    rows = (groups, *logits.shape[1 : options.axis + 1], *logits.shape[options.axis + 2 :])
    return tuple(
        unfold(outputs[name], groups, groups, logits)
        if name == "gradient"
        else outputs[name].reshape(rows)
        for name in options.results
    )


def cross_entropy_backward(options: Loss, wanted: Sequence[int | None], *args: jax.Array) -> Arrays:
    count = len(options.operands)
    outputs, groups = _cross_entropy(options, ("gradient",), args[:count], args[count:])
    return (unfold(outputs["gradient"], groups, wanted[0], args[0]),)
