"""Convolutions that XLA, left to itself, shards wrongly or gathers."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from tests import expect
from tests.helpers import assert_close, measure, normal, with_gradients
from tests.meshes import AUTO, EXPLICIT, make_mesh, run

WINDOW = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}


def mean_square(kernel, image, implementation):
    return (jax_ops.conv(image[None], kernel, implementation=implementation) ** 2).mean()


@pytest.mark.parametrize(
    "types", [(AUTO,), (AUTO, AUTO), (AUTO, EXPLICIT)], ids=["auto", "grid", "mixed"]
)
def test_gradient_of_each_example(route, types):
    arrays = np.ones((1, 1, 1, 1), "float32"), np.ones((4, 2, 2, 1), "float32")
    gradient = jax.grad(functools.partial(mean_square, implementation=route))
    got, _ = run(jax.vmap(gradient, (None, 0)), make_mesh(*types), (P(), P("data")), arrays)
    assert_close(np.ravel(got), np.full(4, 2))


def test_second_derivative_of_each_example():
    arrays = np.ones((1, 1, 1, 1), "float32"), np.ones((4, 2, 2, 1), "float32")
    gradient = jax.grad(functools.partial(mean_square, implementation=None))
    second = jax.grad(lambda kernel, image: gradient(kernel, image).sum())
    got, _ = run(jax.vmap(second, (None, 0)), make_mesh(AUTO), (P(), P("data")), arrays)
    assert_close(np.ravel(got), np.full(4, 2))


@pytest.mark.parametrize(
    ("name", "kernel", "groups"),
    [
        ("conv", (2, 2, 2, 4), 2),
        ("conv", (2, 2, 1, 4), 4),
        ("conv", (2, 2, 1, 8), 4),
        ("conv_transpose", (2, 2, 3, 4), 2),
    ],
)
def test_groups_do_not_gather_the_batch(route, name, kernel, groups):
    op = functools.partial(getattr(jax_ops, name), groups=groups, implementation=route)
    x, kernel = normal(0, (8, 3, 3, 4)), normal(1, kernel)
    cotangent = normal(2, jax.eval_shape(op, x, kernel).shape)
    specs = P("data"), P("data"), P()
    got, collectives = run(with_gradients(op), make_mesh(AUTO), specs, (cotangent, x, kernel))
    bias = np.zeros(cotangent.shape[-1])
    y, gradients = expect.convolution(
        name, x, kernel, bias, groups=groups, cotangent=cotangent, **WINDOW
    )
    assert_close(got, (y, gradients[:2]))
    assert collectives <= {"all-reduce"}


def test_a_sharded_export_without_kernels_can_be_serialised():
    x, kernel = normal(0, (8, 3, 3, 4)), normal(1, (2, 2, 2, 4))
    op = jax.jit(functools.partial(jax_ops.conv, groups=2, implementation="xla"))
    placed = jax.device_put(x, NamedSharding(make_mesh(AUTO), P("data")))
    loaded = jax.export.deserialize(jax.export.export(op)(placed, kernel).serialize())
    assert_close(loaded.call(placed, kernel), measure(op, x, kernel))
