"""Layers for Flax NNX."""

from jax_ops.nnx.hinge import HingeConv, HingeForest, Ordinals

__all__ = ["HingeConv", "HingeForest", "Ordinals"]
