"""A loss as an op, over logits from any source, with its classes whole or split."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.op import Arrays, Axes, Op, ShardedReduction
from jax_ops._src.row_loss.blocks import Blocks, padded
from jax_ops._src.row_loss.loss import Loss, Split
from jax_ops._src.row_loss.operands import BLOCK, CLASS, Operands, Results, axes_of
from jax_ops._src.row_loss.reference import per_class
from jax_ops._src.rows.logsumexp import freeze

Sizes = Mapping[str, int]  # The results or gradients to give, and their vmap axes' lengths.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(abc.ABC):
    """Where a loss gets its logits.

    Attributes:
      names: The mesh axes that the classes are split over, inside `shard_map`.
    """

    prefix: ClassVar[str] = ""  # Of the public function's name.
    composite: ClassVar[bool]  # As in `Op`.
    parameters: ClassVar[tuple[str, ...]]  # The operands that the student's logits are made of.

    names: tuple = ()

    @abc.abstractmethod
    def classes(self, loss: Loss, given: Operands) -> int:
        """Those on this device."""

    @abc.abstractmethod
    def example(self, loss: Loss, given: Operands) -> jax.Array:
        """Zeros, one for each row and sharded as the rows are."""

    @abc.abstractmethod
    def unmasked(self, loss: Loss, given: Operands) -> jax.Array:
        """Each row's number of unmasked classes on this device."""

    @abc.abstractmethod
    def gradient_dtype(self, name: str, given: Operands) -> Any:
        """That of a parameter's gradient, when it comes as a result."""

    @abc.abstractmethod
    def underflows(self, given: Operands) -> bool:
        """Whether the logits' gradient is float16, and so has to wait for a loss scale."""

    @abc.abstractmethod
    def reference(self, loss: Loss, given: Operands) -> Results: ...

    @abc.abstractmethod
    def forward(self, loss: Loss, given: Operands, sizes: Sizes) -> Results: ...

    @abc.abstractmethod
    def backward(
        self, loss: Loss, given: Operands, cotangents: Results, sizes: Sizes
    ) -> Results: ...

    def axes(self, name: str, loss: Loss, given: Operands) -> Axes:
        return axes_of(name, given, loss.axis)

    def block_count(self, loss: Loss, given: Operands) -> int | None:
        """If it makes the classes a block at a time, how many. Its op's results then list them."""
        return None

    def is_split(self, loss: Loss, given: Operands) -> bool:
        return bool(self.names) or self.block_count(loss, given) is not None

    def first_class(self, loss: Loss, given: Operands) -> Any:
        return lax.axis_index(self.names) * self.classes(loss, given) if self.names else 0

    def all_classes(self, loss: Loss, given: Operands) -> int:
        classes = self.classes(loss, given)
        if not self.names:
            return classes
        return checks.size(
            "the number of classes on all devices", classes * lax.psum(1, self.names)
        )

    def rows(self, loss: Loss, given: Operands) -> Results:
        """Whole rows' results."""
        if not self.is_split(loss, given):
            return run(loss, self, given)

        def unmasked() -> jax.Array:
            own = self.unmasked(loss, given.from_class(self.first_class(loss, given)))
            return lax.psum(own, self.names) if self.names else own

        classes, example = self.all_classes(loss, given), self.example(loss, given)
        return loss.of_blocks(given, Split(classes, example, unmasked, self.merged))

    def merged(self, loss: Loss, given: Operands) -> Results:
        """The partial results of all blocks together."""
        loss = dataclasses.replace(loss, partial=True)
        on_device = functools.partial(run, loss, dataclasses.replace(self, names=()))
        own = of_block(on_device, given, self.first_class(loss, given))
        merge: Callable = functools.partial(_merge, loss, Blocks(self.names))
        if self.block_count(loss, given) is None:
            own = {name: array[..., None] for name, array in own.items()}
        elif not self.names:  # Across devices, merging again would repeat the exchange.
            # The backward pass then keeps the blocks' results, and none of the merge's terms.
            merge = jax.checkpoint(merge)
        return merge(own, given.weights, per_class(given.temperature, -1))


def _merge(loss: Loss, blocks: Blocks, own: Results, weights: Any, temperature: Any) -> Results:
    if weights is None:
        return loss.merge(own, temperature, blocks)
    frozen = (weights == 0) & blocks.any(~jnp.isfinite(own[loss.outputs[0]]))
    own = own | {
        name: freeze(own[name], jnp.expand_dims(frozen, range(frozen.ndim, own[name].ndim)))
        for name in loss.outputs
    }
    return loss.merge(own, freeze(temperature, frozen[..., None]), blocks)


def of_block(function: Callable[[Operands], Results], given: Operands, first: Any) -> Results:
    """`function` of a block of classes that starts at `first`."""
    results = function(given.from_class(first))
    if "prediction" in results:
        results["prediction"] += first
    return results


def with_gradients(
    function: Callable[[Loss, Operands], Results], loss: Loss, given: Operands, share: Any = 1
) -> Results:
    """Adds `share` of the loss's `gradients` to a function that gives the other results."""
    if not loss.gradients:
        return function(loss, given)

    def total(parameters: dict[str, jax.Array]) -> tuple[jax.Array, Results]:
        plain = dataclasses.replace(loss, gradients=())
        results = function(plain, given._replace(scale=None, **parameters))
        return results["loss"].sum() * given.scale * share, results

    gradients, results = jax.grad(total, has_aux=True)(
        {n: getattr(given, n) for n in loss.gradients}
    )
    return results | {f"d_{name}": gradient for name, gradient in gradients.items()}


@dataclasses.dataclass(frozen=True)
class Options:
    loss: Loss
    source: Source
    operands: tuple[str, ...]
    block_count: int | None

    def ordered(self, results: Results) -> Arrays:
        return tuple(results[name] for name in self.loss.results)

    def unpack(self, args: Arrays) -> tuple[Operands, Results]:
        """The operands and the cotangents of a backward pass."""
        count = len(self.operands)
        cotangents = dict(zip(self.loss.outputs, args[count:], strict=True))
        return Operands.of(self.operands, args[:count]), cotangents


def _reference(options: Options, *args: jax.Array) -> Arrays:
    given = Operands.of(options.operands, args)
    return options.ordered(options.source.reference(options.loss, given))


def _forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    loss, given = options.loss, Operands.of(options.operands, args)
    sizes = dict(zip(loss.results, vmap_sizes, strict=True))
    return options.ordered(options.source.forward(loss, given, sizes))


def _backward(options: Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    loss, names, (given, cotangents) = options.loss, options.operands, options.unpack(args)
    sizes = {f"d_{name}": n for name, n in zip(names, vmap_sizes, strict=True) if n is not None}
    gradients = options.source.backward(loss, given, cotangents, sizes)
    return tuple(gradients[name] for name in sizes)


def _on_class_shards(options: Options, _: str | None, names: Axes, *args: jax.Array) -> Arrays:
    loss = dataclasses.replace(options.loss, local=True)
    source = dataclasses.replace(options.source, names=names)
    given = Operands.of(options.operands, args)
    if loss.partial:
        merged, count = source.merged(loss, given), options.block_count
        return options.ordered(merged if count is None else padded(merged, count))

    # Each device takes the gradient of its own copy of an operand. Unless types mark the loss as
    # replicated, that counts the loss once for each device.
    copies = sharding.vary_like([getattr(given, name) for name in loss.gradients], args)
    given = given._replace(**dict(zip(loss.gradients, copies, strict=True)))
    typed = any(jax.typeof(arg).mat.varying for arg in args)
    results = with_gradients(source.rows, loss, given, 1 if typed else 1 / lax.psum(1, names))
    for name in loss.gradients:
        gradient = results[f"d_{name}"].astype(source.gradient_dtype(name, given))
        shared = CLASS not in source.axes(name, loss, given)
        results[f"d_{name}"] = lax.psum(gradient, names) if shared else gradient
    return options.ordered(results)


def run(loss: Loss, source: Source, given: Operands, **changes: Any) -> Results:
    """The loss's results, in one call of an op. `changes` replace fields of that `Op`."""
    operands, count = given.present, source.block_count(loss, given)
    rows, listed = source.axes("loss", loss, given), () if count is None else (BLOCK,)
    on_kernel = () if loss.gradients else operands if source.composite else loss.on_kernel
    op = Op(
        name=source.prefix + loss.name,
        options=Options(loss, source, tuple(operands), count),
        ins=tuple(source.axes(name, loss, given) for name in operands),
        outs=tuple(source.axes(name, loss, given) + listed for name in loss.results),
        independent=rows,
        batch=rows[0] if rows and source.composite else None,
        reference=_reference,
        forward=_forward,
        backward=_backward,
        on_kernel=tuple(name in on_kernel for name in operands),
        auxiliary=len(loss.by_products),
        sharded_reduction=None if loss.local else ShardedReduction(CLASS, _on_class_shards),
        local=loss.local,
        composite=source.composite,
    )
    implementation = None if source.composite else loss.implementation
    results = dispatch.run(dataclasses.replace(op, **changes), implementation, *operands.values())
    return dict(zip(loss.results, results, strict=True))
