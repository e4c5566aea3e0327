"""Row tiles fit the shared memory of every card, and the scratch space that Python gives them."""

import ctypes
import itertools

import numpy as np
import pytest

from jax_ops._src.rows import kernels as row_kernels
from tests.helpers import native_library

CARDS = {"T4": 64 * 1024, "A10": 99 * 1024, "A100": 163 * 1024, "H100": 227 * 1024}
# Inputs, the numbers in a state, and whether it writes a result: every program of the kernels.
PROGRAMS = [(1, 2, True), (1, 3, False), (1, 10, True), (1, 10, False), (2, 1, True), (2, 4, True)]


@pytest.fixture(scope="module")
def library():
    return native_library("core/tiling.cc")


def shapes():
    yield from [(700, 49), (350, 65 * 65), (23_000, 1), (row_kernels.MAX_CLASSES, 1), (1, 2**33)]
    rng = np.random.default_rng(0)
    yield from (2 ** rng.uniform(0, (17, 9), (1500, 2))).astype(int).tolist()
    yield from itertools.product(2 ** np.arange(16), (1, 2, 16, 17, 33, 63, 65, 127))


@pytest.mark.parametrize("card", CARDS)
def test_tiles_fit(library, card):
    found = (ctypes.c_int64 * 4)()
    for (classes, inner), itemsize, program in itertools.product(shapes(), (2, 4, 8), PROGRAMS):
        shape, (inputs, words, writes) = (3, int(classes), inner), program
        scratch, state = (
            row_kernels.scratch_bytes(shape, itemsize, inputs),
            words * max(itemsize, 4),
        )
        given = *shape, scratch, itemsize, inputs, state, writes, CARDS[card]
        library.choose((ctypes.c_int64 * 9)(*given), found)
        shared_bytes, parts, threads, needed_threads = found
        assert shared_bytes <= CARDS[card], given
        if parts > 1:
            assert 3 * inner * (parts + 1) * state <= scratch, given
            assert needed_threads <= threads, given
