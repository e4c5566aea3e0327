import functools
import itertools
from unittest import mock

import jax
import numpy as np

import jax_ops
from jax_ops._src.core import rows as row_kernels
from tests.cross_entropy.data import classes, cross_entropy, positive
from tests.helpers import normal
from tests.paths.case import Case

# The classes are axis 1.
SHAPES = [
    (5001, 2),  # Several rows for a thread.
    (1001, 19),
    (301, 64),  # Rows with gaps between them.
    (37, 1001),  # Packs, in rows that are not aligned.
    (3, 8192),  # A team of several warps.
    (3, 50_257),  # Parts that wait for each other.
    (1, 3_000_001),  # Too many parts to wait.
    (70, 24, 3),  # Whole slabs with an inner axis.
    (2, 19, 1000),  # Columns.
    (2, 150, 333),  # Columns that are not aligned.
    (2, 1001, 70),  # Columns in parts.
    (2, 30_001, 3),
    (8, 700, 49),  # On an H100 the largest tiles, which other cards have to split.
    (2, 350, 4225),
    (3, 23_000),
]


def arrays(name, shape, dtype):
    x, rows = normal(0, shape, dtype), shape[:1] + shape[2:]
    if "softmax" in name:
        return (x,)
    if name == "soft":
        return x, positive(1, shape, dtype) * np.array(2.0**-10, x.dtype)
    labels = classes(1, rows, shape[1])
    labels.flat[1:3] = [-100, 2**31 - 1][: labels.size - 1]
    return x, labels


def impatient(*arrays, **options):
    """Parts that do each other's work rather than wait."""
    with mock.patch.object(row_kernels, "TIMEOUT", 0):
        jax.clear_caches()
        return jax_ops.softmax(*arrays, **options)


def cases():
    ops = {
        "softmax": jax_ops.softmax,
        "log_softmax": jax_ops.log_softmax,
        "rows": functools.partial(cross_entropy, reduction="none"),
        "soft": functools.partial(cross_entropy, label_smoothing=0.1, softcap=3.0, reduction="sum"),
    }
    dtypes = itertools.cycle(["float32", "bfloat16", "bfloat16"])
    for (shape, (name, op)), dtype in zip(
        itertools.product(SHAPES, ops.items()), dtypes, strict=False
    ):
        yield Case(
            f"losses {name} {shape} {dtype}",
            functools.partial(op, axis=1),
            functools.partial(arrays, name, shape, dtype),
        )
    yield Case("losses impatient", impatient, lambda: (normal(0, (40, 70_001)),))
