"""The calls of the softmax kernels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import vmap_size_of
from jax_ops._src.rows import kernels as row_kernels
from jax_ops._src.softmax.options import Options


def _call(name: str, options: Options, wanted: int | None, args: Arrays) -> Arrays:
    x, temperature, others = options.unpack(args)
    arrays = [jnp.broadcast_to(x, (vmap_size_of(args), *x.shape[1:])), *others[-1:]]
    rate = (
        jnp.zeros(0, checks.compute_dtype(x)) if temperature is None else 1 / temperature[:, None]
    )
    axes = options.start, options.stop
    return (row_kernels.map_rows(name, *axes, wanted, arrays, more=[rate], log=options.log),)


def softmax(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    return _call("softmax_forward", options, vmap_sizes[0], args)


def softmax_backward(
    options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array
) -> Arrays:
    """Takes the operands of log-softmax, or any temperature and the result of softmax."""
    if options.tempered and not options.log:
        args = args[1], args[0], args[2]
    return _call("softmax_backward", options, vmap_sizes[0], args)
