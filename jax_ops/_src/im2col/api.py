"""The public im2col and col2im."""

import math
from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch, sharding, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import Padding, Sizes, Window
from jax_ops._src.im2col import op
from jax_ops._src.im2col.options import Patches


def im2col(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """The patch that a sliding window sees at each of its positions.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 1 to 3 spatial axes.
      kernel_size: The window's size: an int, or one for each axis. So are `stride` and `dilation`.
      padding: Zeros around `x`: an int, an int or `(low, high)` pair for each axis, `"SAME"` or
        `"VALID"`.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      `(N, *out, K * C)`, where K is the product of `kernel_size` and the channel runs fastest. With
      `channel_axis=1`, `(N, C * K, *out)`, which is Torch's `unfold` before it flattens `out`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.im2col(jnp.array([[[1.0], [2], [3]]]), 2)[0])
      [[1. 2.]
       [2. 3.]]
    """
    x, last = checks.floating("x", x), checks.channels_last(channel_axis)
    image = windows.spatial_shape("x", x.shape, last)
    window, x = Window.over(image, kernel_size, stride, padding, dilation).padding_first(x, last)
    options = Patches(window, windows.spatial_shape("x", x.shape, last), last)
    check_patch("x", options.channels(x.shape), options.window)
    return dispatch.run(op.describe_im2col(options), implementation, x)[0]


def col2im(
    cols: ArrayLike,
    output_size: Sequence[int],
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """The adjoint of `im2col`, and Torch's `fold`: it sums patches into an image.

    The arguments from `kernel_size` on are those of `im2col`.

    Args:
      cols: What `im2col` gives for such an image. Its axes `out` may be flattened into one.
      output_size: The image's spatial shape, as a tuple of 1 to 3 sizes.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.col2im(jnp.ones((1, 2, 2)), (3,), 2).ravel())
      [1. 2. 1.]
    """
    cols, last = checks.floating("cols", cols), checks.channels_last(channel_axis)
    if isinstance(output_size, str) or not isinstance(output_size, Sequence):
        raise TypeError(f"output_size must be a tuple of 1 to 3 sizes, got {output_size!r}")
    if not 1 <= len(output_size) <= windows.MAX_RANK:
        raise ValueError(f"output_size must have 1 to 3 sizes, got {output_size!r}")
    image = tuple(checks.size("output_size", n) for n in output_size)
    window = Window.over(image, kernel_size, stride, padding, dilation, windows.Names())
    options = Patches(window, image, last)
    given, positions = windows.spatial_shape("cols", cols.shape, last), options.positions
    patch, taps = options.channels(cols.shape), options.window.taps
    if given not in (positions, (math.prod(positions),)) or patch % taps:
        needed = ", ".join(map(str, options.shape("N", positions, f"{taps} * C")))
        raise ValueError(
            f"cols must have shape ({needed}), or that with its {math.prod(positions)} positions "
            f"on one axis, for output_size {image} and kernel_size {options.window.size}, "
            f"got {cols.shape}" + windows.batch_hint("cols", cols.ndim == len(image) + 1)
        )
    check_patch("cols", patch // taps, options.window)
    cols = sharding.by_batch(cols).reshape(options.shape(cols.shape[0], positions, patch))
    bare, edges = window.with_static_padding()
    if edges is None:
        return dispatch.run(op.describe_col2im(options), implementation, cols)[0]
    (padded,) = dispatch.run(
        op.describe_col2im(Patches(bare, window.padded(image), last)), implementation, cols
    )
    return windows.pad(padded, [(-low, -high) for low, high in edges], last)


def check_patch(name: str, channels: int, window: Window) -> None:
    checks.size(f"the channels of {name} times the size of the window", channels * window.taps, 0)
