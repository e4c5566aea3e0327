"""The public max_pool and avg_pool."""

import dataclasses
import math

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import Padding, Sizes, Window
from jax_ops._src.pool import op
from jax_ops._src.pool.options import BYTE_TAPS, Pool

# With more windows over each pixel, reading them all costs more than a pass for each axis.
MOST_OVERLAP = 32


def max_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """The largest value in each window, as in Torch's `max_pool1d` to `max_pool3d`.

    The first of equal values in row-major order gets the gradient, and the first NaN wins.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 1 to 3 spatial axes.
      kernel_size: The window's size: an int, or one for each axis. So are `stride` and `dilation`.
      stride: By default `kernel_size`.
      padding: An int, an int or `(low, high)` pair for each axis, `"SAME"` or `"VALID"`. It never
        wins, and a window that holds nothing else gives `-inf`.
      ceil_mode: Adds a last window that overhangs, unless it would start in the high padding.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run and XLA's
        own code is not the faster.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.max_pool(jnp.array([[[1.0], [3], [2]]]), 2, ceil_mode=True).ravel())
      [3. 2.]
    """
    x = checks.floating("x", x)
    options = _options(x, kernel_size, stride, padding, dilation, ceil_mode, channel_axis)
    routed = _route(options, x, implementation)
    return dispatch.run(op.describe_maximum(routed), implementation, x)[0]


def avg_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """The mean of each window, as in Torch's `avg_pool1d` to `avg_pool3d`.

    Half types are summed in float32. The other arguments are those of `max_pool`.

    Args:
      padding: Zeros around `x`.
      count_include_pad: Whether the padding counts in a window's divisor. The overhang of
        `ceil_mode` never does. A window in which nothing counts gives 0.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x = jnp.array([[[2.0], [4], [6], [8]]])
      >>> print(jax_ops.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True).ravel())
      [2. 6. 4.]
    """
    x = checks.floating("x", x)
    options = dataclasses.replace(
        _options(x, kernel_size, stride, padding, 1, ceil_mode, channel_axis),
        count_include_pad=checks.flag("count_include_pad", count_include_pad),
    )
    routed = _route(options, x, implementation)
    return dispatch.run(op.describe_average(routed), implementation, x)[0]


def _options(
    x: jax.Array,
    size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    channel_axis: int,
) -> Pool:
    last = checks.channels_last(channel_axis)
    image = windows.spatial_shape("x", x.shape, last)
    checks.size("the number of channels of x", x.shape[-1 if last else 1])
    window = Window.over(image, size, size if stride is None else stride, padding, dilation)
    overhangs = checks.flag("ceil_mode", ceil_mode)
    positions = window.output_with_overhang(image) if overhangs else window.output(image)
    return Pool(window, image, positions, last)


def _route(options: Pool, x: jax.Array, implementation: Implementation) -> Pool:
    """Chooses how the pool runs."""
    window, chooses = options.window, checks.implementation(implementation) != "cuda"
    if chooses and options.is_global:
        return dataclasses.replace(options, reduction=True)
    large = window.taps > min(BYTE_TAPS, MOST_OVERLAP * math.prod(window.stride))
    separable = large and max(window.size) < window.taps
    # With no bounds to test and little to reuse, XLA's loop over the taps is the faster.
    sparse = all(span < 2 * step for span, step in zip(window.span, window.stride, strict=True))
    # Tiles are a plain sum and a broadcast. The kernels beat those only where they unroll their
    # window, and not if a pixel's channels do not move 16 bytes at a time.
    ragged = options.channels_last and x.shape[-1] * x.dtype.itemsize % 16 != 0
    return dataclasses.replace(
        options,
        separable=separable,
        fused=chooses and options.is_inside and sparse and not separable,
        fused_tiles=chooses and options.is_tiling and (max(window.size) > 2 or ragged),
    )
