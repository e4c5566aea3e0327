"""Cross entropy as a loss over rows: its results, and how blocks of classes merge."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.cross_entropy import cuda, reference
from jax_ops._src.cross_entropy.options import Options
from jax_ops._src.row_loss.blocks import Blocks
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.loss import Loss, Split
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.reference import guarded, weigh


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(Options, Loss):
    """Besides `loss` a row may have `target_sum`, the sum of the weighted targets of its unmasked
    classes, and `prediction` and `best`, its first largest class and that logit before the cap.
    """

    name = "cross_entropy"

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("loss", "log_sum", "target_sum") if self.partial else ("loss",)

    @property
    def by_products(self) -> tuple[str, ...]:
        if self.partial:
            return ("row_max", "prediction", "best") if self.predicts else ("row_max",)
        return ("row_max", "log_sum", "prediction") if self.predicts else ()

    def reference(self, given: Operands) -> Results:
        return reference.cross_entropy(self, given)

    def kernel(self, call: KernelCall) -> Results:
        return cuda.cross_entropy(self, call)

    def merge(self, own: Results, temperature: Any, blocks: Blocks) -> Results:
        merged, log_share = blocks.normalise(own, temperature)
        # A block measured its classes from its own logsumexp. The whole row's is this much higher.
        targets = own["target_sum"]
        rise = jnp.where((targets == 0) & (log_share == -jnp.inf), 0, -log_share)
        merged |= {
            "loss": blocks.sum(own["loss"] + targets * rise),
            "target_sum": blocks.sum(targets),
        }
        if self.predicts:
            best, spoilt = own["best"], blocks.any(jnp.isnan(own["best"]))
            most = blocks.max(best)
            wins = jnp.where(spoilt[..., None], jnp.isnan(best), best == most[..., None])
            merged["prediction"] = blocks.min(jnp.where(wins, own["prediction"], checks.INT32_MAX))
            merged["best"] = checks.nan_where(spoilt, most)
        return merged

    def of_blocks(self, given: Operands, split: Split) -> Results:
        ignored, bad = self.left_out(given, split.classes)
        no_gradient = ignored | bad | (given.weights is not None and given.weights == 0)
        counts = None if no_gradient is False else jnp.where(no_gradient, 0, 1).astype(given.real)
        own = given._replace(weights=counts, z_loss=None)
        if given.label_smoothing is not None:
            own = own._replace(unmasked=split.unmasked())
        # `best` is read from the logits, and nothing makes the backward pass wait for that.
        loss = dataclasses.replace(self, overwrite=False) if self.predicts else self
        merged = split.merged(loss, own)
        rows = guarded(
            lambda frozen: reference.with_z(merged, given, frozen), given.weights, ignored | bad
        )
        return rows | {"loss": weigh(rows["loss"], given.weights, ignored, bad)}
