"""One device's share of the fused loss.

It serves every implementation: the products are XLA's, and `cross_entropy` picks its kernel or its
reference for each chunk. So this op has no kernel calls of its own.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax

from jax_ops._src.core import sharding
from jax_ops._src.core.one_pass import in_one_pass
from jax_ops._src.core.op import Arrays, Axes, Mask
from jax_ops._src.linear_loss import chunks
from jax_ops._src.linear_loss.chunks import Inputs

if TYPE_CHECKING:
    from jax_ops._src.linear_loss.op import Options


def on_class_shards(
    static: tuple[Options, Any], _: str | None, names: Axes, *args: jax.Array
) -> Arrays:
    options, tree = static
    names = (*jax.tree.leaves(options.settings.axis_name), *names)
    settings = dataclasses.replace(options.settings, axis_name=names)
    return on_shard((dataclasses.replace(options, settings=settings), tree), *args)


def on_shard(static: tuple[Options, Any], *args: jax.Array) -> Arrays:
    """The scaled sum of one device's rows, then their results."""
    options, tree = static
    given, settings = tree.unflatten(args), options.settings
    # Marked here, a shared parameter's gradient is summed over devices once, not for each chunk.
    parameters = given.kernel, given.bias, given.class_weights
    kernel, bias, class_weights = jax.tree.map(
        lambda a: sharding.vary_like([a], [given.hidden, given.labels])[0], parameters
    )
    given = given._replace(kernel=kernel, bias=bias, class_weights=class_weights)

    def value(*arrays: Any) -> tuple:
        return chunks.value(options, Inputs(*arrays))

    def with_gradients(wanted: Mask, *arrays: Any) -> tuple:
        return chunks.value_and_gradients(options, wanted, Inputs(*arrays))

    # A float16 gradient would underflow before a loss scale reaches it.
    if settings.reduction != "none" and settings.axis_name is None and options.dtype != "float16":
        value = in_one_pass(value, with_gradients, 3)
    total, results = value(*given)
    return (total, *(results[name] for name in settings.options.results))
