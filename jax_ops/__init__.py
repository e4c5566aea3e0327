"""Fast CUDA ops for JAX that behave like built-in ones."""

# A public module never has the name of a public function, which would shadow it here.
from jax_ops import activations, diagnostics, hinge, losses
from jax_ops.activations import (
    activation,
    gated_activation,
    normalize_channels,
    normalize_channels_softmax,
    scale_bias_activation,
)
from jax_ops.boxes import KeptBoxes, box_iou, nms
from jax_ops.hinge import hinge_conv, hinge_forest
from jax_ops.losses import (
    CrossEntropyStats,
    LogProbs,
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    log_probs,
    log_softmax,
    resized_cross_entropy,
    softmax,
    softmax_with_loss,
    spatial_softmax_with_loss,
)
from jax_ops.norms import Statistics, batch_norm, group_norm
from jax_ops.patches import causal_conv, col2im, conv, conv_transpose, im2col
from jax_ops.pooling import avg_pool, max_pool
from jax_ops.resizing import resize
from jax_ops.rewrite import accelerate
from jax_ops.roi import (
    light_head_roi_align,
    light_head_rois,
    multiscale_roi_align,
    ps_roi_align,
    roi_align,
)

__version__ = "0.2.0"
__all__ = [
    "CrossEntropyStats",
    "KeptBoxes",
    "LogProbs",
    "Statistics",
    "accelerate",
    "activation",
    "activations",
    "avg_pool",
    "batch_norm",
    "box_iou",
    "causal_conv",
    "col2im",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "diagnostics",
    "divergence",
    "gated_activation",
    "group_norm",
    "hinge",
    "hinge_conv",
    "hinge_forest",
    "im2col",
    "light_head_roi_align",
    "light_head_rois",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "losses",
    "max_pool",
    "multiscale_roi_align",
    "nms",
    "normalize_channels",
    "normalize_channels_softmax",
    "ps_roi_align",
    "resize",
    "resized_cross_entropy",
    "roi_align",
    "scale_bias_activation",
    "softmax",
    "softmax_with_loss",
    "spatial_softmax_with_loss",
]
