"""Runs a call on each device's shard. XLA would gather all operands of a bare custom call."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops._src.core.call import Call
from jax_ops._src.core.op import Arrays, Axes
from jax_ops._src.core.sharding import replicated, vary_like

Specs = tuple[PartitionSpec, ...]
Runner = Callable[..., Arrays]  # Takes a call, and one device's arrays.


def _reduced_axis(call: Call) -> str | None:
    """That of the op's `ShardedReduction`. Tangents and second derivatives gather it."""
    reduction = call.op.sharded_reduction
    return reduction.axis if reduction and (call.is_backward or not call.derivatives) else None


def _reduce(call: Call, run: Runner, names: Axes, *args: jax.Array) -> Arrays:
    """The call, on shards of the axis that it reduces."""
    reduction, op = call.op.sharded_reduction, call.op
    assert reduction is not None
    if call.is_backward:
        # This happens on automatic meshes alone, where no type marks a replicated array. So each
        # device takes a share of such a cotangent, and gives a share of such a gradient.
        first = len(args) - sum(call.derivatives[0].read)
        pairs = zip(call.ins[first:], args[first:], strict=True)
        shares = (c if reduction.axis in axes else c / lax.axis_size(names) for axes, c in pairs)
        args = *args[:first], *shares
    if reduction.function:
        composed = functools.partial(reduction.function, op.options, call.implementation, names)
        results = call.transformed(composed, *args)
    else:
        assert reduction.op is not None
        results = run(dataclasses.replace(call, op=reduction.op(op, names)), *vary_like(args, args))
    join = lax.psum if call.is_backward else replicated
    pairs = zip(call.outs, results, strict=True)
    return [r if reduction.axis in axes else join(r, names) for axes, r in pairs]


def _plan(
    call: Call, run: Runner, specs: Sequence[Sequence[Any]]
) -> tuple[Callable[..., Arrays], Specs, Specs]:
    """From the operands' specs: one device's function, and the specs that it takes and gives.

    Where operands disagree about a mesh axis, the earlier one keeps its sharding.
    """
    over: dict[str, tuple[str, ...]] = {}
    reduced = _reduced_axis(call)
    first = next((i for i, axes in enumerate(call.ins) if reduced in axes), None)
    for operand, (axes, spec) in enumerate(zip(call.ins, specs, strict=True)):
        for axis, entry in zip(axes, spec, strict=False):
            names = tuple(jax.tree.leaves(entry))
            free = axis not in over and set(names).isdisjoint(jax.tree.leaves(over))
            may_split = axis in call.independent or (axis == reduced and operand == first)
            if names and free and may_split:
                over[axis] = names

    def local(*args: jax.Array) -> Arrays:
        if reduced in over:
            results = _reduce(call, run, over[reduced], *args)
        else:
            results = run(call, *vary_like(args, args))
        split = [axis for axis in over if axis != reduced]
        sums = [tuple(n for a in split if a not in axes for n in over[a]) for axes in call.outs]
        return tuple(lax.psum(r, s) if s else r for r, s in zip(results, sums, strict=True))

    ins, outs = (
        tuple(PartitionSpec(*map(over.get, axes)) for axes in side)
        for side in (call.ins, call.outs)
    )
    return local, ins, outs


def on_explicit_mesh(call: Call, run: Runner, *args: jax.Array) -> Arrays:
    """Runs the call on shards, where the operands' types show a sharding."""
    shardings = [jax.typeof(arg).sharding for arg in args]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return run(call, *vary_like(args, args))
    local, ins, outs = _plan(call, run, [sharding.spec for sharding in shardings])
    args = jax.reshard(args, tuple(NamedSharding(mesh, spec) for spec in ins))
    # Only the mesh axes in use, since an enclosing `vmap` may hold the others.
    names = set(jax.tree.leaves([tuple(spec) for spec in ins]))
    if not names:
        return local(*args)
    if mesh.manual_axes:
        # JAX gives a nested `shard_map`'s residuals specs that name the outer one's axes, which
        # do not lower. With a checkpoint the only residuals are the operands.
        local = jax.checkpoint(local, prevent_cse=False)
    return jax.shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=names)(*args)


def _even_spec(mesh: Mesh, operand: jax.ShapeDtypeStruct) -> list[Any]:
    """The operand's spec without the axes that XLA would pad: a kernel would sum the padding."""
    spec = getattr(operand.sharding, "spec", ())
    return [
        None if n % math.prod(mesh.shape[name] for name in jax.tree.leaves(entry)) else entry
        for n, entry in zip(operand.shape, spec, strict=False)
    ]


def _substitute(call: Call, run: Runner, *args: jax.Array) -> Arrays:
    """The call, in a form that XLA may partition by itself."""
    partitioning, program = call.op.partitioning, jax.make_jaxpr(functools.partial(run, call))
    if partitioning and partitioning.fails(program(*args).jaxpr):
        op = dataclasses.replace(call.op, reference=partitioning.reference)
        return dataclasses.replace(call, op=op).reference(*args)
    return run(call, *args)


def on_automatic_mesh(call: Call, run: Runner, *args: jax.Array, portable: bool = False) -> Arrays:
    """Runs the call on shards, where only the compiler will know the sharding.

    A `portable` program cannot call back into Python to be partitioned, so XLA does that alone.
    """
    # The type of a constant shows no mesh.
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(arg).sharding.mesh for arg in args)]
    typed = [mesh for mesh in meshes if mesh.explicit_axes or mesh.manual_axes]
    if call.op.local or any(mesh.are_all_axes_manual for mesh in typed):
        return run(call, *args)
    if typed:  # On a mesh of mixed axis types custom partitioning fails, and XLA gathers a kernel.
        return _substitute(call, run, *args) if typed[0].auto_axes else run(call, *args)
    if portable:
        return _substitute(call, run, *args)

    # Custom partitioning takes no function with constant arrays, and a `jit` keeps them inside.
    def partition(mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], _: Any) -> tuple:
        local, ins, outs = _plan(call, run, [_even_spec(mesh, o) for o in operands])
        named = functools.partial(NamedSharding, mesh)
        return mesh, jax.jit(local), tuple(map(named, outs)), tuple(map(named, ins))

    whole = jax.jit(functools.partial(run, call))
    partitioned = custom_partitioning(lambda *operands: whole(*operands))
    free = *call.independent, _reduced_axis(call)
    all_axes = dict.fromkeys(axis for axes in call.ins + call.outs for axis in axes)
    partitioned.def_partition(
        partition,
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (call.ins, call.outs)),
        need_replication_factors=tuple(axis for axis in all_axes if axis not in free),
    )
    with jax.disable_jit(False):
        return partitioned(*args)
