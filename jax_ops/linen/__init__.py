"""Layers for Flax Linen."""

from jax_ops.linen.activations import ScaleBiasActivation
from jax_ops.linen.hinge import HingeConv, HingeForest
from jax_ops.linen.norms import BatchNorm, GroupNorm, InstanceNorm
from jax_ops.linen.patches import Conv, ConvTranspose, FullConv

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "FullConv",
    "GroupNorm",
    "HingeConv",
    "HingeForest",
    "InstanceNorm",
    "ScaleBiasActivation",
]
