"""The calls of the kernels in ffi/normed_conv. They have no vmap axis, so a loop goes along it."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import extension, sharding
from jax_ops._src.core.op import Arrays, merge
from jax_ops._src.core.vmap import unfold, vmap_size_of
from jax_ops._src.norm.reference import moments
from jax_ops._src.normed_conv.options import Options, Results

# Room for blocks' partial results. The kernels use no more blocks than there is room for.
PARTS, LEAST_NUMBERS, MOST_NUMBERS = 256, 2**20, 2**22
NOTHING = jax.ShapeDtypeStruct((0,), np.float32)


def _call(
    handler: str, options: Options, types: Sequence[Any], part: int, *operands: Any
) -> Sequence[jax.Array]:
    """An operand or a type that is None is an empty array. A block leaves `part` numbers."""
    room = extension.scratch(4 * min(LEAST_NUMBERS + PARTS * part, MOST_NUMBERS))
    norm = options.norm
    attributes: dict[str, Any] = options.conv.patches.window.attributes() | {
        "formula": norm.activation if norm else "linear",
        "epsilon": np.float64(norm.epsilon if norm else 0),
        "alpha": np.float64(norm.alpha if norm else 0),
        "depthwise": options.conv.groups > 1,
        "add_last": bool(norm and norm.add_last),
        "reversed": options.reversed,
    }
    arrays = [jnp.zeros(0, "float32") if array is None else array for array in operands]
    results = [NOTHING if t is None else jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    *found, _ = extension.call(handler, [*results, room], *arrays, **attributes)
    return sharding.vary_like(found, arrays)


def convolve(options: Options, *args: jax.Array) -> Arrays:
    given = options.operands(args)
    x, outputs = given.x, given.kernel.shape[3]
    channels = x.shape[3] + (0 if given.joined is None else given.joined.shape[3])
    y = jax.ShapeDtypeStruct((len(x), *options.conv.patches.positions, outputs), x.dtype)
    a = jax.ShapeDtypeStruct((*x.shape[:3], channels), x.dtype)
    statistic = jax.ShapeDtypeStruct((outputs,), np.float32)
    types = merge(options.made, compress((y, a, statistic, statistic), options.made))
    part = 3 * outputs * options.measures
    found = Results(*_call("normed_conv_forward", options, types, part, *given))
    if options.names:
        found = Results(*found[:2], *moments(found.mean, options.names, variances=found.variance))
    return list(compress(found, options.made))


def pull_back(options: Options, *args: jax.Array) -> Arrays:
    count, kept = sum(options.given), 2 * options.measures
    given, saved = options.operands(args), args[count : count + kept] or (None, None)
    d_y, d_a, *d_statistics = options.results(args[count + kept :])
    if options.names:  # Each device has a share of them, and the kernel counts its own pixels.
        d_statistics = lax.pmean(d_statistics, options.names)
    types = given._replace(scale=given.mean, bias=given.mean)
    part = sum(t.size for t in types[3:] if t is not None)
    found = _call(
        "normed_conv_backward", options, types, part, *given, *saved, d_y, d_a, *d_statistics
    )
    return list(compress(found, options.given))


def _along_vmap_axis(function: Callable[..., Arrays], args: Arrays) -> Arrays:
    mapped = tuple(len(array) != 1 for array in args)

    def one(own: Arrays) -> Arrays:
        return function(*merge(mapped, own, [array[0] if len(array) else None for array in args]))

    return lax.map(one, list(compress(args, mapped))) if any(mapped) else [r[None] for r in one(())]


def forward(options: Options, _: Sequence[int], *args: jax.Array) -> Arrays:
    return _along_vmap_axis(functools.partial(convolve, options), args)


def backward(options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    gradients = _along_vmap_axis(functools.partial(pull_back, options), args)
    triples = zip(gradients, vmap_sizes, args, strict=False)
    return [unfold(g, vmap_size_of(args), n, like) for g, n, like in triples if n is not None]
