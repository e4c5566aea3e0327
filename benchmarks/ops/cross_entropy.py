"""The cross entropy workloads, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import (
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Workload,
)
from benchmarks.ops.softmax import Row

ROWS = [
    Row("xent/llm", (8192, 131072), "bfloat16", (0.80, 2.4)),
    Row("xent/gpt2", (16384, 50257), "bfloat16", (0.64, 1.9)),
    Row("xent/imagenet", (131072, 1000), "float32", (0.20, 0.61)),
    Row("xent/cityscapes-nchw", (16, 19, 512, 1024), "float32", (0.28, 0.82), 1),
    Row("xent/cityscapes-nhwc", (16, 512, 1024, 19), "float32", (0.28, 0.82)),
    Row("xent/ade-nchw", (8, 150, 512, 512), "bfloat16", (0.27, 0.78), 1),
]
# Drawn at random, with each size from 0.6 to 1.3 times that of a row above.
NEARBY = [
    Row("xent/llm~5", (6531, 147989), "bfloat16"),
    Row("xent/gpt2~6", (16922, 38967), "bfloat16"),
    Row("xent/imagenet~7", (162113, 1288), "float32"),
    Row("xent/cityscapes-nchw~8", (19, 23, 418, 1138), "float32", axis=1),
    Row("xent/cityscapes-nhwc~9", (20, 552, 953, 13), "float32"),
    Row("xent/ade-nchw~10", (7, 154, 634, 654), "bfloat16", axis=1),
]


def workloads() -> Iterator[Workload]:
    return map(_workload, ROWS)


def nearby() -> Iterator[Workload]:
    return (dataclasses.replace(_workload(row), torch_contenders={}) for row in NEARBY)


def by_optax(axis: int, logits: jax.Array, labels: jax.Array) -> jax.Array:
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


def _workload(row: Row) -> Workload:
    axis = row.axis % len(row.shape)
    rows = row.shape[:axis] + row.shape[axis + 1 :]

    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        data, labels = jax.random.split(key)
        logits = jax.random.normal(data, row.shape).astype(row.dtype)
        return logits, jax.random.randint(labels, rows, 0, row.shape[axis])

    # The logits are the program's argument, which XLA would copy for the op to overwrite.
    op = functools.partial(jax_ops.cross_entropy, axis=axis, overwrite_logits=False)
    peers = torch_peers.eager_and_compiled(functools.partial(_torch_loss, axis))
    if len(row.shape) == 2:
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
            REFERENCE: functools.partial(op, implementation="xla"),
            "Optax": functools.partial(by_optax, axis),
            "jnp": functools.partial(_by_iota, axis),
        },
        torch_contenders=peers,
        floor=(row.pass_ms + label_ms, 2 * row.pass_ms + label_ms),
        target=row.target,
    )
