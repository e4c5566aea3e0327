"""The benchmark's tables. Each has one file of recorded results."""

import fnmatch
from collections.abc import Sequence

from benchmarks.harness.run import Workloads
from benchmarks.harness.workload import Workload
from benchmarks.ops import (
    activations,
    boxes,
    causal_conv,
    cross_entropy,
    hinge,
    im2col,
    linear_loss,
    loss_options,
    norm,
    pool,
    resize,
    roi,
    softmax,
)
from benchmarks.ops.conv import catalogue
from benchmarks.ops.conv import rows as conv

TABLES: dict[str, Workloads] = {
    "hinge": hinge.workloads,
    "hinge-nearby": hinge.nearby,
    "hinge-sizes": hinge.sizes,
    "softmax": softmax.workloads,
    "softmax-nearby": softmax.nearby,
    "cross_entropy": cross_entropy.workloads,
    "cross_entropy-nearby": cross_entropy.nearby,
    "cross_entropy-options": loss_options.workloads,
    "cross_entropy-options-nearby": loss_options.nearby,
    "linear_loss": linear_loss.workloads,
    "linear_loss-models": linear_loss.models,
    "linear_loss-post-training": linear_loss.post_training,
    "roi": roi.workloads,
    "roi-nearby": roi.nearby,
    "roi-grids": roi.grids,
    "boxes": boxes.workloads,
    "im2col": im2col.workloads,
    "im2col-nearby": im2col.nearby,
    "conv": conv.strided,
    "conv-kinds": conv.kinds,
    "conv-narrow": conv.narrow,
    "conv-float32": conv.in_float32,
    "conv-planar": conv.planar,
    "conv-nearby": conv.nearby,
    "causal_conv": causal_conv.workloads,
    "catalogue-tuning": catalogue.tuning,
    "catalogue-held-out": catalogue.held_out,
    "activations": activations.workloads,
    "activations-later": activations.later,
    "activations-nearby": activations.nearby,
    "resize": resize.workloads,
    "resize-nearby": resize.nearby,
    "norm": norm.workloads,
    "norm-models": norm.models,
    "pool": pool.workloads,
    "pool-nearby": pool.nearby,
}
# Common work for each op, ties included.
HEADLINE = {
    "xent/llm": "Cross entropy, 131,072 classes",
    "xent/cityscapes-nhwc": "Cross entropy for each pixel",
    "xent/linear": "Output layer with its loss",
    "softmax/vocab": "Softmax, rows of 131,072",
    "softmax/attention": "Softmax, rows of 1,024",
    "roi/mask-rcnn": "RoI align, Mask R-CNN",
    "roi/light-head": "Position-sensitive RoI align",
    "deconv/dcgan": "Transposed convolution, DCGAN",
    "deconv/fcn8": "Transposed convolution, FCN-8",
    "conv/stem": "7 x 7 convolution of RGB",
    "conv/3x3": "3 x 3 convolution, 128 channels",
    "act/scale-bias-mish": "Scale, bias and Mish",
    "hinge/2d": "Hinge tree convolution",
}


def select(tables: Sequence[str], patterns: Sequence[str]) -> list[Workload]:
    """The rows of these tables, and those of any table whose names match a shell pattern."""
    rows = {row.name: row for workloads in TABLES.values() for row in workloads()}
    names = [row.name for table in tables for row in TABLES[table]()]
    for pattern in patterns:
        if not (found := fnmatch.filter(rows, pattern)):
            raise ValueError(f"no row matches {pattern!r}; there are {', '.join(rows)}")
        names += found
    return [rows[name] for name in dict.fromkeys(names)]
