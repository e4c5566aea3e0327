"""Softmax and log-softmax as ops: their options and axes, and what each keeps for its gradient."""

import dataclasses
import functools

import jax

from jax_ops._src.core import dispatch
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays, Axes, Op, ShardedReduction, numbered
from jax_ops._src.softmax import cuda, reference


@dataclasses.dataclass(frozen=True)
class Options:
    """The classes lie along the axes from `start` up to `stop`."""

    start: int
    stop: int
    log: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.start, self.stop))


def _on_class_shards(options: Options, _: str | None, names: Axes, *args: jax.Array) -> Arrays:
    if len(args) == 1:
        return reference.softmax(options, args[0], names)
    return reference.softmax_tangent(options, args[0], args[1], names)


def _describe(name: str, options: Options, implementation: Implementation, rank: int) -> Op:
    axes = numbered("axis", rank)
    # With split classes XLA's passes do the work, so "cuda" gathers them.
    shards_classes = len(options.axes) == 1 and implementation != "cuda"
    return Op(
        name=name,
        options=options,
        ins=(axes,),
        outs=(axes,),
        independent=axes[: options.start] + axes[options.stop :],
        batch=None,
        reference=reference.softmax,
        forward=cuda.softmax,
        backward=cuda.softmax_backward,
        sharded_reduction=ShardedReduction(axes[options.start], _on_class_shards)
        if shards_classes
        else None,
    )


def log_softmax(options: Options, implementation: Implementation, x: jax.Array) -> jax.Array:
    op = _describe("log_softmax", options, implementation, x.ndim)
    return dispatch.run(op, implementation, x)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def softmax(options: Options, implementation: Implementation, x: jax.Array) -> jax.Array:
    op = _describe("softmax", options, implementation, x.ndim)
    return dispatch.run(op, implementation, x)[0]


@softmax.defjvp
def _softmax_jvp(
    options: Options, implementation: Implementation, args: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Keeps the result for the backward pass and not the input, as the next layer does anyway."""
    y = softmax(options, implementation, *args)
    op = _describe("softmax", options, implementation, y.ndim)
    op = dataclasses.replace(
        op,
        name="softmax_tangent",
        ins=op.ins * 2,
        reference=reference.softmax_tangent,
        forward=cuda.softmax_backward,
        on_kernel=(False, True),
    )
    return y, dispatch.run(op, implementation, y, *tangents)[0]
