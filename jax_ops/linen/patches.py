"""Convolution layers for Flax Linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.linear import canonicalize_padding
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.conv import layers
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.layers import LINEN, features_of
from jax_ops._src.core.windows import Padding, Sizes


class FullConv(nn.Module):
    """`jax_ops.conv_transpose` as a layer, with the arguments of `jax_ops.nnx.FullConv`.

    Example:
      >>> import jax
      >>> from jax_ops.linen import FullConv
      >>> layer, x = FullConv(3, (4, 4), 2, padding=1), jax.numpy.ones((8, 16, 16, 64))
      >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
      (8, 32, 32, 3)
    """

    features: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Padding = 0
    output_padding: Sizes = 0
    kernel_dilation: Sizes = 1
    feature_group_count: int = 1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: nn.initializers.Initializer | None = None
    bias_init: nn.initializers.Initializer = nn.initializers.zeros_init()
    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        shape = layers.full_kernel_shape(self, features_of(x), self.features, LINEN)
        kernel_init = self.kernel_init or layers.full_kernel_init(self.feature_group_count)
        kernel = self.param("kernel", kernel_init, shape, self.param_dtype)
        return layers.full_conv(self, x, kernel, _bias(self))


class Conv(nn.Conv):
    """`flax.linen.Conv` on `jax_ops.conv`, with the same arguments, parameters and results.

    What that op cannot express, such as `input_dilation`, goes to `lax`, or under
    `implementation="cuda"` is an error.
    """

    implementation: Implementation = None

    def __post_init__(self) -> None:
        own = self.conv_general_dilated_cls or self.conv_general_dilated
        if isinstance(hook := layers.ConvHook.unless(own, self.implementation), layers.ConvHook):
            self.conv_general_dilated = hook
        super().__post_init__()


class ConvTranspose(nn.ConvTranspose):
    """`flax.linen.ConvTranspose` on `jax_ops.conv_transpose`. See `Conv`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = layers.transposed_kernel_shape(self, features_of(inputs), self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        kernel = layers.masked(kernel, self.mask)
        arrays: Any = self.promote_dtype(inputs, kernel, _bias(self), dtype=self.dtype)
        inputs, kernel, bias = arrays
        padding = canonicalize_padding(self.padding, kernel.ndim - 2)
        return layers.flax_conv_transpose(self, inputs, kernel, bias, padding)


def _bias(layer: FullConv | ConvTranspose) -> jax.Array | None:
    if not layer.use_bias:
        return None
    return layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
