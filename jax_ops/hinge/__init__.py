"""Hinge trees and ferns: the ops, their parameters, and statistics of a forest on data."""

from jax_ops.hinge.ops import hinge_conv, hinge_forest
from jax_ops.hinge.parameters import fix_thresholds, init
from jax_ops.hinge.statistics import leaf_map, median_thresholds, reachability

__all__ = [
    "fix_thresholds",
    "hinge_conv",
    "hinge_forest",
    "init",
    "leaf_map",
    "median_thresholds",
    "reachability",
]
