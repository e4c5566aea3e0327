"""Resizing as an op. Its adjoint is the same op on the transposed matrices."""

from collections.abc import Sequence

import jax

from jax_ops._src.core.op import Arrays, Op, numbered
from jax_ops._src.resize import cuda, geometry, reference
from jax_ops._src.resize.options import Resizing


def _forward(options: Resizing, _: Sequence[int], x: jax.Array) -> Arrays:
    return (cuda.resize(options, x[0])[None],)


def _adjoint(options: Resizing) -> Op:
    return describe(options.transposed)


def is_left_to_xla(options: Resizing, x: jax.Array) -> bool:
    """Whether it is a plain broadcast, of pixels that the kernel would load piece by piece.

    With channels first the kernel is faster all the same, since XLA's sum of neighbours is slow.
    """
    narrow = options.channels_last and x.dtype.itemsize * x.shape[-1] % 16 != 0
    return narrow and all(map(geometry.repeats, options.axes))


def describe(options: Resizing) -> Op:
    given, made = (
        options.shape("batch", numbered(stem, len(options.axes)), "channel")
        for stem in ("source", "target")
    )
    return Op(
        name="resize",
        options=options,
        ins=(given,),
        outs=(made,),
        independent=("batch", "channel"),
        batch="batch",
        reference=reference.resize,
        forward=_forward,
        adjoint=_adjoint,
    )
