"""Softmax and its losses."""

from jax_ops._src.cross_entropy.api import CrossEntropyStats, cross_entropy
from jax_ops._src.cross_entropy.caffe2 import softmax_with_loss, spatial_softmax_with_loss
from jax_ops._src.cross_entropy.optax import (
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from jax_ops._src.divergence.api import divergence
from jax_ops._src.linear_loss.api import linear_cross_entropy, linear_divergence, linear_log_probs
from jax_ops._src.log_probs.api import LogProbs, log_probs
from jax_ops._src.resized_loss.api import resized_cross_entropy
from jax_ops._src.softmax.api import log_softmax, softmax

__all__ = [
    "CrossEntropyStats",
    "LogProbs",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "resized_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_with_loss",
    "spatial_softmax_with_loss",
]
