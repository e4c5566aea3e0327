"""The calls of the losses' kernels. They see (outer, classes, inner), where the vmap axis is part
of outer.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, extension
from jax_ops._src.core.vmap import fold, vmap_size_of
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.options import RowOptions
from jax_ops._src.rows import kernels as row_kernels


class KernelCall:
    """Puts operands into the kernels' shapes. An operand that is not given is an empty array.

    Attributes:
      cotangents: By the names of the results. Only a backward pass has any.
      wanted: The names of the results to give.
    """

    def __init__(
        self, options: RowOptions, given: Operands, cotangents: Results, wanted: Collection[str]
    ) -> None:
        self.given, self.cotangents, self.wanted = given, cotangents, wanted
        self.vmap_size = vmap_size_of([*given.present.values(), *cotangents.values()])
        self.shape = row_kernels.three_axes(
            given.logits.shape, self.vmap_size, options.axis, options.axis + 1
        )
        self.rows, self.real = self.shape[::2], given.real
        self.absent = jnp.zeros(0, self.real)
        pair = [a for a in (given.logits, given.teacher_logits) if a is not None]
        self.dtype = checks.common_dtype(*pair, *[self.real] * (self.real == "float64"))
        narrows = options.narrow and self.dtype == "float32"
        self.gradient_dtype = jnp.dtype("bfloat16") if narrows else self.dtype
        self.overwrite = options.overwrite and not narrows

    def per_logit(self, array: jax.Array | None, dtype: Any = None) -> jax.Array:
        if array is None:
            return self.absent
        return fold(array, self.vmap_size, self.shape).astype(dtype or self.dtype)

    def per_row(self, array: jax.Array | None, dtype: Any = None) -> jax.Array:
        if array is None:
            return self.absent
        return fold(array, self.vmap_size, self.rows).astype(dtype or self.real)

    def per_vmap_index(self, array: jax.Array | None, dtype: Any = None) -> jax.Array:
        if array is None:
            return self.absent
        return (array if array.ndim == 2 else array[:, None]).astype(dtype or self.real)

    def scalars(self, *names: str) -> jax.Array:
        """A kernel's `Scalars`: the reciprocal of the temperature, then these operands.

        A cap is followed by its reciprocal. What is not given is 0. There is a set for each index
        of the vmap axis, or for each row if the rows have temperatures of their own.
        """
        temperature, zero = self.given.temperature, jnp.zeros(1, self.real)
        values = [zero + 1 if temperature is None else 1 / temperature]
        for name in names:
            value = getattr(self.given, name)
            values.append(zero if value is None else value)
            if name.endswith("softcap"):
                values.append(zero if value is None else 1 / value)
        if values[0].ndim > 1:
            rate, *others = values
            shared = (
                jnp.broadcast_to(v[:, None], (len(v), math.prod(rate.shape[1:]))) for v in others
            )
            values = [self.per_row(v).ravel() for v in (rate, *shared)]
        return jnp.stack([v.astype(self.real) for v in jnp.broadcast_arrays(*values)], 1)

    def run(
        self,
        handler: str,
        types: Mapping[str, tuple[Any, Any] | None],
        *operands: jax.Array,
        gradient: bool = True,
        **attributes: Any,
    ) -> Results:
        """Calls a handler that takes the logits first, and gives their gradient first.

        Args:
          types: The shape and dtype of each further result, or None to leave it out.
          gradient: Whether to ask for the gradient, if that is wanted.
        """
        logits, gradient = self.per_logit(self.given.logits), gradient and "d_logits" in self.wanted
        types = {"d_logits": (self.shape, self.gradient_dtype) if gradient else None, **types}
        timeout, scratch = row_kernels.plan(logits, 1 + (self.given.teacher_logits is not None))
        *results, _ = extension.call(
            handler,
            [*(jax.ShapeDtypeStruct(*own or ((0,), self.real)) for own in types.values()), scratch],
            logits,
            *operands,
            in_place=gradient and self.overwrite,
            timeout=timeout,
            **attributes,
        )
        return dict(zip(types, results, strict=True))
