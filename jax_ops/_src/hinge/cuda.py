"""The calls of the hinge kernels.

The kernels know one problem: a 3-D convolution of planar `x`, with all arrays in the dtype of the
margins. XLA makes that form, and can fuse the copy into whatever produced `x`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.windows import (
    Window,
    three_axes,
)

if TYPE_CHECKING:
    from jax_ops._src.hinge.op import Options


class _Launch:
    """One call in the kernels' form. Every array has the vmap axis first."""

    def __init__(self, options: Options, *args: jax.Array) -> None:
        x, thresholds, ordinals, weights = args
        self.real = checks.compute_dtype(x, thresholds, weights)
        last = options.channels_last
        batch, pixels = (x.shape[1:-1], ()) if last else (x.shape[1:2], x.shape[3:])
        channels = x.shape[-1 if last else 2]
        self.channels_to: int | None = None  # Where the channels of `x` move.

        if (window := options.window) is not None:
            batch, spatial = x.shape[1:2], x.shape[2:-1] if last else x.shape[3:]
            pixels = window.output(spatial)
            self.channels_to = 2 if last else None
            planar = (*batch, channels, *spatial)
        else:
            # A forest's window covers the channels of an image of shape (channels, pixels).
            thresholds, ordinals, weights = (a[:, :, None] for a in (thresholds, ordinals, weights))
            window = Window((channels, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
            planar = (math.prod(batch), 1, channels, math.prod(pixels))
            rows = planar[0]
            if math.prod(pixels) == 0:  # No window fits on an empty image, so call it no images.
                planar = (0, 1, channels, 1)
            # With the examples as pixels, the lanes of a warp read neighbouring values.
            if last and isinstance(rows, int) and 0 < rows <= checks.INT32_MAX:
                self.channels_to, planar = 1, (1, 1, channels, rows)

        if self.channels_to is not None:
            x = jnp.moveaxis(x, -1, self.channels_to)
        self.moved_shape = x.shape[1:]
        outputs, extra = weights.shape[1], weights.shape[4:]
        out = three_axes(window.output(planar[2:]))
        self.shape = (*batch, *((*pixels, outputs) if last else (outputs, *pixels)), *extra)
        self.kernel_shape = (
            planar[0],
            *((*out, outputs) if last else (outputs, *out)),
            math.prod(extra),
        )
        self.operands = (
            x.astype(self.real).reshape(x.shape[0], *planar[:2], *three_axes(planar[2:])),
            thresholds.astype(self.real),
            ordinals,
            weights.astype(self.real).reshape(*weights.shape[:4], math.prod(extra)),
        )
        tables = ordinals.shape[0] if thresholds.shape[0] == 1 else thresholds.shape[0]
        slots = tables * math.prod(weights.shape[1:3]) * (options.tree.nodes + 1)
        self.table = extension.scratch(slots * 2 * self.real.itemsize)
        self.attributes: dict[str, Any] = {
            **window.attributes(),
            "fern": options.tree.fern,
            "channels_last": last,
            "deterministic": options.deterministic,
        }

    def restore_x(self, gradient: jax.Array) -> jax.Array:
        gradient = gradient.reshape(gradient.shape[0], *self.moved_shape)
        if self.channels_to is None:
            return gradient
        return jnp.moveaxis(gradient, self.channels_to, -1)


def forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    launch = _Launch(options, *args)
    result = jax.ShapeDtypeStruct((*vmap_sizes, *launch.kernel_shape), launch.real)
    y, _ = extension.call(
        "hinge_forward", (result, launch.table), *launch.operands, **launch.attributes
    )
    return (y.reshape(*vmap_sizes, *launch.shape).astype(args[0].dtype),)


def backward(options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    *inputs, cotangent = args
    launch = _Launch(options, *inputs)
    floating = (True, True, False, True)
    types = [
        jax.ShapeDtypeStruct((0,) if n is None else (n, *operand.shape[1:]), launch.real)
        for n, operand in compress(zip(vmap_sizes, launch.operands, strict=True), floating)
    ]
    # 64-bit sums: for reproducible gradients, and for those of parameters over very many pixels.
    sums = extension.scratch(8 * sum(t.size for t in types[0 if options.deterministic else 1 :]))
    d_x, d_thresholds, d_weights, _, _ = extension.call(
        "hinge_backward",
        (*types, launch.table, sums),
        *launch.operands,
        cotangent.astype(launch.real).reshape(cotangent.shape[0], *launch.kernel_shape),
        **launch.attributes,
    )
    if vmap_sizes[0] is not None:
        d_x = launch.restore_x(d_x)
    return tuple(
        gradient.reshape(n, *arg.shape[1:]).astype(arg.dtype)
        for n, arg, gradient in zip(
            vmap_sizes, inputs, (d_x, d_thresholds, d_x, d_weights), strict=True
        )
        if n is not None
    )
