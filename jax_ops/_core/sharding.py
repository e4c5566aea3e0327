"""Runs a call on each device's shard. XLA would gather all operands of a bare custom call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops._core.op import Arrays, Call

Specs = tuple[PartitionSpec, ...]


def vary_like(arrays: Arrays, like: Arrays) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, marks `arrays` as varying wherever one of `like` does.

    The transpose of that mark is the sum over devices that a shared parameter's gradient needs.
    """
    axes = frozenset().union(*(jax.typeof(array).mat.varying for array in like))

    def vary(array: jax.Array) -> jax.Array:
        missing = axes - jax.typeof(array).mat.varying
        return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return tuple(map(vary, arrays))


def _plan(
    call: Call, function: Callable[..., Arrays], specs: Sequence[Sequence[Any]]
) -> tuple[Callable[..., Arrays], Specs, Specs]:
    """From the operands' specs: one device's function, and the specs that it takes and gives.

    Where operands disagree about a mesh axis, the earlier one keeps its sharding.
    """
    over: dict[str, tuple[str, ...]] = {}
    for axes, spec in zip(call.ins, specs, strict=True):
        for axis, entry in zip(axes, spec, strict=False):
            names = tuple(jax.tree.leaves(entry))
            free = axis not in over and set(names).isdisjoint(jax.tree.leaves(over))
            if names and free and axis in call.split:
                over[axis] = names

    def local(*args: jax.Array) -> Arrays:
        results = function(*vary_like(args, args))
        sums = [tuple(n for a in over if a not in axes for n in over[a]) for axes in call.outs]
        return tuple(lax.psum(r, s) if s else r for r, s in zip(results, sums, strict=True))

    ins, outs = (
        tuple(PartitionSpec(*map(over.get, axes)) for axes in side)
        for side in (call.ins, call.outs)
    )
    return local, ins, outs


def on_explicit_mesh(call: Call, function: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """Runs `function` on shards, where the operands' types show a sharding."""
    shardings = [jax.typeof(arg).sharding for arg in args]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(*vary_like(args, args))
    local, ins, outs = _plan(call, function, [sharding.spec for sharding in shardings])
    args = jax.reshard(args, tuple(NamedSharding(mesh, spec) for spec in ins))
    # Only the mesh axes in use, since an enclosing `vmap` may hold the others.
    names = set(jax.tree.leaves([tuple(spec) for spec in ins]))
    if not names:
        return local(*args)
    return jax.shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=names)(*args)


def _even_spec(mesh: Mesh, operand: jax.ShapeDtypeStruct) -> list[Any]:
    """The operand's spec without the axes that XLA would pad: a kernel would sum the padding."""
    spec = getattr(operand.sharding, "spec", ())
    return [
        None if n % math.prod(mesh.shape[name] for name in jax.tree.leaves(entry)) else entry
        for n, entry in zip(operand.shape, spec, strict=False)
    ]


def on_automatic_mesh(call: Call, function: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """Runs `function` on shards, where only the compiler will know the sharding."""
    meshes = [jax.typeof(arg).sharding.mesh for arg in args]
    # On a mesh of mixed axis types custom partitioning fails. XLA then gathers the automatic axes.
    if any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return function(*args)

    def partition(mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], _: Any) -> tuple:
        local, ins, outs = _plan(call, function, [_even_spec(mesh, o) for o in operands])
        named = functools.partial(NamedSharding, mesh)
        return mesh, local, tuple(map(named, outs)), tuple(map(named, ins))

    all_axes = dict.fromkeys(axis for axes in call.ins + call.outs for axis in axes)
    partitioned = custom_partitioning(lambda *operands: function(*operands))
    partitioned.def_partition(
        partition,
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (call.ins, call.outs)),
        need_replication_factors=tuple(axis for axis in all_axes if axis not in call.split),
    )
    return partitioned(*args)
