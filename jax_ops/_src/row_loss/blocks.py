"""Rows whose classes come in blocks: a device's shard, or a chunk of a fused product.

A block's results are those of a softmax over its classes alone. They lie along a last axis, and
across the devices of the mesh axes `names`. Merged, they are those of one larger block.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.row_loss.operands import Results
from jax_ops._src.rows.logsumexp import tempered


@dataclasses.dataclass(frozen=True)
class Blocks:
    names: tuple

    def sum(self, own: jax.Array) -> jax.Array:
        return lax.psum(own.sum(-1), self.names) if self.names else own.sum(-1)

    def max(self, own: jax.Array) -> jax.Array:
        most = lax.stop_gradient(own).max(-1)
        return lax.pmax(most, self.names) if self.names else most

    def min(self, own: jax.Array) -> jax.Array:
        """Not `-max(-own)`, which on a GPU has been compiled to give integers the wrong sign."""
        least = own.min(-1)
        return lax.pmin(least, self.names) if self.names else least

    def any(self, own: jax.Array) -> jax.Array:
        return self.max(own.astype(jnp.int32)) > 0

    def normalise(
        self, own: Results, temperature: Any, side: str = ""
    ) -> tuple[Results, jax.Array]:
        """The merged `row_max` and `log_sum`, and the log of each block's share of the probability.

        Args:
          temperature: None, or it broadcasts against the blocks' results.
          side: What the two names start with.
        """
        own_max, own_log_sum = lax.stop_gradient(own[f"{side}row_max"]), own[f"{side}log_sum"]
        row_max, empty = self.max(own_max), own_max == -jnp.inf
        # The block's logsumexp, less the row's maximum.
        below = tempered(own_max - jnp.where(empty, 0, row_max[..., None]), temperature)
        above = jnp.where(empty & ~jnp.isnan(own_log_sum), -jnp.inf, below + own_log_sum)
        # The largest class's 1 stays out of the sum, where it would round the small terms away.
        leads = (own_max == row_max[..., None]) & ~empty
        rest = self.sum(jnp.where(leads, jnp.expm1(above), jnp.exp(above)))
        log_sum = jnp.log1p(rest + jnp.maximum(self.sum(leads.astype(rest.dtype)) - 1, 0))
        return {f"{side}row_max": row_max, f"{side}log_sum": log_sum}, above - log_sum[..., None]


def padded(merged: Results, count: int) -> Results:
    """One block's results, followed by those of empty blocks, `count` in all."""

    def pad(name: str, array: jax.Array) -> jax.Array:
        empty = -jnp.inf if name.endswith(("row_max", "best")) else 0
        widths = [(0, 0)] * array.ndim + [(0, count - 1)]
        return jnp.pad(array[..., None], widths, constant_values=empty)

    return {name: pad(name, array) for name, array in merged.items()}
