"""im2col and col2im as ops. Each is the other's adjoint."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ops._src.core.op import Arrays, Axes, Op, numbered
from jax_ops._src.im2col import cuda, reference
from jax_ops._src.im2col.options import Patches


def axes(options: Patches, stem: str, channels: str) -> Axes:
    return options.shape("batch", numbered(stem, len(options.image)), channels)


def _unfold(options: Patches, _: Sequence[int], x: jax.Array) -> Arrays:
    return (cuda.im2col(options, x[0])[None],)


def _fold(options: Patches, _: Sequence[int], columns: jax.Array) -> Arrays:
    return (cuda.col2im(options, columns[0])[None],)


def describe_im2col(options: Patches) -> Op:
    return Op(
        name="im2col",
        options=options,
        ins=(axes(options, "pixel", "channel"),),
        outs=(axes(options, "position", "patch"),),
        independent=("batch",),
        batch="batch",
        reference=reference.im2col,
        forward=_unfold,
        adjoint=describe_col2im,
    )


def describe_col2im(options: Patches) -> Op:
    op = describe_im2col(options)
    return dataclasses.replace(
        op,
        name="col2im",
        ins=op.outs,
        outs=op.ins,
        reference=reference.col2im,
        forward=_fold,
        adjoint=describe_im2col,
    )
