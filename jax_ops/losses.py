"""Softmax and its losses."""

from jax_ops._src.cross_entropy.api import cross_entropy
from jax_ops._src.cross_entropy.caffe2 import softmax_with_loss, spatial_softmax_with_loss
from jax_ops._src.cross_entropy.reduction import CrossEntropyStats
from jax_ops._src.linear_loss.api import linear_cross_entropy
from jax_ops._src.softmax.api import log_softmax, softmax

__all__ = [
    "CrossEntropyStats",
    "cross_entropy",
    "linear_cross_entropy",
    "log_softmax",
    "softmax",
    "softmax_with_loss",
    "spatial_softmax_with_loss",
]
