"""Softmax and its losses."""

from jax_ops.losses.caffe2 import softmax_with_loss, spatial_softmax_with_loss
from jax_ops.losses.entropy import cross_entropy
from jax_ops.losses.linear import linear_cross_entropy
from jax_ops.losses.probabilities import log_softmax, softmax
from jax_ops.losses.totals import CrossEntropyStats

__all__ = [
    "CrossEntropyStats",
    "cross_entropy",
    "linear_cross_entropy",
    "log_softmax",
    "softmax",
    "softmax_with_loss",
    "spatial_softmax_with_loss",
]
