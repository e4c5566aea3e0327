"""im2col and col2im, and convolution."""

from jax_ops._src.conv.api import conv, conv_transpose
from jax_ops._src.im2col.api import col2im, im2col

__all__ = ["col2im", "conv", "conv_transpose", "im2col"]
