"""Slow NumPy loops that share no code with the library."""

from tests.oracles import (
    activations,
    boxes,
    causal_conv,
    conv,
    cross_entropy,
    divergence,
    hinge,
    im2col,
    linear_loss,
    log_probs,
    norm,
    pool,
    resize,
    roi,
    softmax,
)

__all__ = [
    "activations",
    "boxes",
    "causal_conv",
    "conv",
    "cross_entropy",
    "divergence",
    "hinge",
    "im2col",
    "linear_loss",
    "log_probs",
    "norm",
    "pool",
    "resize",
    "roi",
    "softmax",
]
