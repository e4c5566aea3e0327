"""The calls of the softmax kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from jax_ops._src.core import rows
from jax_ops._src.core.op import Arrays

if TYPE_CHECKING:
    from jax_ops._src.softmax.op import Options


def _softmax_call(name: str, options: Options, wanted: int | None, *args: jax.Array) -> Arrays:
    return (rows.map_rows(name, options.start, options.stop, wanted, args, 3, log=options.log),)


def softmax(options: Options, vmap_sizes: Sequence[int], x: jax.Array) -> Arrays:
    return _softmax_call("softmax_forward", options, vmap_sizes[0], x)


def softmax_backward(
    options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array
) -> Arrays:
    """Takes the input of log-softmax or the result of softmax first, and the cotangent last."""
    return _softmax_call("softmax_backward", options, vmap_sizes[-1], args[0], args[-1])
