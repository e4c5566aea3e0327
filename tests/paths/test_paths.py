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


def check_fills_poisoned_buffers_and_repeats(case, lowered, arrays, expected):
    assert spy.PREFIX in lowered.as_text()
    program = lowered.compile()
    first = program(*arrays)
    assert_close(first, expected)

    promised = slice(None if case.reproducible else 1)
    changes = jnp.zeros((), int)
    for _ in range(100):
        changes = count_changes(changes, program(*arrays)[promised], first[promised])
    assert changes == 0


def check_runs_in_a_cuda_graph_and_on_slices(lowered, arrays, expected):
    before = spy.captures()
    plain, graph = lowered.compile(NO_GRAPHS), lowered.compile(GRAPHS)
    assert_close(plain(*arrays), expected)
    assert spy.captures() == before
    for _ in range(4):  # XLA may warm up, then records, and replays while the addresses stay.
        assert_close(graph(*arrays), expected)
    assert spy.captures() > before

    assert_close(spy.misaligned(plain, arrays, spy.EVERY_BUFFER), expected)
    for bit in itertools.count():  # Each alone, since arrays may then differ in their alignment.
        if (got := spy.misaligned(plain, arrays, 1 << bit)) is None:
            break
        assert_close(got, expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernels_give_what_the_reference_gives(case):
    lowered, arrays = case.lower_spied()
    expected = case.expected(*arrays)
    check_runs_in_a_cuda_graph_and_on_slices(lowered, arrays, expected)
    check_fills_poisoned_buffers_and_repeats(case, lowered, arrays, expected)


@pytest.mark.parametrize("case", list(long_axes.cases()), ids=lambda case: case.name)
def test_long_axes(case):
    lowered, arrays = case.lower_spied()
    check_fills_poisoned_buffers_and_repeats(case, lowered, arrays, case.expected(*arrays))
