"""The references of the norm and the convolution, one after the other."""

import functools
from collections.abc import Callable
from itertools import compress

import jax
import jax.numpy as jnp

from jax_ops._src.conv import reference as conv
from jax_ops._src.core import checks
from jax_ops._src.core.op import Arrays
from jax_ops._src.norm import reference as norm
from jax_ops._src.norm.options import Operands as NormOperands
from jax_ops._src.normed_conv.options import Options, Results


def _compose(convolve: Callable[..., Arrays], options: Options, *args: jax.Array) -> Arrays:
    given = options.operands(args)
    a = given.x if given.joined is None else jnp.concatenate([given.x, given.joined], -1)
    if options.norm:
        operands = NormOperands(
            a, given.scale, given.bias, given.residual, mean=given.mean, variance=given.variance
        )
        flat = (
            o.reshape(a.shape[0], -1, a.shape[3]) if o.ndim > 1 else o
            for o in compress(operands, options.norm.given)
        )
        a = norm.norm(options.norm, *flat)[0].reshape(a.shape)
    (y,) = convolve(options.conv, a, given.kernel.astype(a.dtype))
    results = Results(y, a)
    if options.measures:
        average = functools.partial(jnp.mean, axis=(0, 1, 2))
        results = Results(
            y, a, *norm.moments(y.astype(checks.compute_dtype(y)), options.names, average=average)
        )
    return list(compress(results, options.made))


def convolve(options: Options, *args: jax.Array) -> Arrays:
    return _compose(conv.convolve, options, *args)


def by_taps(options: Options, *args: jax.Array) -> Arrays:
    """For XLA to partition by itself."""
    return _compose(conv.by_taps, options, *args)
