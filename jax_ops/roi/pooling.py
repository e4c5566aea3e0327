"""The pooling core as an op, and the checks of the arguments that all four functions have."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import checks, dispatch, sharding
from jax_ops._core.op import Op
from jax_ops._core.windows import batch_hint, in_layout
from jax_ops.roi import kernels, lowering
from jax_ops.roi.options import MAX_SIDE, Channels, Pooling


def options(
    name: str,
    output_size: int | Sequence[int],
    mode: str,
    mapping: Channels,
    channel_axis: int,
    deterministic: bool | None,
) -> Pooling:
    sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(sizes) != 2:
        raise ValueError(f"output_size must be an int or (gh, gw), got {output_size}")
    rows, columns = (checks.integer("output_size", size, 1, 2**15) for size in sizes)
    return Pooling(
        name,
        (rows, columns),
        checks.choice("mode", mode, ("mean", "max")) == "max",
        mapping,
        checks.channels_last(channel_axis),
        checks.deterministic(deterministic),
    )


def check_maps(options: Pooling, name: str, maps: Sequence[ArrayLike]) -> list[jax.Array]:
    """The maps, in the dtype of the first."""
    arrays = [checks.floating(name, features) for features in maps]
    first, layout = arrays[0], "(N, H, W, C)" if options.channels_last else "(N, C, H, W)"
    for array in arrays:
        if array.ndim != 4 or any(
            n == 0 or checks.exceeds(n, MAX_SIDE) for n in options.size(array)
        ):
            raise ValueError(
                f"{name} must have shape {layout} with sides from 1 to {MAX_SIDE}, "
                f"got {array.shape}"
                + batch_hint(name if name != "pyramid" else "pyramid[i]", array.ndim == 3)
            )
        if (array.shape[0], options.channels(array)) != (first.shape[0], options.channels(first)):
            raise ValueError(
                f"{name} must have the same N and C in each map {layout}, "
                f"got {first.shape} and {array.shape}"
            )
    pixels = first.shape[0] * sum(math.prod(options.size(array)) for array in arrays)
    if isinstance(pixels, int):
        checks.integer(f"the number of pixels in {name}", pixels, 0)
    bins = math.prod(options.bins)
    if options.mapping and options.channels(first) % bins:
        raise ValueError(
            f"{name} must have a multiple of the {bins} bins of output_size as C in {layout}, "
            f"got {first.shape}"
        )
    return [array.astype(first.dtype) for array in arrays]


def as_constants(boxes: jax.Array, features: jax.Array) -> jax.Array:
    """The boxes, without a gradient and in the dtype of their arithmetic."""
    if (found := sharding.of(boxes)) is not None:  # A box's numbers belong together.
        boxes = jax.reshard(boxes, found.update(spec=jax.P(*found.spec[:-1], None)))
    return lax.stop_gradient(boxes).astype(checks.compute_dtype(boxes, features))


def run(
    options: Pooling,
    implementation: str | None,
    maps: Sequence[jax.Array],
    spans: jax.Array,
    image: jax.Array,
    level: jax.Array,
) -> jax.Array:
    layout = functools.partial(in_layout, channels_last=options.channels_last)
    # In a flat list a box may point at any image, so every device needs them all.
    boxes = ("image", "box") if options.batched else ("box",)
    outputs = "output" if options.mapping else "channel"
    op = Op(
        name=options.name,
        options=options,
        ins=(
            *(layout(("image",), (f"y{i}", f"x{i}"), "channel") for i in range(len(maps))),
            (*boxes, "span", "field"),
            (*boxes, "pair"),
        ),
        outs=(layout(boxes, ("row", "column"), outputs),),
        split=boxes if options.mapping else (*boxes, "channel"),
        batch=boxes[0],
        lowering=lowering.pool,
        forward=kernels.forward,
        backward=kernels.backward,
    )
    spans = spans.astype(checks.compute_dtype(maps[0]))
    # Not `stack`, which fails on an explicit mesh when `vmap` maps only one of the two.
    first = jnp.expand_dims(jnp.arange(2) == 0, range(image.ndim))
    sources = jnp.where(first, image[..., None], level[..., None])
    return dispatch.run(op, implementation, *maps, spans, sources)[0]
