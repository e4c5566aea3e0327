"""Layers for Flax NNX."""

from jax_ops.nnx.activations import ScaleBiasActivation
from jax_ops.nnx.hinge import HingeConv, HingeForest, Ordinals
from jax_ops.nnx.norms import BatchNorm, GroupNorm, InstanceNorm
from jax_ops.nnx.patches import Conv, ConvTranspose, FullConv
from jax_ops.nnx.rewrite import accelerate

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "FullConv",
    "GroupNorm",
    "HingeConv",
    "HingeForest",
    "InstanceNorm",
    "Ordinals",
    "ScaleBiasActivation",
    "accelerate",
]
