"""Cross entropy fused with the output layer, and its peer."""

import functools
from collections.abc import Iterator

import jax

import jax_ops
from benchmarks.cross_entropy import by_optax
from benchmarks.workload import (
    BF16_FLOPS_PER_MS,
    OURS,
    REFERENCE,
    Workload,
)


def workloads() -> Iterator[Workload]:
    yield _workload(16384, 4096, 131072)


def _workload(rows: int, depth: int, classes: int) -> Workload:
    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key, 3)
        return (
            jax.random.normal(keys[0], (rows, depth)).astype("bfloat16"),
            (jax.random.normal(keys[1], (depth, classes)) / depth**0.5).astype("bfloat16"),
            jax.random.randint(keys[2], (rows,), 0, classes),
        )

    product_ms = 2 * rows * depth * classes / BF16_FLOPS_PER_MS
    return Workload(
        name="xent/linear",
        description=f"{rows} x {depth} x {classes}, bfloat16",
        arrays=arrays,
        differentiate=(0, 1),
        contenders={
            OURS: jax_ops.linear_cross_entropy,
            REFERENCE: functools.partial(jax_ops.linear_cross_entropy, implementation="xla"),
            "Optax": lambda hidden, kernel, labels: by_optax(1, hidden @ kernel, labels),
        },
        floor=(product_ms, 3 * product_ms),
        # At its power limit the card slows down late, so a single call would pay for the last one.
        queue_seconds=0.3,
    )
