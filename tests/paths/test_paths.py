import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest

from tests import spy
from tests.helpers import assert_close
from tests.paths import CASES, long_axes
from tests.paths.case import NO_GRAPHS

pytestmark = pytest.mark.gpu
# XLA leaves short runs of kernels out of its graphs.
GRAPHS = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}


@jax.jit
def count_changes(count, new, old):
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        bits = f"uint{8 * a.dtype.itemsize}"
        count += jnp.sum(a.view(bits) != b.view(bits))
    return count


def on_the_host(case):
    with jax.default_device("cpu"):  # The reference's loops would wait for a GPU that is shared.
        if not case.long_sums:
            return case.run("xla")
        with jax.enable_x64():
            wide = [a.astype("float64") if a.dtype == "float32" else a for a in case.make()]
            return dataclasses.replace(case, make=lambda: wide).run("xla")


@pytest.mark.parametrize("case", [*CASES, *long_axes.cases()], ids=lambda case: case.name)
def test_kernels_fill_poisoned_buffers_with_what_the_lowering_gives(case):
    lowered, arrays = case.lower_spied()
    assert spy.PREFIX in lowered.as_text()
    program = lowered.compile()
    first = program(*arrays)
    assert_close(first, on_the_host(case))

    promised = slice(None if case.reproducible else 1)
    changes = jnp.zeros((), int)
    for _ in range(100):
        changes = count_changes(changes, program(*arrays)[promised], first[promised])
    assert changes == 0


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernels_run_in_a_cuda_graph_and_on_slices(case):
    before = spy.captures()
    lowered, arrays = case.lower_spied()
    plain, graph = lowered.compile(NO_GRAPHS), lowered.compile(GRAPHS)
    expected = jax.block_until_ready(plain(*arrays))
    assert spy.captures() == before
    for _ in range(4):  # XLA may warm up, then records, and replays while the addresses stay.
        assert_close(graph(*arrays), expected)
    assert spy.captures() > before

    assert_close(spy.misaligned(plain, arrays, spy.EVERY_BUFFER), expected)
    for bit in itertools.count():  # Each alone, since arrays may then differ in their alignment.
        if (got := spy.misaligned(plain, arrays, 1 << bit)) is None:
            break
        assert_close(got, expected)
