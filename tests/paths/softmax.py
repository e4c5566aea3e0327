import functools
from unittest import mock

import jax

import jax_ops
from jax_ops._src.rows import kernels as row_kernels
from tests import expect
from tests.helpers import normal
from tests.paths.case import Case

# The classes are axis 1.
SHAPES = [
    (5001, 2),  # Several rows for a thread.
    (1001, 19),
    (301, 64),  # Rows with gaps between them.
    (37, 1001),  # Packs, in rows that are not aligned.
    (3, 8192),  # Several warps for a row.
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


def shapes_and_dtypes(turn):
    """Each op has every third shape in float32, and with its `turn` another third."""
    return [(shape, "bfloat16" if (i + turn) % 3 else "float32") for i, shape in enumerate(SHAPES)]


def arrays(shape, dtype):
    return (normal(0, shape, dtype),)


def impatient(*arrays, **options):
    """Parts that do each other's work rather than wait."""
    with mock.patch.object(row_kernels, "TIMEOUT", 0):
        jax.clear_caches()
        return jax_ops.softmax(*arrays, **options)


def cases():
    for log, op in enumerate((jax_ops.softmax, jax_ops.log_softmax)):
        for shape, dtype in shapes_and_dtypes(log):
            yield Case(
                f"softmax {'log' if log else 'plain'} {shape} {dtype}",
                functools.partial(op, axis=1),
                functools.partial(arrays, shape, dtype),
                terms=functools.partial(expect.softmax, axis=1, log=log),
            )
        # The kernels read a temperature from memory, since it may be traced.
        yield Case(
            f"softmax {'log' if log else 'plain'} tempered",
            functools.partial(op, temperature=0.7),
            functools.partial(arrays, (3, 50_257), "bfloat16"),
            terms=functools.partial(expect.softmax, log=log, temperature=0.7),
        )
    make = functools.partial(arrays, (40, 70_001), "float32")
    yield Case("softmax impatient", impatient, make, terms=expect.softmax)
