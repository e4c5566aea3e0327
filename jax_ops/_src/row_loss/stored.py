"""Logits that lie in memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import sharding
from jax_ops._src.core.vmap import unfold
from jax_ops._src.row_loss import reference
from jax_ops._src.row_loss.cuda import KernelCall
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.op import Sizes, Source, with_gradients
from jax_ops._src.row_loss.operands import Operands, Results


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored(Source):
    composite = False
    parameters = ("logits",)

    def classes(self, loss: Loss, given: Operands) -> int:
        return given.logits.shape[loss.axis]

    def example(self, loss: Loss, given: Operands) -> jax.Array:
        return sharding.zeros_without(given.logits, loss.axis, given.real)

    def unmasked(self, loss: Loss, given: Operands) -> jax.Array:
        x = reference.masked(given.logits, given, loss.axis)
        return jnp.sum(x != -jnp.inf, loss.axis, given.real)

    def gradient_dtype(self, name: str, given: Operands) -> Any:
        return given.logits.dtype

    def underflows(self, given: Operands) -> bool:
        return given.logits.dtype == "float16"

    def reference(self, loss: Loss, given: Operands) -> Results:
        results = with_gradients(type(loss).reference, loss, given)
        if loss.narrow:
            results["d_logits"] = results["d_logits"].astype("bfloat16")
        return results

    def forward(self, loss: Loss, given: Operands, sizes: Sizes) -> Results:
        return self.backward(loss, given, {}, sizes)

    def backward(self, loss: Loss, given: Operands, cotangents: Results, sizes: Sizes) -> Results:
        call = KernelCall(loss, given, cotangents, sizes)
        results, logits = loss.kernel(call), given.logits
        rows = (call.vmap_size, *logits.shape[1 : loss.axis + 1], *logits.shape[loss.axis + 2 :])

        def shaped(name: str, array: jax.Array) -> jax.Array:
            if name == "d_logits" and loss.narrow:
                return array.reshape(call.vmap_size, *logits.shape[1:]).astype("bfloat16")
            if name.startswith("d_"):
                return unfold(array, call.vmap_size, sizes[name], getattr(given, name[2:]))
            picks = given.indices.shape[-1:] if name in ("log_probs", "owned") else ()
            return array.reshape((*rows, *picks))

        return {name: shaped(name, results[name]) for name in sizes}
