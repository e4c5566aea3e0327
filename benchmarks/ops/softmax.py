"""The softmax workloads, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import (
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Target,
    Workload,
)


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, ...]
    dtype: str
    target: Target | None = None
    axis: int = -1

    @property
    def description(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self.dtype}, axis {self.axis}"

    @property
    def pass_ms(self) -> float:
        """The time to read or write the logits once."""
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize / COPY_BYTES_PER_MS


ROWS = [
    Row("softmax/attention", (262144, 1024), "bfloat16", (0.38, 0.95)),
    Row("softmax/vocab", (4096, 131072), "bfloat16", (0.80, 2.0)),
    Row("softmax/wide", (2048, 262144), "float32", (1.6, 4.0)),
    Row("softmax/odd", (8192, 50257), "bfloat16", (0.64, 1.6)),
    Row("softmax/planes", (8, 150, 512, 512), "float32", (0.95, 2.35), 1),
]
# Drawn at random, with each size from 0.6 to 1.3 times that of a row above.
NEARBY = [
    Row("softmax/attention~0", (312238, 1158), "bfloat16"),
    Row("softmax/vocab~1", (3663, 102399), "bfloat16"),
    Row("softmax/wide~2", (1962, 231592), "float32"),
    Row("softmax/odd~3", (9410, 40825), "bfloat16"),
    Row("softmax/planes~4", (7, 151, 633, 488), "float32", axis=1),
    Row("softmax/attention~11", (244818, 1235), "bfloat16"),
]


def workloads() -> Iterator[Workload]:
    return map(workload, ROWS)


def nearby() -> Iterator[Workload]:
    return (dataclasses.replace(workload(row), torch_contenders={}) for row in NEARBY)


def workload(row: Row, temperature: float = 1) -> Workload:
    def tempered(x: Any) -> Any:
        return x if temperature == 1 else x / temperature

    op = functools.partial(jax_ops.softmax, axis=row.axis, temperature=temperature)
    return Workload(
        name=row.name,
        description=row.description + f", temperature {temperature}" * (temperature != 1),
        arrays=lambda key: [jax.random.normal(key, row.shape).astype(row.dtype)],
        differentiate=(0,),
        contenders={
            OURS: op,
            REFERENCE: functools.partial(op, implementation="xla"),
            "jax.nn": lambda x: jax.nn.softmax(tempered(x.astype("float32")), row.axis).astype(
                x.dtype
            ),
        },
        torch_contenders=torch_peers.eager_and_compiled(lambda x: tempered(x).softmax(row.axis)),
        floor=(2 * row.pass_ms, 5 * row.pass_ms),
        target=row.target,
    )
