"""Checks on meshes of up to four devices."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._src.testing.comparison import assert_close
from jax_ops._src.testing.subject import (
    Check,
    Function,
    Subject,
    default_platform,
    looped,
    of_floats,
    require,
    total,
    with_gradients,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
Types = tuple[AxisType, ...]
BATCH = 8


def make_mesh(*types: AxisType) -> Mesh:
    """With the axis "data", and for a second type also "model"."""
    devices = jax.local_devices(backend=default_platform())
    devices = devices[: 4 if len(devices) >= 4 else 2]
    shape = (len(devices),) if len(types) == 1 else (-1, min(len(devices), 2))
    return Mesh(np.array(devices).reshape(shape), ("data", "model")[: len(types)], axis_types=types)


def _placed(mesh: Mesh, specs: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return jax.device_put(list(arrays), jax.tree.map(lambda s: NamedSharding(mesh, s), list(specs)))


def run(step: Function, mesh: Mesh, specs: Sequence[Any], arrays: Sequence[Any]) -> tuple:
    """The results, and the collectives of the compiled program."""
    placed = _placed(mesh, specs, arrays)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*placed).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return compiled(*placed), set(re.findall(pattern, compiled.as_text() or ""))


def _specs(flags: Any, axes: Any = "data") -> Any:
    return jax.tree.map(lambda batched: P(axes) if batched else P(), flags)


def _require_no_gather(collectives: set[str]) -> None:
    require(collectives <= {"all-reduce"}, f"the batch is moved, by {sorted(collectives)}")


def _require_sharded(result: Any, mesh: Mesh, specs: Any) -> None:
    for array, spec in zip(jax.tree.leaves(result), jax.tree.leaves(specs), strict=True):
        same = array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)
        require(same, f"a result has the sharding {array.sharding}, expected {spec}")


def _batch(subject: Subject, types: Types) -> None:
    mesh, arrays = make_mesh(*types), subject.resized(BATCH)
    cotangent, specs = (
        subject.cotangent(arrays),
        _specs((subject.batched_results, *subject.batched)),
    )
    got, collectives = run(with_gradients(subject.op), mesh, specs, (cotangent, *arrays))
    assert_close(got, subject.expected(cotangent, arrays))
    _require_no_gather(collectives)
    _require_sharded(got[0], mesh, specs[0])


def _in_parts(
    subject: Subject, op: Function, parts: int, mesh: Mesh, axes: Any = "data", stays: bool = True
) -> None:
    """For an `op` that works on parts of the batch. A reduced result has a row for each part."""
    arrays, flags = subject.resized(BATCH), subject.batched_results

    def split(array: np.ndarray, batched: bool) -> np.ndarray:
        return array.reshape(parts, -1, *array.shape[1:]) if batched else array

    def join(array: np.ndarray, batched: bool) -> np.ndarray:
        return array.reshape(BATCH, *array.shape[2:]) if batched else array

    def truth(cotangent: Any, *arrays: np.ndarray) -> tuple:
        loop = looped(subject.truth, subject.batch_axes, summed=True)
        result, gradients = loop(*jax.tree.map(split, (cotangent, *arrays), everything))
        own = (subject.batched[i] for i in subject.floats)
        return jax.tree.map(join, result, flags), list(map(join, gradients, own))

    everything = (flags, *subject.batched)
    cotangent = jax.tree.map(join, subject.cotangent(subject.resized(BATCH // parts), parts), flags)
    results = jax.tree.map(lambda batched: P(axes if batched else "data"), flags)
    specs = results, *_specs(subject.batched, axes)
    got, collectives = run(with_gradients(op), mesh, specs, (cotangent, *arrays))
    assert_close(got, subject.expected(cotangent, arrays, truth))
    if stays:
        _require_no_gather(collectives)
        _require_sharded(got[0], mesh, results)


def _shard_map(subject: Subject, types: Types, axes: Any = "data", check_vma: bool = True) -> None:
    """Over the axis "data", which leaves any second axis of the mesh to the op."""
    mesh, flags = make_mesh(*types), subject.batched_results

    def local(*arrays: jax.Array) -> Any:
        return jax.tree.map(
            lambda r, batched: r if batched else r[None], subject.op(*arrays), flags
        )

    op = jax.shard_map(
        local,
        in_specs=_specs(subject.batched),
        out_specs=P("data"),
        axis_names={"data"},
        check_vma=check_vma,
    )
    _in_parts(subject, op, mesh.shape["data"], mesh, axes, stays=len(types) == 1)


def _vmap_over_the_batch(subject: Subject, types: Types) -> None:
    flags = subject.batched_results

    def one_example(*arrays: jax.Array) -> Any:
        pairs = zip(arrays, subject.batched, strict=True)
        result = subject.op(*(a[None] if batched else a for a, batched in pairs))
        return jax.tree.map(lambda r, batched: r.squeeze(0) if batched else r, result, flags)

    _in_parts(subject, jax.vmap(one_example, subject.batch_axes), BATCH, make_mesh(*types))


def _vmap_over_each_argument(subject: Subject) -> None:
    mesh = make_mesh(EXPLICIT)
    for place, array in enumerate(subject.arrays):
        mapped = jax.device_put(np.stack([array] * 4), NamedSharding(mesh, P("data")))
        op, _ = of_floats(subject.op, subject.arrays, [place])
        with jax.set_mesh(mesh):
            result = jax.tree.leaves(jax.jit(jax.vmap(op)).trace(mapped).lower().out_info)[0]
        require(result.sharding.spec[0] == "data", f"a vmap over array {place} loses its sharding")


def _eager(subject: Subject, types: Types) -> None:
    """Without a current mesh, where JAX cannot make a gradient that is defined as 0."""
    arrays = subject.resized(BATCH)
    cotangent, specs = (
        subject.cotangent(arrays),
        _specs((subject.batched_results, *subject.batched)),
    )
    placed, *operands = _placed(make_mesh(*types), specs, (cotangent, *arrays))
    op, some = of_floats(subject.op, operands, subject.varied)
    result, gradients = subject.expected(cotangent, arrays)
    wanted = [gradients[subject.floats.index(i)] for i in subject.varied]
    assert_close(with_gradients(op)(placed, *some), (result, wanted))


def _uneven(subject: Subject) -> None:
    def op(*arrays: jax.Array) -> Any:
        return subject.op(*map(jax.lax.with_sharding_constraint, arrays, _specs(subject.batched)))

    def step(*args: Any) -> Any:
        return run(with_gradients(op), make_mesh(AUTO), [P()] * len(args), args)[0]

    subject.verify(step, subject.resized(BATCH - 1))


def _first_axis(array: np.ndarray, name: str) -> P:
    return P(name) if array.ndim and len(array) % 2 == 0 else P()


def _last_axis(array: np.ndarray, _: bool) -> P:
    return P(*[None] * (array.ndim - 1), "model") if _first_axis(array.T, "model") != P() else P()


def _any_other(subject: Subject, types: Types, spec_for: Function) -> None:
    def step(cotangent: Any, *arrays: np.ndarray) -> Any:
        def loss(*arrays: jax.Array) -> tuple:
            result = subject.op(*arrays)
            return total(result, cotangent), result

        specs = list(map(spec_for, arrays, subject.batched))
        gradient = jax.grad(loss, subject.floats, has_aux=True)
        return run(gradient, make_mesh(*types), specs, arrays)[0][::-1]

    subject.verify(step, subject.resized(BATCH))


def _gradients_of_each_example(subject: Subject, types: Types) -> None:
    pairs = zip(subject.resized(4), subject.batched, strict=True)
    arrays = [a[:, None] if batched else a for a, batched in pairs]
    cotangent, axes = subject.cotangent(subject.resized(1)), subject.batch_axes
    step = jax.vmap(functools.partial(with_gradients(subject.op), cotangent), axes)
    got, collectives = run(step, make_mesh(*types), _specs(subject.batched), arrays)
    truth = looped(subject.truth, axes, summed=False)
    assert_close(got, subject.expected(cotangent, arrays, truth))
    if len(types) == 1:
        _require_no_gather(collectives)


def _batch_with_and_without_an_idle_axis(subject: Subject, types: Types) -> None:
    _batch(subject, types)
    _batch(subject, types * 2)


def _on_each(name: str, check: Function, meshes: dict[str, Types], **options: Any) -> dict:
    return {
        f"sharding/{name}_{kind}": functools.partial(check, types=types, **options)
        for kind, types in meshes.items()
    }


_LINES: dict[str, Types] = {"auto": (AUTO,), "explicit": (EXPLICIT,)}
_GRIDS: dict[str, Types] = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT)}
_ALL_GRIDS = _GRIDS | {"mixed": (EXPLICIT, AUTO)}
CHECKS: dict[str, Check] = {
    **_on_each("batch", _batch_with_and_without_an_idle_axis, _LINES),
    **_on_each("shard_map", _shard_map, _LINES),
    **_on_each("unchecked_shard_map", _shard_map, _LINES, check_vma=False),
    **_on_each("partial_shard_map", _shard_map, _GRIDS),
    "sharding/batch_over_two_axes": lambda s: _shard_map(s, _GRIDS["explicit"], ("data", "model")),
    **_on_each("vmap", _vmap_over_the_batch, _LINES),
    "sharding/vmap_over_each_argument": _vmap_over_each_argument,
    **_on_each("eager", _eager, _LINES),
    "sharding/uneven": _uneven,
    **_on_each(
        "tensor_parallel",
        _any_other,
        _ALL_GRIDS,
        spec_for=lambda a, batched: P("data") if batched else _first_axis(a, "model"),
    ),
    **_on_each(
        "fully_sharded",
        _any_other,
        _ALL_GRIDS,
        spec_for=lambda a, batched: P(("data", "model")) if batched else _first_axis(a, "data"),
    ),
    **_on_each("last_axis", _any_other, _ALL_GRIDS, spec_for=_last_axis),
    **_on_each(
        "vmap_of_grad", _gradients_of_each_example, {"auto": (AUTO,), "mixed": (AUTO, EXPLICIT)}
    ),
}
