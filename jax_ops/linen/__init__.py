"""Layers for Flax Linen."""

from jax_ops.linen.hinge import HingeConv, HingeForest

__all__ = ["HingeConv", "HingeForest"]
