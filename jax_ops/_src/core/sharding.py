"""The shardings in arrays' types: on an explicit mesh, and inside `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._src.core.op import Arrays, Axes


def vary_like(arrays: Arrays, like: Arrays) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, marks `arrays` as varying wherever one of `like` does.

    The transpose of that mark is the sum over devices that a shared parameter's gradient needs.
    """
    axes = frozenset().union(*(jax.typeof(array).mat.varying for array in like))

    def vary(array: jax.Array) -> jax.Array:
        missing = axes - jax.typeof(array).mat.varying
        return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return tuple(map(vary, arrays))


def replicated(array: jax.Array, names: Axes) -> jax.Array:
    """Shows in its type that the devices along these mesh axes hold the same array.

    One that varies by its type counts once for each device in a gradient.
    """
    names = tuple(name for name in names if name in jax.typeof(array).mat.varying)
    return lax.psum(jnp.where(lax.axis_index(names) == 0, array, 0), names) if names else array


def of(array: jax.Array) -> NamedSharding | None:
    """The sharding in the array's type, if it lies on an explicit mesh."""
    found = jax.typeof(array).sharding
    return found if found.mesh.explicit_axes else None


def like(array: jax.Array, model: jax.Array | None) -> jax.Array:
    """On an explicit mesh, `array` sharded as `model` is, or without a model replicated."""
    own, target = of(array), None if model is None else of(model)
    if target is None and own is not None:
        target = own.update(spec=PartitionSpec())
    return array if target is None else jax.reshard(array, target)


def by_batch(array: jax.Array) -> jax.Array:
    """On an explicit mesh, `array` sharded along its first axis alone."""
    own = of(array)
    return array if own is None else jax.reshard(array, own.update(spec=PartitionSpec(own.spec[0])))


def zeros_without(array: jax.Array, axis: int, dtype: Any) -> jax.Array:
    """Zeros with the other axes of `array`, and their sharding on an explicit mesh."""
    zeros, own = jnp.zeros(array.shape[:axis] + array.shape[axis + 1 :], dtype), of(array)
    if own is None:
        return zeros
    others = [names for place, names in enumerate(own.spec) if place != axis]
    return jax.reshard(zeros, own.update(spec=PartitionSpec(*others)))
