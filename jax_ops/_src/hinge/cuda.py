"""The calls of the hinge kernels.

The kernels know two problems, a 3-D convolution and a mixed forest. Both take all arrays in the
dtype of the margins, and planar `x` unless a convolution is nearly depthwise. XLA makes that form,
and can fuse the copy into whatever produced `x`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import vmap_size_of
from jax_ops._src.core.windows import (
    Window,
    three_axes,
)
from jax_ops._src.hinge.options import Options

# These choose a layout, a number of parts and the size of scratch space. The kernels adapt to what
# they are given, so the numbers decide speed and memory, and no result beyond its rounding.

# A mixed forest with few pixels is split into parts, until there are about so many pixels in all.
BUSY_PIXELS = 8192
LEAST_PART = 128  # Trees. Fewer would leave threads idle.
# So is a convolution, until there are so many values in all. A part has at least so many channels.
BUSY_VALUES, LEAST_CHANNELS = 2**21, 4
# Bytes for a convolution's partial sums. The most gives way to the size of a larger result.
LEAST_PARTIALS, MOST_PARTIALS = 2**22, 2**28
SMALL_TREE = 512  # Weights. Shared memory has no room for the partial sums of a larger one.


def _table(options: Options, thresholds: jax.Array, ordinals: jax.Array) -> jax.ShapeDtypeStruct:
    """Scratch space for the packed nodes."""
    tables = ordinals.shape[0] if thresholds.shape[0] == 1 else thresholds.shape[0]
    slots = tables * math.prod(thresholds.shape[1:-1]) * (options.tree.nodes + 1)
    return extension.scratch(slots * 2 * thresholds.dtype.itemsize)


def _gradient_types(
    options: Options, vmap_sizes: Sequence[int | None], operands: Arrays, partials: Any = 0
) -> tuple[list[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
    """Those of the floating operands, and scratch space for their sums."""
    types = [
        jax.ShapeDtypeStruct((0,) if n is None else (n, *operand.shape[1:]), operand.dtype)
        for n, operand in zip(vmap_sizes, operands, strict=True)
        if operand.dtype in checks.FLOATS
    ]
    # 64-bit sums: for reproducible gradients, and for those of parameters over very many pixels.
    summed = types[0 if options.deterministic else 1 :]
    return types, extension.scratch(8 * sum(t.size for t in summed) + partials)


def _wanted(vmap_sizes: Sequence[int | None], inputs: Arrays, gradients: Arrays) -> Arrays:
    """From the floating operands' gradients, the wanted ones in the form of their inputs."""
    padded = (*gradients[:2], gradients[0], *gradients[2:])  # The ordinals' is never wanted.
    return tuple(
        gradient.reshape(n, *arg.shape[1:]).astype(arg.dtype)
        for n, arg, gradient in zip(vmap_sizes, inputs, padded, strict=True)
        if n is not None
    )


def _lanes_along_channels(options: Options, channels: int, weights: jax.Array) -> bool:
    """Whether a convolution is better off with channels last. Either layout gives its result.

    That takes too few trees in a group to share their windows, half a warp of output channels, and
    trees so small that shared memory holds 32 of them.
    """
    outputs, fan_in = weights.shape[1:3]
    small = options.tree.depth <= 7 and math.prod(weights.shape[4:]) == 1
    return small and outputs >= 16 and outputs * fan_in <= 8 * channels


class _Launch:
    """A convolution or a plain forest in the kernels' form. Every array has the vmap axis first."""

    def __init__(self, options: Options, *args: jax.Array) -> None:
        x, thresholds, ordinals, weights = args
        self.real = checks.compute_dtype(x, thresholds, weights)
        last = options.channels_last
        batch, pixels = (x.shape[1:-1], ()) if last else (x.shape[1:2], x.shape[3:])
        channels = x.shape[-1 if last else 2]
        self.x_move: tuple[int, int] | None = None  # From where to where the channels of `x` move.
        self.y_move: tuple[int, int] | None = None  # The same from the kernel's result to ours.
        self.planar = True

        if (window := options.window) is not None:
            batch, spatial = x.shape[1:2], x.shape[2:-1] if last else x.shape[3:]
            pixels, planar = window.output(spatial), (*batch, channels, *spatial)
            self.planar = not _lanes_along_channels(options, channels, weights)
            if self.planar and last:
                self.x_move = -1, 2
            elif not self.planar and not last:
                self.x_move, self.y_move, last = (2, -1), (x.ndim - 1, 2), True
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
                self.x_move, planar = (-1, 1), (1, 1, channels, rows)

        if self.x_move:
            x = jnp.moveaxis(x, *self.x_move)
        self.moved_shape, image = x.shape[1:], three_axes(planar[2:])
        image = (planar[1], *image) if self.planar else (*image, planar[1])
        outputs, extra = weights.shape[1], weights.shape[4:]
        out = three_axes(window.output(planar[2:]))
        self.shape = (*batch, *((*pixels, outputs) if last else (outputs, *pixels)), *extra)
        self.kernel_shape = (
            planar[0],
            *((*out, outputs) if last else (outputs, *out)),
            math.prod(extra),
        )
        self.operands = (
            x.astype(self.real).reshape(x.shape[0], planar[0], *image),
            thresholds.astype(self.real),
            ordinals,
            weights.astype(self.real).reshape(*weights.shape[:4], math.prod(extra)),
        )
        self.table = _table(options, *self.operands[1:3])
        self.attributes: dict[str, Any] = {
            **window.attributes(),
            "fern": options.tree.fern,
            "channels_last": last,
            "planar": self.planar,
            "deterministic": options.deterministic,
        }

    def partials(self, options: Options, vmap_size: int) -> Any:
        """Bytes in which reproducible gradients can keep their partial sums, to save a pass.

        Any size gives reproducible gradients: the kernels take as many channels at a time as fit.
        """
        x, *_, weights = self.operands
        _, outputs, fan_in, _, leaf = weights.shape
        if not options.deterministic or options.window is None:
            return 0
        if not 0 < options.tree.leaves * leaf <= SMALL_TREE or outputs == 0:
            return 0
        result = vmap_size * math.prod(self.kernel_shape) * self.real.itemsize
        if not isinstance(result, int):
            return result
        if self.planar:
            # Each input channel has the gradients of its windows, once for every 16 trees or more.
            channels = x.shape[2]
            copies = -(-outputs * fan_in // (16 * channels))
            needed = result // (outputs * leaf) * channels * options.window.taps * copies
        else:
            # Each walk has a value and a tap. They also get the room of the 64-bit sums of `x`.
            needed = max(2 * result * fan_in - 8 * x.size, 0)
        return min(LEAST_PARTIALS + needed, max(MOST_PARTIALS, result))

    def restore_x(self, gradient: jax.Array) -> jax.Array:
        gradient = gradient.reshape(gradient.shape[0], *self.moved_shape)
        return jnp.moveaxis(gradient, *self.x_move[::-1]) if self.x_move else gradient


def _values_of_parts(launch: _Launch, size: Any) -> int:
    """Room for a small result's partial sums over some of the input channels."""
    if not isinstance(size, int) or not launch.planar:
        return 0
    parts = min(BUSY_VALUES // max(size, 1), launch.operands[1].shape[2] // LEAST_CHANNELS)
    return parts * size if parts > 1 else 0


def forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    launch = _Launch(options, *args)
    result = jax.ShapeDtypeStruct((*vmap_sizes, *launch.kernel_shape), launch.real)
    sums = extension.scratch(_values_of_parts(launch, result.size) * launch.real.itemsize)
    y, *_ = extension.call(
        "hinge_forward", (result, launch.table, sums), *launch.operands, **launch.attributes
    )
    y = y.reshape(*vmap_sizes, *launch.shape).astype(args[0].dtype)
    return (jnp.moveaxis(y, *launch.y_move) if launch.y_move else y,)


def backward(options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    *inputs, cotangent = args
    launch = _Launch(options, *inputs)
    if launch.y_move:
        cotangent = jnp.moveaxis(cotangent, *launch.y_move[::-1])
    partials = launch.partials(options, vmap_size_of(args))
    types, sums = _gradient_types(options, vmap_sizes, launch.operands, partials)
    d_x, d_thresholds, d_weights, _, _ = extension.call(
        "hinge_backward",
        (*types, launch.table, sums),
        *launch.operands,
        cotangent.astype(launch.real).reshape(cotangent.shape[0], *launch.kernel_shape),
        **launch.attributes,
    )
    if vmap_sizes[0] is not None:
        d_x = launch.restore_x(d_x)
    return _wanted(vmap_sizes, inputs, (d_x, d_thresholds, d_weights))


class _MixedLaunch:
    """A mixed forest in the kernels' form, in which the pixels of all examples are one axis."""

    def __init__(self, options: Options, *args: jax.Array) -> None:
        x, thresholds, ordinals, weights, mix = args
        self.real = checks.compute_dtype(x, thresholds, weights, mix)
        self.axis = x.ndim - 1 if options.channels_last else 2  # Of the channels, and the mixes.
        x = jnp.moveaxis(x, self.axis, 1)
        self.planar_shape, self.extra = x.shape[1:], weights.shape[3:]
        self.sizes = pixels, _, leaf = math.prod(x.shape[2:]), mix.shape[2], math.prod(self.extra)
        self.operands = (
            x.astype(self.real).reshape(*x.shape[:2], pixels),
            thresholds.astype(self.real)[:, :, None],
            ordinals[:, :, None],
            weights.astype(self.real).reshape(*weights.shape[:2], 1, options.tree.leaves, leaf),
            mix.astype(self.real),
        )
        self.table = _table(options, *self.operands[1:3])
        self.empty = any(0 in operand.shape for operand in self.operands)


def mixed_forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    launch, (vmap_size,) = _MixedLaunch(options, *args), vmap_sizes
    (pixels, mixes, leaf), trees = launch.sizes, args[-1].shape[1]
    y = jnp.zeros((vmap_size, 0, pixels, mixes, leaf), launch.real)
    if not launch.empty:
        # Any number of parts gives the right result, so a symbolic size gets one.
        wanted = BUSY_PIXELS // pixels if isinstance(pixels, int) else 1
        parts = max(min(wanted, -(-trees // LEAST_PART)), 1)
        result = jax.ShapeDtypeStruct((vmap_size, parts, *launch.sizes), launch.real)
        y, _ = extension.call(
            "hinge_mix_forward", (result, launch.table), *launch.operands, fern=options.tree.fern
        )
    y = y.sum(1).reshape(vmap_size, *launch.planar_shape[1:], mixes, *launch.extra)
    return (jnp.moveaxis(y, len(launch.planar_shape), launch.axis).astype(args[0].dtype),)


def mixed_backward(options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    *inputs, cotangent = args
    launch = _MixedLaunch(options, *inputs)
    types, sums = _gradient_types(options, vmap_sizes, launch.operands)
    if launch.empty or 0 in cotangent.shape:
        d_x, *others = (jnp.zeros(t.shape, t.dtype) for t in types)
    else:
        pixels, mixes, leaf = launch.sizes
        cotangent = jnp.moveaxis(cotangent, launch.axis, 1).astype(launch.real)
        d_x, *others, _, _ = extension.call(
            "hinge_mix_backward",
            (*types, launch.table, sums),
            *launch.operands,
            cotangent.reshape(cotangent.shape[0], mixes, pixels, leaf).swapaxes(2, 3),
            fern=options.tree.fern,
            deterministic=options.deterministic,
        )
    if vmap_sizes[0] is not None:
        d_x = jnp.moveaxis(d_x.reshape(vmap_sizes[0], *launch.planar_shape), 1, launch.axis)
    return _wanted(vmap_sizes, inputs, (d_x, *others))
