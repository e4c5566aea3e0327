"""The softmax and cross entropy workloads, and their peers."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_ops
from benchmarks import torch_peers
from benchmarks.workload import (
    BF16_FLOPS_PER_MS,
    COPY_BYTES_PER_MS,
    LOWERING,
    OURS,
    Pair,
    Workload,
)


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, ...]
    dtype: str
    target: Pair | None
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
    Row("xent/llm", (8192, 131072), "bfloat16", (0.80, 2.4)),
    Row("xent/gpt2", (16384, 50257), "bfloat16", (0.64, 1.9)),
    Row("xent/imagenet", (131072, 1000), "float32", (0.20, 0.61)),
    Row("xent/cityscapes-nchw", (16, 19, 512, 1024), "float32", (0.28, 0.82), 1),
    Row("xent/cityscapes-nhwc", (16, 512, 1024, 19), "float32", (0.28, 0.82)),
    Row("xent/ade-nchw", (8, 150, 512, 512), "bfloat16", (0.27, 0.78), 1),
]


def workloads() -> Iterator[Workload]:
    yield from map(_workload, ROWS)
    yield _linear(16384, 4096, 131072)


def nearby(rng: random.Random, index: int) -> Workload:
    row = ROWS[index % len(ROWS)]
    shape = tuple(round(n * rng.uniform(0.6, 1.3)) for n in row.shape)
    workload = _workload(
        dataclasses.replace(row, name=f"{row.name}~{index}", shape=shape, target=None)
    )
    return dataclasses.replace(workload, torch_contenders={})


def _workload(row: Row) -> Workload:
    return _softmax(row) if row.name.startswith("softmax") else _cross_entropy(row)


def _softmax(row: Row) -> Workload:
    op = functools.partial(jax_ops.softmax, axis=row.axis)
    return Workload(
        name=row.name,
        description=row.description,
        arrays=lambda key: [jax.random.normal(key, row.shape).astype(row.dtype)],
        differentiate=(0,),
        contenders={
            OURS: op,
            LOWERING: functools.partial(op, implementation="xla"),
            "jax.nn": lambda x: jax.nn.softmax(x.astype("float32"), row.axis).astype(x.dtype),
        },
        torch_contenders=torch_peers.eager_and_compiled(lambda x: x.softmax(row.axis)),
        floor=(2 * row.pass_ms, 5 * row.pass_ms),
        target=row.target,
    )


def _optax(axis: int, logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels, axis).mean()


def _by_iota(axis: int, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Picks the label by a comparison, so that the gradient needs no scatter."""
    wide = logits.astype("float32")
    hit = jax.lax.broadcasted_iota("int32", wide.shape, axis) == jnp.expand_dims(labels, axis)
    return (jax.nn.logsumexp(wide, axis) - jnp.where(hit, wide, 0).sum(axis)).mean()


def _torch_loss(axis: int, logits: Any, labels: Any) -> Any:
    from torch.nn import functional

    if axis != 1:
        logits, labels = logits.flatten(0, -2), labels.flatten()
    return functional.cross_entropy(logits, labels)


def _liger(logits: Any, labels: Any) -> Any:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels)


def _cross_entropy(row: Row) -> Workload:
    axis = row.axis % len(row.shape)
    rows = row.shape[:axis] + row.shape[axis + 1 :]

    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        data, labels = jax.random.split(key)
        logits = jax.random.normal(data, row.shape).astype(row.dtype)
        return logits, jax.random.randint(labels, rows, 0, row.shape[axis])

    op = functools.partial(jax_ops.cross_entropy, axis=axis)
    peers = torch_peers.eager_and_compiled(functools.partial(_torch_loss, axis))
    if len(row.shape) == 2 and torch_peers.installed("liger_kernel"):
        peers["Liger"] = _liger
    label_ms = 4 * math.prod(rows) / COPY_BYTES_PER_MS
    return Workload(
        name=row.name,
        description=row.description,
        arrays=arrays,
        differentiate=(0,),
        contenders={
            OURS: op,
            f"{OURS} per row": lambda *args: op(*args, reduction="none").mean(),
            LOWERING: functools.partial(op, implementation="xla"),
            "Optax": functools.partial(_optax, axis),
            "jnp": functools.partial(_by_iota, axis),
        },
        torch_contenders=peers,
        floor=(row.pass_ms + label_ms, 2 * row.pass_ms + label_ms),
        target=row.target,
    )


def _linear(rows: int, depth: int, classes: int) -> Workload:
    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key, 3)
        return (
            jax.random.normal(keys[0], (rows, depth)).astype("bfloat16"),
            (jax.random.normal(keys[1], (depth, classes)) / depth**0.5).astype("bfloat16"),
            jax.random.randint(keys[2], (rows,), 0, classes),
        )

    def whole(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda hidden, kernel, labels: loss(1, hidden @ kernel, labels)

    product_ms = 2 * rows * depth * classes / BF16_FLOPS_PER_MS
    return Workload(
        name="xent/linear",
        description=f"{rows} x {depth} x {classes}, bfloat16",
        arrays=arrays,
        differentiate=(0, 1),
        contenders={
            OURS: jax_ops.linear_cross_entropy,
            LOWERING: functools.partial(jax_ops.linear_cross_entropy, implementation="xla"),
            "Optax": whole(_optax),
        },
        floor=(product_ms, 3 * product_ms),
        # At its power limit the card slows down late, so a single call would pay for the last one.
        queue_seconds=0.3,
    )
