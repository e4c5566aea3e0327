"""The arrays that cross entropy takes and gives, and what its labels mean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks

if TYPE_CHECKING:
    from jax_ops._src.cross_entropy.op import Options


class Operands(NamedTuple):
    """The arrays of cross entropy. An op takes those that are not None."""

    logits: jax.Array
    labels: jax.Array
    weights: jax.Array | None = None  # One for each row.
    class_weights: jax.Array | None = None
    limit: jax.Array | None = None  # Classes from this one on are masked.
    unmasked: jax.Array | None = None  # For a shard: each row's unmasked classes in all shards.
    scale: jax.Array | None = None  # Asks for the gradient of `scale * sum(loss)` as a last result.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, array in self._asdict().items() if array is not None)

    @property
    def arrays(self) -> tuple[jax.Array, ...]:
        return tuple(array for array in self if array is not None)

    @property
    def indexed(self) -> bool:
        return jnp.issubdtype(self.labels.dtype, jnp.integer)

    @property
    def real(self) -> np.dtype:
        return checks.compute_dtype(*self.arrays)


STATS = ("loss", "log_sum", "target_sum", "row_max", "prediction")


def classify_labels(options: Options, labels: jax.Array, classes: int) -> tuple[Any, Any]:
    """Which rows are ignored, and which have a label out of range. Either may be a plain False."""
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        return False, False
    ignored = False if options.ignore_index is None else labels == options.ignore_index
    return ignored, ((labels < 0) | (labels >= classes)) & jnp.logical_not(ignored)
