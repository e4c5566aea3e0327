"""A batch that is split over devices has one set of statistics, and is never gathered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from tests import oracles
from tests.helpers import assert_close, measure, normal, with_gradients
from tests.meshes import AUTO, EXPLICIT, make_mesh, run
from tests.norm import data

ARRAYS = data.arrays(0, (8, 3, 8), count=4)
COTANGENT = normal(8, (8, 3, 8)), normal(9, (2, 8))
SPECS = P("data"), P(), P(), P("data")


def block(x, scale, bias, residual, **options):
    y, statistics = jax_ops.batch_norm(x, scale, bias, residual=residual, **options)
    return y, jnp.stack(statistics)


def check(op, mesh, activation, gathers=False):
    def truth(cotangent, *arrays):
        options = {"cotangent": cotangent[0], "d_statistics": cotangent[1]}
        y, gradients, statistics = oracles.norm.norm(*arrays, activation=activation, **options)
        return (y, statistics), gradients

    specs = (P("data"), P()), *SPECS
    got, collectives = run(with_gradients(op), mesh, specs, (COTANGENT, *ARRAYS))
    assert_close(got, measure(truth, COTANGENT, *ARRAYS))
    assert gathers or collectives <= {"all-reduce"}


each_activation = pytest.mark.parametrize("activation", ["relu", "mish"])


@each_activation
@pytest.mark.parametrize(
    "types",
    [(AUTO,), (EXPLICIT,), (AUTO, AUTO), (EXPLICIT, AUTO), (AUTO, EXPLICIT)],
    ids=["auto", "explicit", "grid", "mixed-explicit", "mixed-auto"],
)
@pytest.mark.costly(6)
def test_on_a_mesh(route, types, activation):
    op = functools.partial(block, activation=activation, implementation=route)
    check(op, make_mesh(*types), activation, gathers=types == (AUTO, EXPLICIT))


@each_activation
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.costly(4)
def test_in_shard_map(route, check_vma, activation):
    op = functools.partial(block, activation=activation, axis_name="data", implementation=route)
    mapped = jax.shard_map(op, in_specs=SPECS, out_specs=(P("data"), P()), check_vma=check_vma)
    check(mapped, make_mesh(AUTO), activation)


def test_a_large_mean_across_devices(route):
    x = np.float32([9999, 10001] * 2)[:, None]
    op = functools.partial(data.norm, epsilon=0, implementation=route)
    assert_close(run(op, make_mesh(AUTO), [P("data")], [x])[0], x - 10000)
