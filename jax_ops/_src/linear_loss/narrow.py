"""A chunk's backward pass as an op of its own, which gives the logits' gradient in bfloat16.

A derivative has the dtype of its argument. A product in bfloat16 would have to read that gradient
in float32 and write it again, so here the kernel rounds it.
"""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ops._src.core import dispatch
from jax_ops._src.core.op import Arrays, Op
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.op import Options
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.stored import Stored


def _reference(options: Options, *args: jax.Array) -> Arrays:
    given, cotangents = options.unpack(args)

    def outputs(logits: jax.Array) -> Results:
        results = options.loss.reference(given._replace(logits=logits))
        return {name: results[name] for name in cotangents}

    return (jax.vjp(outputs, given.logits)[1](cotangents)[0].astype("bfloat16"),)


def _kernel(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    sizes = {"d_logits": vmap_sizes[0]}
    return (options.source.backward(options.loss, *options.unpack(args), sizes)["d_logits"],)


def logits_gradient(loss: Loss, given: Operands, cotangents: Results) -> jax.Array:
    source, operands = Stored(), given.present
    op = Op(
        name=f"{loss.name}_narrow_backward",
        options=Options(dataclasses.replace(loss, narrow=True), source, tuple(operands), None),
        ins=tuple(source.axes(name, loss, given) for name in (*operands, *loss.outputs)),
        outs=(source.axes("logits", loss, given),),
        independent=source.axes("loss", loss, given),
        batch=None,
        reference=_reference,
        forward=_kernel,
        local=True,
    )
    ordered = (cotangents[name] for name in loss.outputs)
    return dispatch.run(op, loss.implementation, *operands.values(), *ordered)[0]
