"""The losses that are fused with the output layer, and their peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness.workload import (
    BF16_FLOPS_PER_MS,
    OURS,
    REFERENCE,
    Target,
    Workload,
)
from benchmarks.ops.cross_entropy import by_optax
from benchmarks.ops.loss_options import TEMPERATURE, output_layer, plain_divergence, plain_log_probs

# At its power limit the card slows down late, so a single call would pay for the last one.
QUEUE_SECONDS = 0.3
# Rows, depth, classes and the cap.
MODELS = {
    "gpt2": (16384, 768, 50257, None),
    "gemma2": (8192, 2304, 256000, 30.0),
    "llama3": (16384, 4096, 128256, None),
}
TARGETS: dict[str, Target] = {
    "linear/gpt2-log-probs": (None, 13.5),
    "linear/llama3-log-probs": (None, 112),
}


def workloads() -> Iterator[Workload]:
    yield _workload(16384, 4096, 131072)


def _workload(rows: int, depth: int, classes: int) -> Workload:
    product_ms = 2 * rows * depth * classes / BF16_FLOPS_PER_MS
    return Workload(
        name="xent/linear",
        description=f"{rows} x {depth} x {classes}, bfloat16",
        arrays=functools.partial(output_layer, rows, depth, classes),
        differentiate=(0, 1),
        contenders={
            OURS: jax_ops.linear_cross_entropy,
            REFERENCE: functools.partial(jax_ops.linear_cross_entropy, implementation="xla"),
            "Optax": lambda hidden, kernel, labels: by_optax(1, hidden @ kernel, labels),
        },
        floor=(product_ms, 3 * product_ms),
        queue_seconds=QUEUE_SECONDS,
        large=True,
    )


def models() -> Iterator[Workload]:
    return (_tied(f"linear/{name}", "cross_entropy", *sizes) for name, sizes in MODELS.items())


def post_training() -> Iterator[Workload]:
    for name, sizes in MODELS.items():
        yield _tied(f"linear/{name}-log-probs", "log_probs", *sizes)
        yield _tied(f"linear/{name}-distil", "divergence", *sizes)


def _liger(softcap: float | None, hidden: Any, kernel: Any, labels: Any) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, kernel, labels, softcap=softcap)


def _cut(softcap: float | None, hidden: Any, kernel: Any, labels: Any) -> Any:
    """Its filter would leave small terms out of the gradients."""
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, kernel, labels, softcap=softcap, filter_eps=None)


def _log_probs(*arrays: jax.Array, **options: Any) -> jax.Array:
    found = jax_ops.linear_log_probs(*arrays, temperature=TEMPERATURE, **options)
    return jnp.stack([found.log_probs, found.entropy])


def _tied(name: str, loss: str, rows: int, depth: int, classes: int, cap: float | None) -> Workload:
    """With a kernel of shape (classes, depth). A teacher has the student's size."""

    def layer(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = jax.random.split(key)
        kernel = jax.random.normal(second, (classes, depth)) / depth**0.5
        return jax.random.normal(first, (rows, depth)).astype("bfloat16"), kernel.astype("bfloat16")

    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        first, second = jax.random.split(key)
        if loss == "divergence":
            return *layer(first), *layer(second)
        return *layer(first), jax.random.randint(second, (rows,), 0, classes)

    def logits(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        dtype = "bfloat16" if loss == "cross_entropy" else "float32"  # As the op's default.
        x = jnp.dot(hidden, kernel.T, preferred_element_type=dtype).astype("float32")
        return x if cap is None else cap * jnp.tanh(x / cap)

    ops: dict[str, Callable[..., jax.Array]] = {
        "cross_entropy": jax_ops.linear_cross_entropy,
        "log_probs": _log_probs,
        "divergence": functools.partial(jax_ops.linear_divergence, teacher_softcap=cap),
    }
    peers: dict[str, dict[str, Callable[..., jax.Array]]] = {
        "cross_entropy": {"Optax": lambda *a: by_optax(1, logits(*a[:2]), a[2])},
        "log_probs": {"jnp": lambda *a: plain_log_probs(logits(*a[:2]), a[2])},
        "divergence": {"jnp": lambda *a: plain_divergence("kl", logits(*a[:2]), logits(*a[2:]))},
    }
    fused = {"Liger": _liger, "Cut Cross-Entropy": _cut} if loss == "cross_entropy" else {}
    op = functools.partial(ops[loss], transpose_kernel=True, softcap=cap)
    product_ms, forward = 2 * rows * depth * classes / BF16_FLOPS_PER_MS, 1 + (loss == "divergence")
    return Workload(
        name=name,
        description=f"{rows} x {depth} x {classes}, bfloat16"
        + (f", softcap {cap:g}" if cap else ""),
        arrays=arrays,
        differentiate=(0, 1),
        contenders={
            OURS: op,
            f"{OURS} by classes": functools.partial(op, chunk_axis="classes"),
            REFERENCE: functools.partial(op, implementation="xla"),
            **peers[loss],
        },
        torch_contenders={who: functools.partial(peer, cap) for who, peer in fused.items()},
        # It adds a product for every 128 classes into a bfloat16 gradient of the hidden states.
        inexact_peers={"Cut Cross-Entropy": 0.025},
        floor=(forward * product_ms, (forward + 2) * product_ms),
        target=TARGETS.get(name),
        composite=True,
        queue_seconds=QUEUE_SECONDS,
        large=True,
    )
