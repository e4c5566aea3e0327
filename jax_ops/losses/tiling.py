"""How the blocks of a kernel share an array of shape (outer, classes, inner)."""

import os
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._core import extension

THREADS = int(os.environ.get("TH", 256))
TILE_BYTES = int(os.environ.get("TB", 32)) * 1024  # Several tiles fit a multiprocessor, so some load while others compute.
RUN_BYTES = int(os.environ.get("RB", 128))  # The least that a tile takes along the inner axis.
PATIENCE = int(os.environ.get("PA", 500_000))  # Cycles that a part of a row waits for the others, before it does their work.


class Tiling(NamedTuple):
    """The fields of `Tiling` in ffi/losses/losses.h. Any values give the right result."""

    slabs: int
    part: int
    width: int
    threads: int
    team: int
    patience: int


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def choose(classes: Any, inner: Any, itemsize: int, inputs: int) -> Tiling:
    # A symbolic size gets a guess.
    classes, inner = (max(n, 1) if isinstance(n, int) else 1024 for n in (classes, inner))
    room = TILE_BYTES // (itemsize * inputs)
    spacious = room * 5 // 4  # A larger tile is better than a split row.
    width = min(inner, max(_power_below(spacious // classes), RUN_BYTES // itemsize))
    if classes * inner <= spacious:
        width = inner
    parts = 1 if classes * width <= spacious else -(-classes * width // room)
    part = -(-classes // (8 * parts)) * 8
    slabs = _power_below(spacious // (classes * width)) if width == inner else 1
    team = _power_below(THREADS // (slabs * width))
    return Tiling(slabs, part, width, THREADS, team, PATIENCE)


def plan(
    array: jax.Array, inputs: int, state_words: int
) -> tuple[np.ndarray, jax.ShapeDtypeStruct]:
    """A handler's `tiling` and its scratch space, for a program with a state of so many numbers."""
    outer, classes, inner = array.shape
    tiling = choose(classes, inner, array.dtype.itemsize, inputs)
    parts = (classes + tiling.part - 1) // tiling.part
    tiles = outer * ((inner + tiling.width - 1) // tiling.width)
    state_bytes = state_words * max(array.dtype.itemsize, 4)
    size = 0 if parts == 1 else tiles * (parts + 1) * (tiling.width * state_bytes + 4)
    return np.array(tiling, np.int64), extension.scratch(size)
