"""The losses with their options, and those of post-training, on a language model's logits."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import OURS, REFERENCE, Workload
from benchmarks.ops import softmax
from benchmarks.ops.softmax import Row

SHAPE, OTHER_SHAPE = (8192, 128256), (11000, 50257)
TEMPERATURE, SMOOTHING, SOFTCAP, MICROBATCHES = 0.7, 0.1, 30.0, 8
DEPTH = 256  # Of the product in front of a loss: so small that it hides little of the loss's time.


@dataclasses.dataclass(frozen=True)
class Kind:
    """
    Attributes:
      ours: `(logits, labels or the teacher's logits, **keywords of the op)`.
      passes: How often the two passes together must move the logits.
      torch: The same in Torch, which gets `torch.nn.functional` first.
      liger: Liger's keywords, if it has the loss.
    """

    description: str
    ours: Callable[..., jax.Array]
    peers: dict[str, Callable[..., jax.Array]]
    passes: int
    target: float | None
    torch: Callable[..., Any] | None = None
    liger: dict[str, Any] | None = None
    teacher: bool = False


def _wide(logits: jax.Array, temperature: float = 1, cap: float | None = None) -> jax.Array:
    x = logits.astype("float32")
    return (x if cap is None else cap * jnp.tanh(x / cap)) / temperature


def _picked(x: jax.Array, labels: jax.Array) -> jax.Array:
    """By a comparison, so that the gradient needs no scatter."""
    return jnp.where(jnp.arange(x.shape[1])[None] == labels[:, None], x, 0).sum(1)


def _plain(logits: jax.Array, labels: jax.Array, smoothing: float = 0, **wide: Any) -> jax.Array:
    x = _wide(logits, **wide)
    target = (1 - smoothing) * _picked(x, labels) + (smoothing * x.mean(1) if smoothing else 0)
    return (jax.nn.logsumexp(x, 1) - target).mean()


def _optax(logits: jax.Array, labels: jax.Array, **wide: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(_wide(logits, **wide), labels).mean()


def _as_optax(logits: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
    loss = jax_ops.losses.softmax_cross_entropy_with_integer_labels
    return loss(logits, labels, **options).mean()


def _accelerated(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """It sets `overwrite_logits` itself."""
    return lambda *args, overwrite_logits, **options: jax_ops.accelerate(loss, **options)(*args)


def _with_accuracy(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, labels: loss(x, labels) + (x.argmax(1) == labels).mean()


def _stats(logits: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
    loss, stats = jax_ops.cross_entropy(logits, labels, return_stats=True, **options)
    return loss + (stats.prediction == labels).mean()


def _log_probs(logits: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
    found = jax_ops.log_probs(logits, labels, temperature=TEMPERATURE, **options)
    return jnp.stack([found.log_probs, found.entropy])


def plain_log_probs(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(_wide(logits, TEMPERATURE))
    return jnp.stack([_picked(log_p, labels), -(jnp.exp(log_p) * log_p).sum(1)])


def _torch_log_probs(functional: Any, logits: Any, labels: Any) -> Any:
    import torch

    log_p = functional.log_softmax(logits.float() / TEMPERATURE, 1)
    return torch.stack([log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)])


def plain_divergence(kind: str, logits: jax.Array, teacher: jax.Array) -> jax.Array:
    def kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
        return (jnp.exp(log_a) * (log_a - log_b)).sum(1).mean()

    log_q, log_p = (jax.nn.log_softmax(_wide(x)) for x in (logits, teacher))
    if kind != "js":
        return kl(log_p, log_q) if kind == "kl" else kl(log_q, log_p)
    log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2)
    return (kl(log_p, log_m) + kl(log_q, log_m)) / 2


def _torch_kl(functional: Any, logits: Any, teacher: Any) -> Any:
    log_q, log_p = (functional.log_softmax(x.float(), 1) for x in (logits, teacher))
    return functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _divergence(kind: str, target: float) -> Kind:
    return Kind(
        f'`divergence`, "{kind}"',
        functools.partial(jax_ops.divergence, kind=kind),
        {"jnp": functools.partial(plain_divergence, kind)},
        3,
        target,
        torch=_torch_kl if kind == "kl" else None,
        teacher=True,
    )


def _accumulated(description: str, ours: Callable[..., jax.Array], target: float) -> Kind:
    return Kind(
        description,
        ours,
        {
            "Optax": lambda *a: _optax(*a) / MICROBATCHES,
            "jnp": lambda *a: _plain(*a) / MICROBATCHES,
        },
        2,
        target,
        lambda f, x, labels: f.cross_entropy(x.float(), labels) / MICROBATCHES,
    )


KINDS = {
    "plain": Kind(
        "no option",
        jax_ops.cross_entropy,
        {
            f"{OURS} as Optax's": functools.partial(_as_optax, overwrite_logits=False),
            "Optax": _optax,
            "jnp": _plain,
        },
        2,
        1.49,
    ),
    "upcast": Kind(
        "Optax's loss after a cast to float32, under `accelerate`",
        _accelerated(_optax),
        {
            f"{OURS} as Optax's": lambda x, labels: _as_optax(_wide(x), labels),
            "Optax": _optax,
            "jnp": _plain,
        },
        2,
        1.8,
    ),
    "smoothing": Kind(
        f"`label_smoothing={SMOOTHING}`",
        functools.partial(jax_ops.cross_entropy, label_smoothing=SMOOTHING),
        {"jnp": functools.partial(_plain, smoothing=SMOOTHING)},
        2,
        1.75,
        lambda f, x, labels: f.cross_entropy(x.float(), labels, label_smoothing=SMOOTHING),
        {"label_smoothing": SMOOTHING},
    ),
    "stats": Kind(
        "with the accuracy",
        _stats,
        {"Optax": _with_accuracy(_optax), "jnp": _with_accuracy(_plain)},
        2,
        1.75,
        lambda f, x, labels: (
            f.cross_entropy(x.float(), labels) + (x.argmax(1) == labels).float().mean()
        ),
    ),
    "softcap": Kind(
        f"`softcap={SOFTCAP:g}`",
        functools.partial(jax_ops.cross_entropy, softcap=SOFTCAP),
        {
            "Optax": functools.partial(_optax, cap=SOFTCAP),
            "jnp": functools.partial(_plain, cap=SOFTCAP),
        },
        2,
        2.1,
        lambda f, x, labels: f.cross_entropy(SOFTCAP * (x.float() / SOFTCAP).tanh(), labels),
        {"softcap": SOFTCAP},
    ),
    "accumulated": _accumulated(
        f"`scale=1/{MICROBATCHES}`",
        functools.partial(jax_ops.cross_entropy, scale=1 / MICROBATCHES),
        1.55,
    ),
    "divided": _accumulated(
        f"the loss divided by {MICROBATCHES} outside the op",
        lambda *a, **options: jax_ops.cross_entropy(*a, **options) / MICROBATCHES,
        3.0,
    ),
    "divided-accelerated": _accumulated(
        "the same under `accelerate`",
        _accelerated(lambda *a: jax_ops.cross_entropy(*a) / MICROBATCHES),
        1.55,
    ),
    "mixed": Kind(
        "smoothing, a cap, a temperature and the accuracy",
        functools.partial(
            _stats, label_smoothing=SMOOTHING, softcap=SOFTCAP, temperature=TEMPERATURE
        ),
        {
            "jnp": _with_accuracy(
                functools.partial(_plain, smoothing=SMOOTHING, cap=SOFTCAP, temperature=TEMPERATURE)
            )
        },
        2,
        1.5 * 2.1,
    ),
    "log-probs": Kind(
        "`log_probs` with a temperature and the entropy",
        _log_probs,
        {"jnp": plain_log_probs},
        3,
        2.5,
        _torch_log_probs,
    ),
    "distil": _divergence("kl", 2.6),
    "distil-reverse": _divergence("reverse_kl", 1.5 * 2.6),
    "distil-js": _divergence("js", 1.5 * 2.6),
}


def workloads() -> Iterator[Workload]:
    for name, kind in KINDS.items():
        yield _workload(f"xent/{name}", kind, SHAPE)
    yield _behind_product(SHAPE, DEPTH)
    row = Row("softmax/temperature", (2048, SHAPE[1]), "bfloat16", (None, 1.0))
    yield softmax.workload(row, TEMPERATURE)


def nearby() -> Iterator[Workload]:
    for index, name in enumerate(("smoothing", "softcap", "log-probs", "distil")):
        workload = _workload(f"xent/{name}~{index}", KINDS[name], OTHER_SHAPE)
        yield dataclasses.replace(workload, target=None, torch_contenders={})


def _in_torch(function: Callable[..., Any], *args: Any) -> Any:
    from torch.nn import functional

    return function(functional, *args)


def _liger(options: dict[str, Any], logits: Any, labels: Any) -> Any:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels, **options)


def _workload(name: str, kind: Kind, shape: tuple[int, int]) -> Workload:
    row = Row(name, shape, "bfloat16")

    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        first, second = jax.random.split(key)
        logits = jax.random.normal(first, shape).astype(row.dtype)
        if kind.teacher:
            return logits, jax.random.normal(second, shape).astype(row.dtype)
        return logits, jax.random.randint(second, shape[:1], 0, shape[1])

    # They are the program's argument, which XLA would have to copy first.
    ours = functools.partial(kind.ours, overwrite_logits=False)
    in_torch = {}
    if kind.torch:
        in_torch = torch_peers.eager_and_compiled(functools.partial(_in_torch, kind.torch))
    if kind.liger:
        in_torch["Liger"] = functools.partial(_liger, kind.liger)
    return Workload(
        name=name,
        description=f"{shape[0]} x {shape[1]}, {row.dtype}, {kind.description}",
        arrays=arrays,
        differentiate=(0,),
        contenders={
            OURS: ours,
            REFERENCE: functools.partial(ours, implementation="xla"),
            **kind.peers,
        },
        torch_contenders=in_torch,
        floor=((1 + kind.teacher) * row.pass_ms, kind.passes * row.pass_ms),
        target=None if kind.target is None else (None, kind.target),
        composite=True,
    )


def output_layer(rows: int, depth: int, classes: int, key: jax.Array) -> tuple[jax.Array, ...]:
    """Hidden states and a kernel in bfloat16, whose product is standard normal, and labels."""
    keys = jax.random.split(key, 3)
    return (
        jax.random.normal(keys[0], (rows, depth)).astype("bfloat16"),
        (jax.random.normal(keys[1], (depth, classes)) / depth**0.5).astype("bfloat16"),
        jax.random.randint(keys[2], (rows,), 0, classes),
    )


def _behind_product(shape: tuple[int, int], depth: int) -> Workload:
    """The logits are scratch space, which doubles unless the gradient takes their place."""
    (rows, classes), row = shape, Row("xent/product", shape, "bfloat16")

    def after(loss: Callable[..., jax.Array], **options: Any) -> Callable[..., jax.Array]:
        return lambda hidden, kernel, labels: loss(hidden @ kernel, labels, **options)

    return Workload(
        name=row.name,
        description=f"{rows} x {classes}, {row.dtype}, from a product of depth {depth}",
        arrays=functools.partial(output_layer, rows, depth, classes),
        differentiate=(0, 1),
        contenders={
            OURS: after(jax_ops.cross_entropy),
            f"{OURS} not overwriting": after(jax_ops.cross_entropy, overwrite_logits=False),
            REFERENCE: after(jax_ops.cross_entropy, implementation="xla"),
            "Optax": after(_optax),
            "jnp": after(_plain),
        },
        # Each of the three products moves the logits or their gradient once, and the loss both.
        floor=(2 * row.pass_ms, 5 * row.pass_ms),
        composite=True,
        large=True,
    )
