"""Log-probabilities as a loss over rows: its results, and how blocks of classes merge."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.log_probs import cuda, reference
from jax_ops._src.row_loss.blocks import Blocks
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.loss import Loss, Split
from jax_ops._src.row_loss.operands import Operands, Results


@dataclasses.dataclass(frozen=True, kw_only=True)
class Picks(Loss):
    """The classes are last. A pick is `owned`, with the value 1, if it is one of them. Otherwise
    its entry in `log_probs` is 0. Weights are always those of a block.
    """

    name = "log_probs"

    @property
    def outputs(self) -> tuple[str, ...]:
        return "entropy", "log_sum", "log_probs"

    @property
    def by_products(self) -> tuple[str, ...]:
        return "row_max", "owned"

    def reference(self, given: Operands) -> Results:
        return reference.log_probs(given)

    def kernel(self, call: KernelCall) -> Results:
        return cuda.log_probs(call)

    def merge(self, own: Results, temperature: Any, blocks: Blocks) -> Results:
        merged, log_share = blocks.normalise(own, temperature)
        surprise = jnp.where(log_share == -jnp.inf, 0, -log_share)
        merged["entropy"] = blocks.sum(jnp.exp(log_share) * (own["entropy"] + surprise))
        moves = (own["owned"] != 0) & (own["log_probs"] != -jnp.inf)
        shifted = own["log_probs"] + jnp.where(moves, log_share[..., None, :], 0)
        # A masked pick is a constant, except that a NaN anywhere in its row reaches it.
        owned, log_sum = blocks.sum(own["owned"]), merged["log_sum"][..., None]
        spoilt = checks.nan_or_zero((owned != 0) & jnp.isnan(log_sum), log_sum.dtype)
        return merged | {"log_probs": blocks.sum(shifted) + spoilt, "owned": owned}

    def of_blocks(self, given: Operands, split: Split) -> Results:
        return split.merged(self, given)
