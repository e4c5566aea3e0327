"""Resizing as a source of logits for cross entropy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_ops._src.core import sharding
from jax_ops._src.core.op import Axes, numbered
from jax_ops._src.cross_entropy.op import CrossEntropy
from jax_ops._src.resize.options import Resizing
from jax_ops._src.resized_loss import cuda, reference
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.op import Sizes, run, with_gradients
from jax_ops._src.row_loss.operands import CLASS, Operands, Results
from jax_ops._src.row_loss.stored import Stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resized(Stored):
    """The stored logits are the small ones. A row is a pixel of the labels."""

    prefix = "resized_"

    resizing: Resizing

    def example(self, loss: Loss, given: Operands) -> jax.Array:
        zeros = jnp.zeros(given.labels.shape, given.real)
        return sharding.like(zeros, sharding.by_batch(super().example(loss, given)))

    def axes(self, name: str, loss: Loss, given: Operands) -> Axes:
        if name.removeprefix("d_") == "logits":
            return self.resizing.shape("row0", numbered("cell", len(self.resizing.axes)), CLASS)
        return super().axes(name, loss, given)

    def reference(self, loss: Loss, given: Operands) -> Results:
        chunked = functools.partial(reference.resized_cross_entropy, self.resizing)
        return with_gradients(chunked, loss, given)

    def backward(self, loss: Loss, given: Operands, cotangents: Results, sizes: Sizes) -> Results:
        assert isinstance(loss, CrossEntropy)
        return cuda.resized_cross_entropy(self.resizing, loss, given, cotangents.get("loss"), sizes)

    def rows(self, loss: Loss, given: Operands) -> Results:
        """A pixel reads its neighbours' logits, so only the batch may be sharded."""
        return run(loss, self, given, independent=("row0",), sharded_reduction=None)
