"""Computes the tail of a loss: its masks, weights, sums and factors."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Layout
from jax_ops._src.rewrite.graph import Node
from jax_ops._src.rewrite.rules.losses import Tail
from jax_ops._src.rewrite.term import Term, Values


class Weighting:
    """Both methods give the root's array, for examples in the layout `examples`."""

    def __init__(
        self, root: Term, subject: Node, tail: Tail, examples: Layout, values: Values
    ) -> None:
        self.root, self.summed, self.examples = root, tail.summed, examples
        self.dtype = checks.compute_dtype(subject.aval)
        self.masks = [term.read(values, *examples) == side for term, side in tail.masks]
        self.scale: Any = tail.number
        self.factors = []
        for terms, power in (tail.factors, 1), (tail.divisors, -1):
            for term in terms:
                array = term.read(values, *(examples if term.axes else ())).astype(self.dtype)
                if term.axes:
                    self.factors.append(array**power)
                else:
                    self.scale = self.scale * array**power

    def _weighted(self, each: jax.Array) -> jax.Array:
        for mask in self.masks:
            each = jnp.where(mask, each, 0)
        return math.prod(self.factors, start=each)

    def _summed(self, each: jax.Array) -> jax.Array:
        order, summed = axes.flat(*self.examples), axes.flat(self.summed)
        each = each.reshape([axis.size for axis in order])
        total = each.sum([place for place, axis in enumerate(order) if axis in summed])
        return self.root.placed(total, [axes.without(order, summed)])

    def outside(self, each: jax.Array) -> jax.Array:
        """From each example's loss."""
        return self._summed(self._weighted(each)) * self.scale

    def inside(self, op: Callable[..., jax.Array], counted: jax.Array | None = None) -> jax.Array:
        """From an op that takes the weights and the scale, and so needs no pass for them."""
        scale, spoilt = self.scale, None
        weights: Any = jnp.ones([axes.size(group) for group in self.examples], self.dtype)
        if isinstance(scale, jax.Array) and self.masks:
            # A mean over no example divides by 0. Those that a mask selects away still get zeros.
            spoilt = ~jnp.isfinite(scale)
            weights, scale = weights * jnp.where(spoilt, scale, 1), jnp.where(spoilt, 1, scale)
        weights = self._weighted(weights) if self.masks or self.factors else None
        if counted is not None:
            weights = jnp.where(counted, self.dtype.type(1) if weights is None else weights, 0)
        if self.root.axes:
            result = self._summed(op(weights=weights, scale=scale, reduction="none"))
        else:
            result = self.root.placed(op(weights=weights, scale=scale, reduction="sum"), [])
        if spoilt is None:
            return result
        # Added, since a selection would hide from XLA that the loss's cotangent is 1.
        return result + jnp.where(spoilt & (result == 0), jnp.nan, jnp.zeros_like(result))
