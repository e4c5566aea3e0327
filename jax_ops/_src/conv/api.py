"""The public convolution and transposed convolution."""

import dataclasses
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.conv import op, products, reference
from jax_ops._src.conv.options import Options
from jax_ops._src.conv.upsampling import Upsampling
from jax_ops._src.core import checks, dispatch, sharding, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import (
    Padding,
    Sizes,
    Window,
)
from jax_ops._src.im2col.api import check_patch
from jax_ops._src.im2col.options import Patches


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    for_optimizer: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """A cross-correlation, as Torch's `conv1d`, `conv2d` and `conv3d`: the kernel is not flipped.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 1 to 3 spatial axes.
      kernel: `(*size, C // groups, O)`, or with `channel_axis=1` `(O, C // groups, *size)`.
      bias: `(O,)`.
      stride: An int, or one for each axis.
      padding: Zeros around `x`: an int, an int or `(low, high)` pair for each axis, `"SAME"` or
        `"VALID"`.
      dilation: An int, or one for each axis.
      groups: Splits both `C` and `O` into so many consecutive blocks.
      channel_axis: -1 or 1.
      precision: That of the products, as in `lax.conv_general_dilated`, or a dot algorithm, which
        gets at least the bits that it asks for.
      for_optimizer: Say so if `kernel` is a parameter, perhaps after a cast. Its gradient is then
        moved out of cuDNN's layout first, so that the update can work in place. No result changes.
      implementation: `"cuda"` never uses cuDNN: it runs the depthwise kernels, the narrow ones on
        tensor cores, or those of `im2col` around a matrix product. `"xla"` is
        `lax.conv_general_dilated`. None chooses among those kernels and cuDNN from the shapes,
        separately for the result and each gradient, and may rearrange the arrays for cuDNN.

    Returns:
      `(N, *out, O)` or `(N, O, *out)`, in the dtype of `x`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> jax_ops.conv(jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16)), stride=2, padding=1).shape
      (8, 16, 16, 16)
    """
    given = _Arguments.of(x, kernel, bias, groups, channel_axis, precision, transposed=False)
    window = Window.over(given.spatial, given.size, stride, padding, dilation)
    # The unread pixels are padding in a gradient's convolution, and `lax` needs that static.
    window, x = window.trimmed(given.spatial).padding_first(given.x, given.last)
    given = dataclasses.replace(given, x=x)
    return given.run(window, given.spatial, None, for_optimizer, implementation)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    for_optimizer: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The adjoint of `conv` with the same kernel, as Torch's `conv_transpose1d` to `3d`.

    Along each axis the result has the size
    `(in - 1) * stride - low - high + dilation * (size - 1) + 1 + output_padding`. The arguments
    that are not listed here are those of `conv`.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 1 to 3 spatial axes.
      kernel: `(*size, O // groups, C)`, or with `channel_axis=1` `(C, O // groups, *size)`.
      padding: What is cut off the result: an int, or an int or `(low, high)` pair for each axis.
        `"SAME"` and `"VALID"` are those of `lax.conv_transpose`.
      output_padding: Lengthens the result at its high end. It is less than the larger of `stride`
        and `dilation`, and 0 with `"SAME"` or `"VALID"`.
      implementation: `"cuda"` and None are as for `conv`. `"xla"` is the gradient of
        `lax.conv_general_dilated` with respect to its input.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x, kernel = jnp.ones((8, 16, 16, 64)), jnp.ones((4, 4, 3, 64))
      >>> jax_ops.conv_transpose(x, kernel, stride=2, padding=1).shape
      (8, 32, 32, 3)
    """
    given = _Arguments.of(x, kernel, bias, groups, channel_axis, precision, transposed=True)
    plan = Upsampling.of(given.spatial, given.size, stride, padding, output_padding, dilation)
    return given.run(plan.window, plan.image, plan.edges, for_optimizer, implementation)


@dataclasses.dataclass(frozen=True)
class _Arguments:
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    groups: int
    last: bool
    precision: Any
    transposed: bool

    @classmethod
    def of(
        cls,
        x: ArrayLike,
        kernel: ArrayLike,
        bias: ArrayLike | None,
        groups: int,
        channel_axis: int,
        precision: Any,
        transposed: bool,
    ) -> "_Arguments":
        x, kernel = checks.floating("x", x), checks.floating("kernel", kernel)
        groups, last = checks.integer("groups", groups, 1), checks.channels_last(channel_axis)
        rank = len(windows.spatial_shape("x", x.shape, last))
        channels = x.shape[-1 if last else 1]
        hint = windows.batch_hint("x", kernel.ndim == x.ndim + 1)
        if hint:
            raise ValueError(
                f"x must have as many axes as kernel, of shape {kernel.shape}, got {x.shape}{hint}"
            )
        if channels % groups:
            raise ValueError(f"groups must divide the {channels} channels of x, got {groups}")
        needed = (f"O // {groups}", channels) if transposed else (channels // groups, "O")
        found = kernel.shape[-2:] if last else kernel.shape[1::-1]
        size = kernel.shape[:-2] if last else kernel.shape[2:]
        if (
            len(size) != rank
            or 0 in size
            or found[transposed] != needed[transposed]
            or found[1] % groups
        ):
            layout = ("*size", *needed) if last else (*needed[::-1], "*size")
            raise ValueError(
                f"kernel must have shape ({', '.join(map(str, layout))}) for x of shape {x.shape}, "
                f"with {rank} positive sizes and O a multiple of groups={groups}, "
                f"got {kernel.shape}"
            )
        outputs = found[0] * groups if transposed else found[1]
        bias = None if bias is None else checks.floating("bias", bias)
        if bias is not None and bias.shape != (outputs,):
            raise ValueError(f"bias must have shape ({outputs},), got {bias.shape}")
        return cls(x, kernel, bias, groups, last, precision, transposed)

    @property
    def spatial(self) -> tuple[int, ...]:
        return windows.spatial_shape("x", self.x.shape, self.last)

    @property
    def size(self) -> tuple[int, ...]:
        return self.kernel.shape[:-2] if self.last else self.kernel.shape[2:]

    def run(
        self,
        window: Window,
        image: tuple[int, ...],
        edges: Any,
        for_optimizer: bool,
        implementation: Implementation,
    ) -> jax.Array:
        implementation = checks.implementation(implementation)
        channels = self.kernel.shape[-2 if self.last else 1] * self.groups
        check_patch("kernel", channels, window)
        own_kernels = implementation == "cuda"
        patches = Patches(window, image, self.last)
        dtype = checks.common_dtype(self.x.dtype, self.kernel.dtype)
        precision, dtype = products.resolve(self.precision, dtype)
        arrays = [self.x.astype(dtype), self.kernel.astype(dtype)]
        bias, inside = self.bias, None
        if bias is not None:
            exact = checks.common_dtype(dtype, bias.dtype)
            bias = sharding.like(bias.astype(checks.compute_dtype(*arrays, bias)), None)
            # A transposed one without groups may be a sum over devices, and each would add it.
            if edges is None and (self.groups > 1 or not self.transposed):
                arrays, bias, inside = [*arrays, bias], None, exact.name
        flags = self.transposed, own_kernels, checks.flag("for_optimizer", for_optimizer)
        options = Options(patches, self.groups, precision, *flags, inside)
        (y,) = dispatch.run(op.describe(options), implementation, *arrays)
        y = reference.with_bias(windows.pad(y, edges, self.last), bias, self.last)
        return y.astype(self.x.dtype)
