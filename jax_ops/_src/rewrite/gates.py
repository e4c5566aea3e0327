"""Folds a batch norm into a gate behind it, as in squeeze-and-excitation.

Such a norm has two kinds of reader: a sum over the pixels, and a product with a gate that is the
same for all of them. With no activation the norm is linear, so each can read its input instead. Its
result is then never stored, and one pass makes all the sums of the backward pass.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.normed_conv.op import Pending
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.graph import Node, Step
from jax_ops._src.rewrite.rule import Replacement
from jax_ops._src.rewrite.rules.norm import BatchNorm
from jax_ops._src.rewrite.schedule import Task
from jax_ops._src.rewrite.term import Values


def _op(task: Task) -> str | None:
    return task.outputs[0].form.op if isinstance(task.work, Step) and task.outputs else None


@dataclasses.dataclass(frozen=True)
class Gated:
    """
    Attributes:
      pixels: The dimensions of the norm's result that are summed over.
      pending: Stands for the norm with its statistics.
    """

    norm: BatchNorm
    pixels: tuple[int, ...]
    pending: Node

    @classmethod
    def of(cls, norm: BatchNorm, readers: Sequence[Task]) -> "Gated | None":
        """None unless these tasks are such sums and products, and there are both."""
        if not norm.is_half or norm.given or norm.residual or norm.options:
            return None
        if set(map(_op, readers)) != {"reduce_sum", "mul"}:
            return None
        if any(task.outputs[0].aval.dtype == "float64" for task in readers):
            return None
        sums = {tuple(t.outputs[0].form.params["axes"]) for t in readers if _op(t) == "reduce_sum"}
        found = cls(norm, min(sums), Node(None, norm.root.node.step))
        return found if len(sums) == 1 and found._suits(readers) else None

    @functools.cached_property
    def _layout(self) -> list[axes.Axes]:
        """That of a number for each channel, in the dimensions of the norm's result."""
        root = self.norm.root
        others = axes.without(root.axes, self.norm.channels)
        return [axes.without(own, others) for own in axes.grouped(root.axes, root.node.aval.shape)]

    def _gates(self, task: Task) -> list[Node]:
        """Its inputs, but for the norm's result in its own shape and any wider type."""
        node = self.norm.root.node
        return [
            a for a in task.inputs if (a.before("view"), a.aval.shape) != (node, node.aval.shape)
        ]

    def _suits(self, readers: Sequence[Task]) -> bool:
        sizes = list(map(axes.size, self._layout))
        if any(
            n not in (1, whole)
            for n, whole in zip(sizes, self.norm.root.node.aval.shape, strict=True)
        ):
            return False  # A dimension holds both channels and pixels.
        gates = [self._gates(task) for task in readers]
        if any(len(own) != (_op(t) == "mul") for t, own in zip(readers, gates, strict=True)):
            return False
        shapes = sizes, *(gate.aval.shape for own in gates for gate in own)
        return all(shape[place] == 1 for shape in filter(None, shapes) for place in self.pixels)

    def _terms(self, pending: Pending) -> list[jax.Array]:
        """The norm's result is the first times the second, plus the third."""
        options, given = pending
        rate = lax.rsqrt(given.variance + options.epsilon)
        factor = rate if given.scale is None else rate * given.scale
        # The mean gets its gradient through the bias. Through `x - mean` that would take a pass.
        centre = lax.stop_gradient(given.mean)
        bias = (centre - given.mean) * factor + (0 if given.bias is None else given.bias)
        centre, factor, bias = (
            axes.rearranged(array, self.norm.channels, self._layout)
            for array in (centre, factor, bias)
        )
        x = self.norm.root.placed(given.x, self.norm.data)
        return [x.astype(centre.dtype) - centre, factor, bias]

    def reading(self, task: Task) -> Task:
        """A reader's task, without the norm's result."""
        gates = self._gates(task)

        def build(values: Values, _: Any) -> list[jax.Array]:
            centred, factor, bias = self._terms(values[self.pending])
            if gates:
                gate = jnp.asarray(values[gates[0]], factor.dtype)
                return [centred * (factor * gate) + bias * gate]
            count = math.prod(centred.shape[place] for place in self.pixels)
            total = centred.sum(self.pixels, keepdims=True) * factor + count * bias
            return [total.squeeze(self.pixels)]

        inputs = [self.pending, *gates]
        return Task(Replacement(self.norm.found.subject, "", inputs, build), inputs, task.outputs)
