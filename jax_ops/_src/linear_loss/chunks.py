"""A loop over chunks of one axis of named arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import sharding

Named = dict[str, jax.Array]
ALIGNMENT = 8  # Tensor cores want sizes that are multiples of this.
# A product whose result is too small to fill the card has its sum split by XLA into as many as 16
# aligned parts. Both factors are copied if that leaves a remainder.
SMALL_RESULT, SPLIT_ALIGNMENT = 2**22, 16 * ALIGNMENT


def added_classes(classes: Any, d_hidden_size: Any) -> int:
    """How many more classes spare XLA a padded copy of each chunk's logits, and of the kernel."""
    if not isinstance(classes, int):
        return 0
    splits = isinstance(d_hidden_size, int) and d_hidden_size < SMALL_RESULT
    many = classes >= 32 * SPLIT_ALIGNMENT  # So the added ones cost at most 3%.
    return -classes % (SPLIT_ALIGNMENT if splits and many else ALIGNMENT)


def chunk_size(length: Any, most: int) -> Any:
    """At most `most`. A few more chunks may be all of one size, which halves the program."""
    if not isinstance(length, int) or length <= most:
        return jax.core.min_dim(length, most)
    fewest = -(-length // most)
    even = (length // count for count in range(fewest, 2 * fewest) if length % count == 0)
    aligned = most - most % ALIGNMENT or most
    return next((size for size in even if size % ALIGNMENT == 0 or size < ALIGNMENT), aligned)


def chunk_count(length: Any, size: Any) -> Any:
    return 1 if length == size else (length - 1) // size + 1


def sweep(
    step: Callable[[Named, Any], Named],
    arrays: Named,
    axis_of: Callable[[str], int | None],
    length: Any,
    size: Any,
    listed: bool = False,
) -> Named:
    """The results of `step(chunk of the arrays, its start)`, over all chunks.

    Args:
      axis_of: For the name of an array or result, the axis that is chunked, or None. An array
        without it is given whole, and a result without it is summed.
      listed: The results are instead listed along a new last axis.
    """

    def of_chunk(index: Any, width: Any) -> Named:
        def cut(name: str, array: jax.Array) -> jax.Array:
            axis = axis_of(name)
            return array if axis is None else lax.dynamic_slice_in_dim(array, start, width, axis)

        start = index * size
        results = step({name: cut(name, array) for name, array in arrays.items()}, start)
        return {name: array[..., None] for name, array in results.items()} if listed else results

    if length == size:
        return of_chunk(0, size)
    count = chunk_count(length, size)

    def blank(name: str, own: Any) -> jax.Array:
        shape, axis = list(own.shape), -1 if listed else axis_of(name)
        if axis is not None:
            shape[axis] = count if listed else length
        return sharding.vary_like([jnp.zeros(shape, own.dtype)], list(arrays.values()))[0]

    def add(totals: Named, index: Any, width: Any = size) -> Named:
        def joined(name: str, own: jax.Array) -> jax.Array:
            axis, at = (own.ndim - 1, index) if listed else (axis_of(name), index * size)
            if axis is None:
                return totals[name] + own
            return lax.dynamic_update_slice_in_dim(totals[name], own, at, axis)

        # Where JAX differentiates the loop, it would keep every chunk's logits.
        results = jax.checkpoint(lambda i: of_chunk(i, width), prevent_cse=False)(index)
        return {name: joined(name, own) for name, own in results.items()}

    types = jax.eval_shape(lambda: of_chunk(jnp.int32(0), size))
    last = jax.core.min_dim((length - 1) % size + 1, length)
    totals = {name: blank(name, own) for name, own in types.items()}
    looped = count if last == size else count - 1
    turns = jax.core.max_dim(looped, 1)  # A symbolic count may be 0, which `scan` refuses.

    def turn(totals: Named, index: jax.Array) -> tuple[Named, None]:
        if turns == looped:
            return add(totals, index), None
        return lax.cond(index < looped, add, lambda totals, _: totals, totals, index), None

    totals, _ = lax.scan(turn, totals, jnp.arange(turns, dtype=jnp.int32))
    return totals if last == size else add(totals, jnp.asarray(looped, jnp.int32), last)
