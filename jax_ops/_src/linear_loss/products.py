"""The matrix products that make a chunk's logits, and take their gradient back."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks


@dataclasses.dataclass(frozen=True)
class Products:
    """
    Attributes:
      transposed: Whether a kernel is (classes, depth).
      logits_dtype: What the logits are rounded to, unless it is None or the factors are wider.
    """

    transposed: bool
    precision: Any
    logits_dtype: np.dtype | None

    def _product(
        self, spec: str, a: jax.Array, b: jax.Array, operands: Any, result: Any
    ) -> jax.Array:
        """An `einsum` over rows, depth and classes, in which K is the kernel's two axes."""
        summed = checks.common_dtype(operands, result)
        return jnp.einsum(
            spec.replace("K", "cd" if self.transposed else "dc"),
            a.astype(operands),
            b.astype(operands),
            precision=self.precision,
            preferred_element_type=summed,
        ).astype(result)

    def dtype(self, hidden: jax.Array, kernel: jax.Array) -> np.dtype:
        """That of the logits, before a bias."""
        own, asked = checks.common_dtype(hidden, kernel), self.logits_dtype
        return own if asked is None or asked.itemsize < own.itemsize else asked

    def _unguarded(self, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        operands, result = checks.common_dtype(hidden, kernel), self.dtype(hidden, kernel)
        logits = self._product("rd,K->rc", hidden, kernel, operands, result)
        if bias is None:
            return logits
        dtype = checks.common_dtype(logits, bias)
        return logits.astype(dtype) + bias.astype(dtype)[None]

    def logits(self, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        return _logits(self, hidden, kernel, bias)

    def _gain(self, d_logits: jax.Array) -> jax.Array:
        """The factor that lifts the largest finite element to the top of float16's range.

        Without it most of a mean's gradient would underflow, unless the loss were scaled.
        """
        sums_in_half = getattr(self.precision, "accumulation_type", None) == np.float16
        largest = jnp.abs(finite(lax.stop_gradient(d_logits))).max(initial=2.0**-100)
        return (1 if sums_in_half else 2**15) / largest

    def gradients(
        self, hidden: jax.Array, kernel: jax.Array, d_logits: jax.Array, dtypes: Mapping[str, Any]
    ) -> dict[str, jax.Array]:
        """Those of the factors that `dtypes` names, given `finite(hidden)`."""
        operands, found = checks.common_dtype(hidden, kernel), {}
        gain = self._gain(d_logits) if operands == "float16" and dtypes.keys() - {"bias"} else None
        factor = d_logits if gain is None else d_logits * gain

        def product(spec: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
            if gain is None:
                return self._product(spec, a, b, operands, dtype)
            return (self._product(spec, a, b, operands, gain.dtype) / gain).astype(dtype)

        if "hidden" in dtypes:
            found["d_hidden"] = product("rc,K->rd", factor, kernel, dtypes["hidden"])
        if "kernel" in dtypes:
            found["d_kernel"] = product("rd,rc->K", hidden, factor, dtypes["kernel"])
        if "bias" in dtypes:
            found["d_bias"] = d_logits.sum(0, dtypes["bias"])
        return found


def finite(hidden: jax.Array) -> jax.Array:
    """`hidden` for the kernel's gradient, which a NaN in a row that does not count must not reach.

    A row that counts still spoils it, through the gradient of its logits.
    """
    return jnp.where(jnp.isfinite(hidden), hidden, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logits(products: Products, hidden: jax.Array, kernel: jax.Array, bias: Any) -> jax.Array:
    return products._unguarded(hidden, kernel, bias)


@_logits.defjvp
def _logits_jvp(products: Products, args: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (hidden, kernel, _), (d_hidden, d_kernel, d_bias) = args, tangents
    change = products._unguarded(finite(hidden), d_kernel, d_bias)
    return _logits(products, *args), change + products._unguarded(d_hidden, kernel, None).astype(
        change.dtype
    )
