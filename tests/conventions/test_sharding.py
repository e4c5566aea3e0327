"""Every op on meshes: four CPU devices, and the real kernels on as many GPUs as there are."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.conventions.table import every_op
from tests.helpers import assert_close, floats, of_floats, with_gradients

pytestmark = [every_op, pytest.mark.sampled]
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def make_mesh(*types):
    devices = jax.devices(jax.numpy.zeros(()).device.platform)[:4]
    shape = (len(devices),) if len(types) == 1 else (-1, min(len(devices), 2))
    names = ("data", "model")[: len(types)]
    return jax.sharding.Mesh(np.reshape(devices, shape), names, axis_types=types)


def batch_specs(entry):
    return tuple(P("data") if batched else P() for batched in entry.batched)


def result_spec(entry):
    return P() if entry.reduced else P("data")


def on_shards(entry, route, **options):
    def op(*arrays):
        result = entry.using(route)(*arrays)
        return jax.lax.pmean(result, "data") if entry.reduced else result

    return jax.shard_map(op, in_specs=batch_specs(entry), out_specs=result_spec(entry), **options)


def run(step, mesh, specs, arrays):
    """The results, and the collectives of the compiled program."""
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*placed).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return compiled(*placed), set(re.findall(pattern, compiled.as_text()))


def check_batch_stays_put(entry, mesh, op):
    arrays = entry.arrays(batch=8)
    cotangent = entry.cotangent(arrays)
    specs = (result_spec(entry), *batch_specs(entry))
    got, collectives = run(with_gradients(op), mesh, specs, (cotangent, *arrays))
    assert_close(got, entry.expected(cotangent, *arrays))
    assert collectives <= {"all-reduce"}
    assert got[0].sharding.is_equivalent_to(NamedSharding(mesh, result_spec(entry)), got[0].ndim)


@each_axis_type
def test_sharded_batch_is_not_gathered(entry, route, axis_type):
    check_batch_stays_put(entry, make_mesh(axis_type), entry.using(route))


@pytest.mark.parametrize("check_vma", [True, False])
@each_axis_type
def test_shard_map(entry, route, axis_type, check_vma):
    op = on_shards(entry, route, check_vma=check_vma)
    check_batch_stays_put(entry, make_mesh(axis_type), op)


@each_axis_type
def test_vmap_over_a_sharded_batch_is_not_gathered(entry, route, axis_type):
    def one_example(*arrays):
        batch = (a[None] if b else a for a, b in zip(arrays, entry.batched, strict=True))
        return entry.using(route)(*batch).reshape(entry.cotangent(entry.arrays()).shape[1:])

    def op(*arrays):
        results = jax.vmap(one_example, [0 if b else None for b in entry.batched])(*arrays)
        return results.mean() if entry.reduced else results

    check_batch_stays_put(entry, make_mesh(axis_type), op)


def test_vmap_over_any_one_sharded_argument_keeps_its_sharding(entry, route):
    arrays, mesh = entry.arrays(), make_mesh(EXPLICIT)
    for place, array in enumerate(arrays):
        mapped = jax.device_put(np.stack([array] * 4), NamedSharding(mesh, P("data")))
        op, _ = of_floats(entry.using(route), arrays, [place])
        with jax.set_mesh(mesh):
            result = jax.jit(jax.vmap(op)).trace(mapped).lower().out_info
        assert result.sharding.spec[0] == "data"


@each_axis_type
def test_eager_call_on_sharded_arrays_without_a_current_mesh(entry, route, axis_type):
    mesh, arrays = make_mesh(axis_type), entry.arrays(batch=8)
    cotangent = entry.cotangent(arrays)
    shardings = [NamedSharding(mesh, spec) for spec in (result_spec(entry), *batch_specs(entry))]
    placed, *operands = jax.device_put([cotangent, *arrays], shardings)
    # With no current mesh, JAX cannot make the zero gradient of a constant.
    varied = [i for i in floats(arrays) if i not in entry.constant]
    op, some = of_floats(entry.using(route), operands, varied)
    result, gradients = entry.expected(cotangent, *arrays)
    assert_close(with_gradients(op)(placed, *some), (result, gradients[: len(varied)]))


def test_uneven_shards_are_summed_right(entry, route):
    arrays = entry.arrays(batch=7)
    cotangent = entry.cotangent(arrays)

    def op(*arrays):
        return entry.using(route)(
            *map(jax.lax.with_sharding_constraint, arrays, batch_specs(entry))
        )

    got, _ = run(
        with_gradients(op), make_mesh(AUTO), [P()] * (len(arrays) + 1), (cotangent, *arrays)
    )
    assert_close(got, entry.expected(cotangent, *arrays))


@pytest.mark.parametrize(
    "types",
    [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)],
    ids=["auto", "explicit", "mixed"],
)
@pytest.mark.parametrize(
    "spec_for",
    [
        lambda a, batched: P("data") if batched else P("model"),
        lambda a, batched: P(("data", "model")) if batched else P("data"),
        lambda a, batched: P(*[None] * (a.ndim - 1), "model" if a.shape[-1] % 2 == 0 else None),
    ],
    ids=["tensor-parallel", "fully-sharded", "last-axis"],
)
def test_any_other_sharding_is_right(entry, route, types, spec_for):
    arrays = entry.arrays(batch=8)
    cotangent = entry.cotangent(arrays)

    def step(*arrays):
        def loss(*arrays):
            result = entry.using(route)(*arrays)
            return (result * cotangent).sum(), result

        return jax.grad(loss, floats(arrays), has_aux=True)(*arrays)[::-1]

    got, _ = run(step, make_mesh(*types), list(map(spec_for, arrays, entry.batched)), arrays)
    assert_close(got, entry.expected(cotangent, *arrays))


@each_axis_type
def test_shard_map_over_some_axes(entry, route, axis_type):
    arrays = entry.arrays(batch=8)
    cotangent = entry.cotangent(arrays)
    op = on_shards(entry, route, axis_names={"data"})
    specs = (result_spec(entry), *batch_specs(entry))
    got, _ = run(with_gradients(op), make_mesh(axis_type, axis_type), specs, (cotangent, *arrays))
    assert_close(got, entry.expected(cotangent, *arrays))


def test_shard_map_over_one_axis_of_a_batch_that_is_split_over_two(entry, route):
    arrays = entry.arrays(batch=8)
    cotangent = entry.cotangent(arrays)
    op = on_shards(entry, route, axis_names={"data"})
    specs = [
        P(("data", "model")) if spec == P("data") else spec
        for spec in (result_spec(entry), *batch_specs(entry))
    ]
    got, _ = run(with_gradients(op), make_mesh(EXPLICIT, EXPLICIT), specs, (cotangent, *arrays))
    assert_close(got, entry.expected(cotangent, *arrays))


@pytest.mark.parametrize("types", [(AUTO,), (AUTO, EXPLICIT)], ids=["auto", "mixed"])
def test_gradients_of_each_example_of_a_sharded_batch(entry, route, types):
    examples = [entry.arrays(seed, batch=1) for seed in range(4)]
    arrays = [
        np.stack(each) if batched else each[0]
        for batched, *each in zip(entry.batched, *examples, strict=True)
    ]
    cotangent = entry.cotangent(examples[0])
    step = jax.vmap(
        functools.partial(with_gradients(entry.using(route)), cotangent),
        [0 if batched else None for batched in entry.batched],
    )
    got, collectives = run(step, make_mesh(*types), batch_specs(entry), arrays)
    for i in range(4):
        own = (a[i] if batched else a for a, batched in zip(arrays, entry.batched, strict=True))
        assert_close(
            jax.tree.map(lambda a, i=i: np.asarray(a)[i], got), entry.expected(cotangent, *own)
        )
    assert len(types) > 1 or collectives <= {"all-reduce"}
