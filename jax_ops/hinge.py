"""Hinge trees and ferns: the ops, their parameters, and statistics of a forest on data."""

from jax_ops._src.hinge.api import hinge_conv, hinge_forest
from jax_ops._src.hinge.greedy import greedy_splits
from jax_ops._src.hinge.parameters import fix_thresholds, init
from jax_ops._src.hinge.statistics import (
    leaf_map,
    margin_map,
    median_thresholds,
    path_map,
    reachability,
)

__all__ = [
    "fix_thresholds",
    "greedy_splits",
    "hinge_conv",
    "hinge_forest",
    "init",
    "leaf_map",
    "margin_map",
    "median_thresholds",
    "path_map",
    "reachability",
]
