"""The norms as an op: its axes, what it keeps, and where the default leaves it to XLA."""

import dataclasses
from itertools import compress
from typing import Any

import jax

from jax_ops._src.activations.formulas import CURVED
from jax_ops._src.core import dispatch
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays, Axes, Op, Residuals, ShardedReduction
from jax_ops._src.norm import cuda, reference
from jax_ops._src.norm.options import BY_SIGN, Extra, Operands, Options, pack

# A block takes the pixels of one example's channels. With fewer, most of its threads are idle.
LEAST_PIXELS = 16


def on_batch_shards(op: Op, names: Axes) -> Op:
    """For an op whose options have the `names` of the mesh axes that its statistics span."""
    options: Any = op.options
    options = dataclasses.replace(options, names=options.names + names)
    return dataclasses.replace(op, options=options, sharded_reduction=None, local=True)


def _residuals(options: Options, data: Axes) -> Residuals:
    results = (False,) if options.has.mean else (False, True, True)
    extra = compress(Extra((*data[:-1], "pack"), ("batch", "channel")), options.extra)
    kept = (*compress(options.kept, options.given), *results)
    return Residuals(kept, tuple(extra), reference.tangent, reference.pullback)


def _is_faster_on_xla(options: Options, x: jax.Array) -> bool:
    if options.has.mean:  # Then the op is elementwise, and XLA fuses it into its neighbours.
        return options.activation not in CURVED
    pixels = x.shape[options.pixel_axis]
    if not isinstance(pixels, int):
        return False
    planes = pixels > 1 and not options.channels_last
    # Odd planes of a half type are not aligned, so a thread would load two bytes at a time.
    if planes and pixels % 2 and x.dtype.itemsize == 2:
        return True
    return pixels < LEAST_PIXELS and (planes or options.groups is not None)


def run(options: Options, implementation: Implementation, given: Operands) -> Arrays:
    """`y`, and unless they are given, the mean and the variance."""
    x, own_statistics = given.x, not options.has.mean
    by_sign = options.has.residual and not options.add_last and options.activation in BY_SIGN
    options = dataclasses.replace(options, signs=by_sign and x.shape[2] % pack(x) == 0)
    data = ("batch", "pixel", "channel") if options.channels_last else ("batch", "channel", "pixel")
    statistic = ("channel",) if options.groups is None else ("batch", "group")
    reduces_batch = options.groups is None and own_statistics
    chooses = implementation is None and not options.measured
    fused = chooses and not own_statistics
    if chooses and _is_faster_on_xla(options, x):
        implementation = "xla"
    args = list(compress(given, options.given))
    op = Op(
        name="batch_norm" if options.groups is None else "group_norm",
        options=options,
        ins=tuple(data if a.ndim == 3 else ("batch", "channel")[-a.ndim :] for a in args),
        outs=(data, statistic, statistic) if own_statistics else (data,),
        independent=() if reduces_batch else ("batch",),
        batch=None if reduces_batch else "batch",
        reference=reference.norm,
        forward=None if fused else cuda.forward,
        backward=cuda.backward,
        residuals=_residuals(options, data),
        skips_zeros=True,
        auxiliary=0 if options.groups is None else 2,
        sharded_reduction=ShardedReduction("batch", op=on_batch_shards) if reduces_batch else None,
    )
    return dispatch.run(op, implementation, *args)
