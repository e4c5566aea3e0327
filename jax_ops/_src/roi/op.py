"""Region pooling as one op, which pools spans of samples, and the two ways from boxes to it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Op
from jax_ops._src.core.windows import (
    in_layout,
)
from jax_ops._src.roi import cuda, geometry, reference
from jax_ops._src.roi.options import Options, Rule


# The checkpoints keep the boxes for the backward pass, and not their larger spans.
@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.checkpoint, static_argnums=(0, 1), prevent_cse=False)
def light_head(
    options: Options,
    implementation: Implementation,
    features: jax.Array,
    rois: jax.Array,
    valid: jax.Array | None,
) -> jax.Array:
    rois = _as_constants(rois, features)
    down, across = (
        geometry.light_head_extent(rois[..., axis], rois[..., axis + 2], options.bins[axis], size)
        for axis, size in enumerate(options.size(features))
    )
    padding = (rois[..., 2] <= 0) | (rois[..., 3] <= 0)
    if valid is not None:
        padding |= ~sharding.like(valid, padding)
    spans = geometry.spans(options, down, across, padding, ~jnp.isfinite(rois).all(-1))
    zeros = jnp.zeros_like(padding, jnp.int32)
    return _pool(options, implementation, [features], spans, zeros, zeros)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@functools.partial(jax.checkpoint, static_argnums=(0, 1, 2), prevent_cse=False)
def align(
    options: Options,
    rule: Rule,
    implementation: Implementation,
    maps: Sequence[jax.Array],
    boxes: jax.Array,
    valid: jax.Array | None,
    level: jax.Array | None,
) -> jax.Array:
    boxes = _as_constants(boxes, maps[0])
    corners, each = boxes[..., -4:], boxes[..., 0]
    bad, image = ~jnp.isfinite(corners).all(-1), jnp.zeros_like(each, jnp.int32)
    padding = jnp.zeros_like(bad) if valid is None else ~sharding.like(valid, each)
    if not options.batched:
        index = jnp.trunc(each)
        known = (index >= 0) & (index < jnp.asarray(maps[0].shape[0]).astype(index.dtype))
        padding, bad = padding | (index == -1), bad | ~known
        image = jnp.where(known, index, 0).astype(jnp.int32)
    if level is None:
        exponents = [round(-math.log2(max(scale, 1e-30))) for scale in rule.scales]
        level = geometry.default_levels(corners, exponents, *rule.canonical)
    level = sharding.like(level, each)
    bad |= (level < 0) | (level >= len(maps))
    level = jnp.clip(level, 0, len(maps) - 1)

    def of_level(values: Sequence[float]) -> Any:
        return lax.select_n(level, *(jnp.full_like(each, value) for value in values))

    down, across = (
        geometry.torchvision_extent(
            corners[..., 1 - axis],
            corners[..., 3 - axis],
            options.bins[axis],
            of_level([options.size(m)[axis] for m in maps]),
            of_level(rule.scales),
            rule.ratio,
            rule.aligned,
        )
        for axis in range(2)
    )
    spans = geometry.spans(options, down, across, padding, bad)
    return _pool(options, implementation, maps, spans, image, level)


@functools.partial(jax.jit, static_argnums=(1, 2))
def light_head_rois(boxes: jax.Array, height: int, width: int) -> jax.Array:
    x1, y1, x2, y2 = jnp.unstack(_whole(boxes).astype(checks.compute_dtype(boxes)), axis=-1)
    pixels = (y1 + y2) / 2, (x1 + x2) / 2, y2 - y1, x2 - x1
    sides = (jnp.full_like(x1, side) for side in (height, width) * 2)
    return jnp.stack([part / side for part, side in zip(pixels, sides, strict=True)], -1)


def _whole(boxes: jax.Array) -> jax.Array:
    """On an explicit mesh, a box's numbers belong together."""
    if (found := sharding.of(boxes)) is None:
        return boxes
    return jax.reshard(boxes, found.update(spec=jax.P(*found.spec[:-1], None)))


def _as_constants(boxes: jax.Array, features: jax.Array) -> jax.Array:
    """The boxes, without a gradient and in the dtype of their arithmetic."""
    return lax.stop_gradient(_whole(boxes)).astype(checks.compute_dtype(boxes, features))


def _pool(
    options: Options,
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
        independent=boxes if options.mapping else (*boxes, "channel"),
        batch=boxes[0],
        reference=reference.pool,
        forward=cuda.forward,
        backward=cuda.backward,
    )
    spans = spans.astype(checks.compute_dtype(maps[0]))
    # Not `stack`, which fails on an explicit mesh when `vmap` maps only one of the two.
    first = jnp.expand_dims(jnp.arange(2) == 0, range(image.ndim))
    sources = jnp.where(first, image[..., None], level[..., None])
    return dispatch.run(op, implementation, *maps, spans, sources)[0]
