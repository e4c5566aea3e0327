"""The pools as ops. The maximum keeps its winners for its gradient, and the average is linear."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ops._src.core.op import Arrays, Axes, Op, Residuals, numbered
from jax_ops._src.pool import cuda, reference
from jax_ops._src.pool.options import Pool


def _axes(options: Pool, stem: str) -> Axes:
    return options.layout("batch", numbered(stem, len(options.image)), "channel")


def describe_average(options: Pool) -> Op:
    on_xla = options.reduction or options.fused or options.fused_tiles
    return Op(
        name="avg_pool",
        options=options,
        ins=(_axes(options, "pixel"),),
        outs=(_axes(options, "position"),),
        independent=("batch", "channel"),
        batch="batch",
        reference=reference.average,
        forward=None if on_xla else cuda.average,
        adjoint=describe_average_adjoint,
    )


def describe_average_adjoint(options: Pool) -> Op:
    op = describe_average(options)
    return dataclasses.replace(
        op,
        name="avg_pool_adjoint",
        ins=op.outs,
        outs=op.ins,
        reference=reference.average_adjoint,
        forward=None if options.reduction or options.fused_tiles else cuda.average_adjoint,
        adjoint=describe_average,
    )


def _maximum(options: Pool, vmap_sizes: Sequence[int], x: jax.Array) -> Arrays:
    """Only the kernel finds the winners in the same pass."""
    if options.fused and len(vmap_sizes) == 1:
        return (reference.largest(options, x[0])[None],)
    return cuda.maximum(options, vmap_sizes, x)


def describe_maximum(options: Pool) -> Op:
    between = (_axes(options, f"pass{i}_") for i in range(len(options.passes) - 1))
    return dataclasses.replace(
        describe_average(options),
        name="max_pool",
        reference=reference.maximum,
        forward=None if options.reduction else _maximum,
        backward=None if options.reduction else cuda.maximum_backward,
        residuals=Residuals(
            kept=(False, False),
            extra=(*between, _axes(options, "position")),
            tangent=reference.maximum_tangent,
            pullback=reference.maximum_pullback,
        ),
        adjoint=None,
    )
