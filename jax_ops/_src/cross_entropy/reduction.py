"""Sums and means of rows' losses."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import sharding
from jax_ops._src.cross_entropy import reference
from jax_ops._src.cross_entropy.operands import classify_labels

if TYPE_CHECKING:
    from jax_ops._src.cross_entropy.op import Settings


class CrossEntropyStats(NamedTuple):
    """By-products of cross entropy. They have no gradient."""

    logsumexp: jax.Array
    """Of each example's logits."""
    prediction: jax.Array
    """Each example's first largest class."""
    total_weight: jax.Array
    """The divisor of the mean."""


@dataclasses.dataclass(frozen=True)
class Reduction:
    """What labels and weights say about the total, before any logit is read."""

    settings: Settings
    total_weight: jax.Array
    bad: Any  # Which rows count and have a label out of range, or False.

    @classmethod
    def of(
        cls,
        settings: Settings,
        labels: jax.Array,
        weights: jax.Array | None,
        class_weights: jax.Array | None,
        classes: int,
        real: np.dtype,
    ) -> Reduction:
        """`labels` has one entry for each row: an index, or else a float that is not read."""
        names = settings.axis_name
        first = 0 if names is None else lax.axis_index(names) * classes
        ignored, bad = classify_labels(settings.options, labels, all_classes(settings, classes))
        shares = jnp.ones_like(labels, real) if weights is None else weights.astype(real)
        if class_weights is not None and jnp.issubdtype(labels.dtype, jnp.integer):
            index = jnp.maximum(labels, -1) - first
            table = sharding.like(class_weights.astype(real), None)
            # `checkify` reports an index out of range, even one that is to be filled.
            inside = jnp.clip(index, 0, classes - 1)
            looked_up = table.at[inside].get(out_sharding=sharding.of(index))
            looked_up = jnp.where(inside == index, looked_up, 0)
            shares *= looked_up if names is None else lax.psum(looked_up, names)
        total = jnp.where(ignored, 0, shares).sum()
        return cls(settings, total, bad if weights is None else bad & (weights != 0))

    @property
    def scale(self) -> jax.Array:
        if self.settings.reduction != "mean":
            return jnp.ones_like(self.total_weight)
        empty = self.total_weight == 0
        return jnp.where(empty, 0, 1 / jnp.where(empty, 1, self.total_weight))

    def finish(self, total: jax.Array | None, rows: dict[str, jax.Array]) -> Any:
        """The result of `cross_entropy`, given `scaled_sum` of the rows if they are summed."""
        loss = rows["loss"]
        if total is not None:
            loss = total + reference.nan_where(jnp.any(self.bad), total.dtype)
        if "prediction" not in rows:
            return self._replicated(loss)
        stats = rows["row_max"] + rows["log_sum"], rows["prediction"], self.total_weight
        return jax.tree.map(self._replicated, (loss, CrossEntropyStats(*lax.stop_gradient(stats))))

    def _replicated(self, result: jax.Array) -> jax.Array:
        """Shows in the type that all shards of the classes hold the same result.

        One that varies by its type counts once for each device in a gradient.
        """
        varying = jax.typeof(result).mat.varying
        names = tuple(name for name in jax.tree.leaves(self.settings.axis_name) if name in varying)
        if not names:
            return result
        return lax.psum(jnp.where(lax.axis_index(names) == 0, result, 0), names)


def all_classes(settings: Settings, classes: int) -> int:
    """The classes on all devices, given those on this one."""
    return classes if settings.axis_name is None else classes * lax.psum(1, settings.axis_name)


def scaled_sum(losses: jax.Array, bad: Any, scale: jax.Array) -> jax.Array:
    """Leaves out the NaN of a bad label, which would reach every weight through the divisor."""
    return jnp.where(scale == 0, 0, jnp.where(bad, 0, losses).sum()) * scale
