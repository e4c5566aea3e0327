"""The divergences as losses over rows: their results, and how blocks of classes merge."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_ops._src.divergence import cuda, reference
from jax_ops._src.divergence.options import Options
from jax_ops._src.log_probs.op import Picks
from jax_ops._src.row_loss.blocks import Blocks
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.loss import Loss, Split
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.reference import weigh


def _as_block(given: Operands) -> Operands:
    counts = None if given.weights is None else (given.weights != 0).astype(given.real)
    return given._replace(weights=counts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KullbackLeibler(Options, Loss):
    """KL(teacher, student), or with `reverse` KL(student, teacher). The classes are last."""

    name = "divergence"

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("loss", "log_sum", "teacher_log_sum") if self.partial else ("loss",)

    @property
    def by_products(self) -> tuple[str, ...]:
        return ("row_max", "teacher_row_max") if self.partial else ()

    def reference(self, given: Operands) -> Results:
        return reference.kullback_leibler(self, given)

    def kernel(self, call: KernelCall) -> Results:
        return cuda.kullback_leibler(self, call)

    def merge(self, own: Results, temperature: Any, blocks: Blocks) -> Results:
        """KL(a, b) is the mean under `a` of the blocks' own, plus that between their shares."""
        (student, log_q), (teacher, log_p) = (
            blocks.normalise(own, temperature, side) for side in ("", "teacher_")
        )
        log_a, log_b = (log_q, log_p) if self.reverse else (log_p, log_q)
        infinite = own["loss"] == jnp.inf
        none = infinite | (log_a == -jnp.inf) | (log_b == -jnp.inf)
        gap = jnp.where(none, 0, own["loss"]) + (
            jnp.where(none, 0, log_a) - jnp.where(none, 0, log_b)
        )
        total = blocks.sum(jnp.exp(log_a) * gap)
        log_sums = student["log_sum"] + teacher["teacher_log_sum"]
        return (
            student | teacher | {"loss": reference.settled(total, blocks.any(infinite), log_sums)}
        )

    def of_blocks(self, given: Operands, split: Split) -> Results:
        total = split.merged(self, _as_block(given))["loss"]
        return {"loss": weigh(total, given.weights, False, False)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class JensenShannon(Options, Loss):
    """The classes are last. A block takes the `row_max` and `log_sum` of both whole rows, since the
    log of a mixture cannot be corrected for them afterwards.
    """

    name = "divergence"
    on_kernel = ("logits", "log_sum")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("loss",)

    @property
    def by_products(self) -> tuple[str, ...]:
        return ()

    def reference(self, given: Operands) -> Results:
        return reference.jensen_shannon(self, given)

    def kernel(self, call: KernelCall) -> Results:
        return cuda.jensen_shannon(self, call)

    def merge(self, own: Results, temperature: Any, blocks: Blocks) -> Results:
        return {"loss": blocks.sum(own["loss"])}

    def of_blocks(self, given: Operands, split: Split) -> Results:
        own = _as_block(given)
        picks = Picks(axis=self.axis, implementation=self.implementation, local=self.local)
        none = split.example.astype(jnp.int32)[..., None] - 1
        for side, alone in ("", own.student()), ("teacher_", own.teacher()):
            rows = split.merged(picks, alone._replace(indices=none))
            found = {
                f"{side}{name}": rows[name].astype(given.real) for name in ("row_max", "log_sum")
            }
            own = own._replace(**found)
        # Two gradients of the logits are added up, so neither can take their place.
        total = split.merged(dataclasses.replace(self, overwrite=False), own)["loss"]
        return {"loss": weigh(total, given.weights, False, False)}
