"""The calls of kernels that reduce the rows of an array of shape (outer, classes, inner)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._src.core import extension
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of

MAX_CLASSES = 2**31 - 2**17  # A thread's classes may end past its row, and are counted in int32.
TIMEOUT = 500_000  # Cycles that a part of a row waits for the others, before it does their work.
TEMPERATURES = 1e-30, 1e30  # The kernels multiply by a reciprocal, which must stay a normal number.
# The scratch space that long rows are granted: so many numbers for each so many bytes of a row. A
# kernel splits a row into no more parts than it can keep states for, whatever their size.
SCRATCH_NUMBERS, PER_BYTES = 10, 16 * 1024


def check_classes(name: str, shape: Sequence[int], classes: int) -> None:
    if isinstance(classes, int) and not 1 <= classes <= MAX_CLASSES:
        raise ValueError(
            f"{name} must have between 1 and {MAX_CLASSES} classes, got {classes} in shape {shape}"
        )


def scratch_bytes(shape: Sequence[Any], itemsize: int, inputs: int) -> Any:
    """For rows that may be too long for one block. A test shows that it suffices on every card."""
    outer, classes, inner = shape
    # Neighbouring rows of a cache line go together.
    size = classes * jax.core.min_dim(inner * itemsize, 128) * inputs
    if isinstance(size, int) and size <= 2 * PER_BYTES:
        return 0
    return outer * inner * (size // PER_BYTES + 2) * SCRATCH_NUMBERS * max(itemsize, 4)


def plan(array: jax.Array, inputs: int) -> tuple[np.int32, jax.ShapeDtypeStruct]:
    """A handler's `timeout` and its scratch space."""
    size = scratch_bytes(array.shape, array.dtype.itemsize, inputs)
    return np.int32(TIMEOUT), extension.scratch(size)


def three_axes(shape: Sequence[int], vmap_size: int, start: int, stop: int) -> tuple[int, int, int]:
    """For an operand whose axes from `start` to `stop` are classes. The vmap axis joins outer."""
    shape = shape[1:]
    return (
        vmap_size * math.prod(shape[:start]),
        math.prod(shape[start:stop]),
        math.prod(shape[stop:]),
    )


def map_rows(
    name: str,
    start: int,
    stop: int,
    wanted: int | None,
    args: Arrays,
    *,
    more: Arrays = (),
    **attributes: Any,
) -> jax.Array:
    """Calls the handler of a `RowMap` in ffi/common/rows.cuh. It gets `more` as they are."""
    vmap_size = vmap_size_of(args)
    shape = three_axes(args[0].shape, vmap_size, start, stop)
    operands = [fold(array, vmap_size, shape) for array in args]
    timeout, scratch = plan(operands[0], len(args))
    types = jax.ShapeDtypeStruct(shape, args[0].dtype), scratch
    result, _ = extension.call(name, types, *operands, *more, timeout=timeout, **attributes)
    return unfold(result, vmap_size, wanted, args[0])
