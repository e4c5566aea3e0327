"""Cross entropy as an op: its options, its axes, and the way from rows' losses to their total."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.one_pass import in_one_pass
from jax_ops._src.core.op import Arrays, Axes, Op, ShardedReduction, numbered
from jax_ops._src.cross_entropy import cuda, reference, split_classes
from jax_ops._src.cross_entropy.operands import STATS, Operands, classify_labels
from jax_ops._src.cross_entropy.reduction import Reduction, all_classes, scaled_sum

# What the losses that are fused with a product build on.
__all__ = [
    "Operands",
    "Reduction",
    "Settings",
    "all_classes",
    "classify_labels",
    "limit_of",
    "of_rows",
    "scaled_sum",
]

CLASS = "class"


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of cross entropy.

    Attributes:
      operands: The fields of `Operands` that the op takes.
      results: Which of these it gives, in this order. For each row: `loss`; `log_sum`;
        `target_sum`, of the weighted targets of the unmasked classes; `row_max`, the largest logit,
        so that logsumexp is `row_max + log_sum`; and `prediction`. Then the logits' `gradient`.
      shard: The classes are one shard of more. Then a label may lie in another, and a weight of 0
        only says that a row without cotangents has gradient 0, whatever it holds.
    """

    axis: int
    ignore_index: int | None
    smoothing: float
    z_loss: float
    softcap: float | None
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ("loss",)
    shard: bool = False

    def unpack(self, arrays: Iterable[jax.Array]) -> Operands:
        return Operands(**dict(zip(self.operands, arrays, strict=True)))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked static arguments of `cross_entropy`."""

    options: Options
    reduction: str
    num_classes: int | None
    axis_name: Hashable
    implementation: Any


def operand_axes(options: Options, given: Operands) -> dict[str, Axes]:
    """The axes of every operand and result."""
    rows = numbered("row", given.logits.ndim - 1)
    full = (*rows[: options.axis], CLASS, *rows[options.axis :])
    return dict.fromkeys(("weights", "unmasked", *STATS), rows) | {
        "logits": full,
        "gradient": full,
        "labels": rows if given.indexed else full,
        "class_weights": (CLASS,),
        "limit": (),
        "scale": (),
    }


def run(options: Options, given: Operands, implementation: str | None) -> dict[str, jax.Array]:
    """The results that `options` lists."""
    options = dataclasses.replace(options, operands=given.names)
    axes, both = operand_axes(options, given), given.scale is not None
    # To combine shards takes the gradients of `log_sum` and `target_sum`.
    differentiable = len(options.results) if both else 3 if options.shard else 1
    op = Op(
        name="cross_entropy",
        options=options,
        ins=tuple(axes[name] for name in options.operands),
        outs=tuple(axes[name] for name in options.results),
        independent=axes["loss"],
        batch=None,
        reference=reference.cross_entropy,
        forward=cuda.cross_entropy,
        backward=cuda.shard_backward if options.shard else cuda.cross_entropy_backward,
        on_kernel=tuple(name == "logits" and not both for name in options.operands),
        auxiliary=len(options.results) - differentiable,
        sharded_reduction=None if options.shard else ShardedReduction(CLASS, _on_class_shards),
        local=options.shard,
    )
    return dict(zip(options.results, dispatch.run(op, implementation, *given.arrays), strict=True))


def _on_split_classes(
    options: Options, given: Operands, implementation: str | None, names: Any
) -> dict[str, jax.Array]:
    on_shard = functools.partial(run, implementation=implementation)
    return split_classes.run(on_shard, options, given, names)


def _on_class_shards(
    options: Options, implementation: str | None, names: Axes, *args: jax.Array
) -> Arrays:
    def function(options: Options, *args: jax.Array) -> Arrays:
        results = _on_split_classes(options, options.unpack(args), implementation, names)
        return tuple(results[name] for name in options.results)

    # Unless types mark the loss as replicated, each device's gradient counts it once.
    share = 1 if jax.typeof(args[0]).mat.varying else 1 / lax.psum(1, names)
    return reference.with_gradient(options, function, *args, share=share)


def limit_of(settings: Settings, classes: int) -> jax.Array | None:
    if settings.num_classes is None:
        return None
    most = all_classes(settings, classes)
    most = most if isinstance(most, int) else checks.INT32_MAX  # Symbolic, in `jax.export`.
    return jnp.int32(checks.integer("num_classes", settings.num_classes, 1, most))


def of_rows(settings: Settings, given: Operands) -> dict[str, jax.Array]:
    """Each row's results. With a `scale` operand, the logits' gradient too."""
    options = settings.options
    if settings.axis_name is not None:
        return _on_split_classes(options, given, settings.implementation, settings.axis_name)
    if given.scale is not None:
        options = dataclasses.replace(options, results=(*options.results, "gradient"))
    return run(options, given, settings.implementation)


@functools.partial(jax.jit, static_argnums=0)
def cross_entropy(settings: Settings, given: Operands) -> Any:
    logits, axis = given.logits, settings.options.axis
    classes = logits.shape[axis]
    example = jnp.zeros_like(logits).sum(axis)  # Only its type is used.
    given = given._replace(
        labels=sharding.like(given.labels, example if given.indexed else logits),
        weights=None if given.weights is None else sharding.like(given.weights, example),
        limit=limit_of(settings, classes),
    )
    labels = given.labels if given.indexed else example
    reduction = Reduction.of(
        settings, labels, given.weights, given.class_weights, classes, given.real
    )
    if settings.reduction == "none":
        return reduction.finish(None, of_rows(settings, given))

    def value(logits: jax.Array, others: tuple, bad: Any, scale: jax.Array) -> tuple:
        results = of_rows(settings, Operands(logits, *others))
        return scaled_sum(results["loss"], bad, scale), results

    def with_gradient(
        _: Any, logits: jax.Array, others: tuple, bad: Any, scale: jax.Array
    ) -> tuple:
        results = of_rows(settings, Operands(logits, *others)._replace(scale=scale))
        gradient = results.pop("gradient")
        return (scaled_sum(results["loss"], bad, scale), results), (gradient,)

    # A float16 gradient would underflow before a loss scale reaches it.
    if (
        settings.axis_name is None
        and logits.dtype != "float16"
        and settings.implementation != "xla"
    ):
        value = in_one_pass(value, with_gradient, 1)
    return reduction.finish(*value(logits, tuple(given[1:]), reduction.bad, reduction.scale))
