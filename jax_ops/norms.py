"""Batch, group and instance norm, fused with the residual and the activation that follow."""

from jax_ops._src.norm.api import Statistics, batch_norm, group_norm

__all__ = ["Statistics", "batch_norm", "group_norm"]
