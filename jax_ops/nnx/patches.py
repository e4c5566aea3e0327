"""Convolution layers for Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.linear import canonicalize_padding
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.conv import layers
from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.layers import NNX, forwards_to, shows_signature
from jax_ops._src.core.windows import Padding, Sizes


@shows_signature
class FullConv(nnx.Module):
    """`jax_ops.conv_transpose` as a layer: Torch's `ConvTranspose`, with channels last.

    Its parameters are `kernel`, of shape `(*kernel_size, out_features // feature_group_count,
    in_features)`, and `bias`.

    Args:
      in_features: The channels of the input.
      out_features: The channels of the result.
      kernel_size: The window's size along each of 1 to 3 axes. An int is a 1-D window.
      strides: An int, or one for each axis.
      padding: What is cut off the result, as for `jax_ops.conv_transpose`.
      output_padding: Lengthens the result at its high end, as there.
      kernel_dilation: An int, or one for each axis.
      feature_group_count: The number of groups, which divides both channel counts.
      use_bias: Whether there is a bias.
      dtype: That of the products and the result. By default, the promotion of the input and the
        parameters.
      param_dtype: The dtype of the parameters.
      precision: That of the products.
      kernel_init: The kernel's initialiser. By default LeCun normal, over the taps and the input
        channels of a group.
      bias_init: The bias's initialiser. By default zeros.
      implementation: As for `jax_ops.conv_transpose`.
      rngs: The source of the random keys.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_ops.nnx import FullConv
      >>> FullConv(64, 3, (4, 4), 2, padding=1, rngs=nnx.Rngs(0))(jnp.ones((8, 16, 16, 64))).shape
      (8, 32, 32, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        *,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        kernel_dilation: Sizes = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.kernel_size = kernel_size
        self.strides = strides
        self.padding = padding
        self.output_padding = output_padding
        self.kernel_dilation = kernel_dilation
        self.feature_group_count = feature_group_count
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.implementation = implementation
        shape = layers.full_kernel_shape(self, in_features, out_features, NNX)
        kernel_init = kernel_init or layers.full_kernel_init(feature_group_count)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.data(
            nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype)) if use_bias else None
        )

    def __call__(self, x: ArrayLike) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        return layers.full_conv(self, x, self.kernel[...], bias)


@shows_signature
class Conv(nnx.Conv):
    """`flax.nnx.Conv` on `jax_ops.conv`, with the same arguments, parameters and results.

    What that op cannot express, such as `input_dilation`, goes to `lax`, or under
    `implementation="cuda"` is an error.
    """

    @forwards_to(nnx.Conv)
    def __init__(self, *args: Any, implementation: Implementation = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.implementation = implementation

    def __setattr__(self, name: str, value: Any) -> None:
        """Flax's `__call__` knows only its hook, so that follows `implementation`."""
        if name == "implementation":
            value = checks.implementation(value)
            self.conv_general_dilated = layers.ConvHook.unless(self.conv_general_dilated, value)
        super().__setattr__(name, value)


@shows_signature
class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` on `jax_ops.conv_transpose`. See `Conv`."""

    @forwards_to(nnx.ConvTranspose)
    def __init__(self, *args: Any, implementation: Implementation = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.implementation = checks.implementation(implementation)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        kernel = layers.masked(self.kernel[...], self.mask)
        bias = None if self.bias is None else self.bias[...]
        inputs, kernel, bias = self.promote_dtype((inputs, kernel, bias), dtype=self.dtype)
        padding = canonicalize_padding(self.padding, kernel.ndim - 2)
        return layers.flax_conv_transpose(self, inputs, kernel, bias, padding)
