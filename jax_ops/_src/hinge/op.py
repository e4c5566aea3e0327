"""The hinge ops: their axes."""

import dataclasses

from jax_ops._src.core.op import Op, numbered
from jax_ops._src.core.windows import (
    in_layout,
)
from jax_ops._src.hinge import cuda, reference
from jax_ops._src.hinge.options import Options


def describe_conv(options: Options, extra_rank: int, grouped: bool) -> Op:
    assert options.window is not None
    rank, last = len(options.window.size), options.channels_last
    nodes, extra = ("output", "fan_in", "node"), numbered("extra", extra_rank)
    return Op(
        name="hinge_conv",
        options=options,
        ins=(
            in_layout(("batch",), numbered("in", rank), "channel", last),
            nodes,
            nodes,
            ("output", "fan_in", "leaf", *extra),
        ),
        outs=(in_layout(("batch",), numbered("out", rank), "output", last) + extra,),
        # With groups, a shard of the outputs would no longer tell which channels it reads.
        independent=("batch", *extra, *(() if grouped else ("output",))),
        batch="batch",
        reference=reference.conv,
        forward=cuda.forward,
        backward=cuda.backward,
    )


def describe_forest(options: Options, spatial_rank: int, extra_rank: int) -> Op:
    pixels, extra = numbered("pixel", spatial_rank), numbered("extra", extra_rank)
    nodes, last = ("output", "node"), options.channels_last
    return Op(
        name="hinge_forest",
        options=options,
        ins=(
            in_layout(("batch",), pixels, "channel", last),
            nodes,
            nodes,
            ("output", "leaf", *extra),
        ),
        outs=(in_layout(("batch",), pixels, "output", last) + extra,),
        independent=("batch", *pixels, *extra, "output"),
        batch="batch",
        reference=reference.forest,
        forward=cuda.forward,
        backward=cuda.backward,
    )


def describe_mixed_forest(options: Options, spatial_rank: int, extra_rank: int) -> Op:
    forest = describe_forest(options, spatial_rank, extra_rank)
    return dataclasses.replace(
        forest,
        ins=(*forest.ins, ("output", "mix")),
        outs=(tuple("mix" if axis == "output" else axis for axis in forest.outs[0]),),
        independent=(*forest.independent, "mix"),
        reference=reference.mixed_forest,
        forward=cuda.mixed_forward,
        backward=cuda.mixed_backward,
    )
