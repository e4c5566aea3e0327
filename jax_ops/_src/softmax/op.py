"""Softmax and log-softmax as ops: their axes, and what each keeps for its gradient."""

import dataclasses

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Axes, Op, Residuals, ShardedReduction, numbered
from jax_ops._src.softmax import cuda, reference
from jax_ops._src.softmax.options import Options


def _on_class_shards(op: Op, names: Axes) -> Op:
    assert isinstance(op.options, Options)
    options = dataclasses.replace(op.options, names=names)
    return dataclasses.replace(
        op, options=options, forward=None, backward=None, sharded_reduction=None, local=True
    )


def describe(options: Options, implementation: Implementation, rank: int) -> Op:
    axes = numbered("axis", rank)
    # With split classes XLA's passes do the work, so "cuda" gathers them.
    shards_classes = len(options.axes) == 1 and implementation != "cuda"
    # Softmax keeps its result and not its input, since the next layer keeps that anyway.
    kept = (False, True, True) if options.tempered else (False, True)
    result = Residuals(kept, tangent=reference.tangent, pullback=reference.pullback)
    return Op(
        name="log_softmax" if options.log else "softmax",
        options=options,
        ins=(axes, ()) if options.tempered else (axes,),
        outs=(axes,),
        independent=axes[: options.start] + axes[options.stop :],
        batch=None,
        reference=reference.softmax,
        forward=cuda.softmax,
        backward=cuda.softmax_backward,
        residuals=None if options.log else result,
        on_kernel=(True, False) if options.tempered else None,
        sharded_reduction=ShardedReduction(axes[options.start], op=_on_class_shards)
        if shards_classes
        else None,
    )
