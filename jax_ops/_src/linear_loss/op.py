"""Logits that a matrix product makes, a chunk of rows or classes at a time.

The products are XLA's, and the loss picks its kernel or its reference for each chunk. The loops run
on each device's own rows, so the devices exchange a parameter's gradient once.

By rows, the float32 sum of the kernel's gradient is most of the scratch space. Chunks of classes do
without it, and keep about five numbers for each row and chunk, but take a fourth product. In the
benchmark's linear/llama3 the products are 92% of the time, so the fourth adds a third. With float32
logits each chunk also moves twice the bytes, which weighs most where `D` is small.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import partial_eval

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.op import Axes
from jax_ops._src.core.vmap import vmap_size_of
from jax_ops._src.linear_loss import chunks, narrow
from jax_ops._src.linear_loss.products import Products, finite
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.op import Sizes, Source, of_block, run
from jax_ops._src.row_loss.operands import CLASS, PRODUCT, Operands, Results, axes_of
from jax_ops._src.row_loss.stored import Stored

ROW = "row0"  # The one axis that all rows are joined into.
_FACTORS = (*PRODUCT, *(f"teacher_{name}" for name in PRODUCT))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Source):
    """
    Attributes:
      chunk: The most rows, or with `by_classes` classes, whose logits exist at once.
    """

    prefix = "linear_"
    composite = True
    parameters = PRODUCT

    products: Products
    chunk: int
    by_classes: bool

    def classes(self, loss: Loss, given: Operands) -> int:
        return given.kernel.shape[not self.products.transposed]

    def example(self, loss: Loss, given: Operands) -> jax.Array:
        return sharding.zeros_without(given.hidden, loss.axis, given.real)

    def unmasked(self, loss: Loss, given: Operands) -> jax.Array:
        """Of the factors, only the bias can mask a class."""
        bias = jnp.zeros(self.classes(loss, given)) if given.bias is None else given.bias
        alone = Operands(logits=bias, limit=given.limit)
        count = Stored().unmasked(dataclasses.replace(loss, axis=0), alone)
        return self.example(loss, given) + count.astype(given.real)

    def gradient_dtype(self, name: str, given: Operands) -> np.dtype:
        """What is summed over chunks is summed in at least float32."""
        summed = self._chunked not in axes_of(name, given, 0, self.products.transposed)
        if summed or name == "bias":
            return checks.compute_dtype(
                *(a for a in (given.hidden, given.kernel, given.bias) if a is not None)
            )
        return checks.common_dtype(given.hidden, given.kernel)

    def underflows(self, given: Operands) -> bool:
        return np.dtype("float16") in (
            checks.common_dtype(given.hidden, given.kernel),
            self.products.logits_dtype,
        )

    def axes(self, name: str, loss: Loss, given: Operands) -> Axes:
        return axes_of(name, given, loss.axis, self.products.transposed)

    def block_count(self, loss: Loss, given: Operands) -> int | None:
        if not self.by_classes:
            return None
        classes = self.classes(loss, given)
        return chunks.chunk_count(classes, chunks.chunk_size(classes, self.chunk))

    def reference(self, loss: Loss, given: Operands) -> Results:
        def step(inner: Loss, own: Operands, _: Results, first: Any) -> Results:
            plain = self._with_logits(own)
            if not loss.gradients:
                return self._of_logits(inner, plain, first)
            narrows = _narrows(own, plain, loss.gradients)
            inner = dataclasses.replace(inner, gradients=("logits",), narrow=narrows)
            results = self._of_logits(inner, plain, first)
            d_logits = results.pop("d_logits")
            return results | self._pulled_back(loss.gradients, own, finite(own.hidden), d_logits)

        return self._sweep(step, loss, given, {}, listed=self.by_classes)

    def forward(self, loss: Loss, given: Operands, sizes: Sizes) -> Results:
        return _along_vmap_axis(lambda given, _: self.reference(loss, given), given, {}, sizes)

    def backward(self, loss: Loss, given: Operands, cotangents: Results, sizes: Sizes) -> Results:
        """Makes each chunk's logits again."""
        wanted = [name.removeprefix("d_") for name in sizes]
        factors = [name for name in wanted if name in PRODUCT]
        varied = ["logits"] * bool(factors) + [name for name in wanted if name not in _FACTORS]

        def step(
            whole: Any, inner: Loss, own: Operands, cotangents: Results, first: Any
        ) -> Results:
            plain = self._with_logits(own)
            if plain.logits.dtype == "float16":  # Their gradient would underflow in that dtype.
                plain = plain._replace(logits=plain.logits.astype("float32"))

            def outputs(arrays: dict[str, jax.Array]) -> Results:
                results = self._of_logits(inner, plain._replace(**arrays), first)
                return {name: results[name] for name in loss.outputs}

            if varied == ["logits"] and _narrows(own, plain, factors):
                block = plain.from_class(first) if self.by_classes else plain
                found = {"logits": narrow.logits_gradient(inner, block, cotangents)}
            else:
                at = {name: getattr(plain, name) for name in varied}
                found = _only_gradients(outputs, at, cotangents)
            cleaned = finite(own.hidden) if whole is None else whole
            gradients = self._pulled_back(factors, own, cleaned, found.pop("logits", None))
            return gradients | {f"d_{name}": gradient for name, gradient in found.items()}

        def pullback(given: Operands, cotangents: Results) -> Results:
            whole = None
            if self.by_classes:  # Every chunk has all rows, so they are cleaned once.
                *examples, depth = given.hidden.shape
                whole = finite(given.hidden).reshape(math.prod(examples), depth)
            return self._sweep(functools.partial(step, whole), loss, given, cotangents)

        gradients = _along_vmap_axis(pullback, given, cotangents, sizes)
        return {f"d_{n}": gradients[f"d_{n}"].astype(getattr(given, n).dtype) for n in wanted}

    @property
    def _chunked(self) -> str:
        return CLASS if self.by_classes else ROW

    def _with_logits(self, own: Operands) -> Operands:
        made = {"logits": self.products.logits(own.hidden, own.kernel, own.bias)}
        if own.teacher_hidden is not None:
            factors = own.teacher_hidden, own.teacher_kernel, own.teacher_bias
            made["teacher_logits"] = self.products.logits(*factors)
        return own._replace(**dict.fromkeys(_FACTORS), **made)

    def _of_logits(self, loss: Loss, own: Operands, first: Any) -> Results:
        function = functools.partial(run, loss, Stored())
        return of_block(function, own, first) if self.by_classes else function(own)

    def _pulled_back(self, names: Any, own: Operands, cleaned: jax.Array, d_logits: Any) -> Results:
        dtypes = {name: self.gradient_dtype(name, own) for name in names}
        return self.products.gradients(cleaned, own.kernel, d_logits, dtypes)

    def _aligned(self, loss: Loss, own: Operands, rows: Any) -> Operands:
        """With masked classes added, up to a number that suits products on chunks of `rows`."""
        classes = self.classes(loss, own)
        if not (extra := chunks.added_classes(classes, rows * own.hidden.shape[-1])):
            return own
        changes = {
            "limit": jnp.minimum(classes if own.limit is None else own.limit, jnp.int32(classes))
        }
        for name, array in own.present.items():
            if CLASS in (axes := self.axes(name, loss, own)):
                changes[name] = jnp.pad(array, [(0, extra * (axis == CLASS)) for axis in axes])
            elif name in ("labels", "indices"):  # One out of range must stay so.
                added = (array >= classes) & ~jnp.asarray(loss.left_out(own, classes)[0])
                changes[name] = jnp.where(added, checks.INT32_MAX, array)
        return own._replace(**changes)

    def _sweep(
        self,
        step: Callable[[Loss, Operands, Results, Any], Results],
        loss: Loss,
        given: Operands,
        cotangents: Results,
        listed: bool = False,
    ) -> Results:
        """Runs `step(loss of a chunk, its operands, its cotangents, its start)` over the chunks."""
        examples = given.hidden.shape[:-1]
        rank, rows = len(examples), math.prod(examples)
        inner = dataclasses.replace(loss, axis=1, local=True, overwrite=True)
        joined = given._replace(hidden=given.hidden.reshape(rows, given.hidden.shape[-1]))

        def has_rows(name: str) -> bool:
            return ROW in self.axes(name, inner, joined)

        def flat(name: str, array: jax.Array) -> jax.Array:
            return array.reshape((rows, *array.shape[rank:])) if has_rows(name) else array

        own = Operands(**{name: flat(name, array) for name, array in given.present.items()})
        cotangents = {name: flat(name, array) for name, array in cotangents.items()}
        classes = self.classes(loss, given)
        length = classes if self.by_classes else rows
        size = chunks.chunk_size(length, self.chunk)
        own = own if self.by_classes else self._aligned(inner, own, size)

        def axis_of(name: str) -> int | None:
            axes = self.axes(name, inner, own)
            return axes.index(self._chunked) if self._chunked in axes else None

        def of_chunk(arrays: chunks.Named, start: Any) -> Results:
            def cut(cotangent: jax.Array) -> jax.Array:
                if self.by_classes:
                    return lax.dynamic_index_in_dim(cotangent, start // size, -1, keepdims=False)
                return lax.dynamic_slice_in_dim(cotangent, start, arrays["hidden"].shape[0])

            return step(inner, Operands(**arrays), jax.tree.map(cut, cotangents), start)

        def restored(name: str, array: jax.Array) -> jax.Array:
            if CLASS in (axes := self.axes(name, inner, own)):
                return lax.slice_in_dim(array, 0, classes, axis=axes.index(CLASS))
            return array.reshape((*examples, *array.shape[1:])) if has_rows(name) else array

        results = chunks.sweep(of_chunk, own.present, axis_of, length, size, listed)
        return {name: restored(name, array) for name, array in results.items()}


def _narrows(own: Operands, plain: Operands, wanted: Collection[str]) -> bool:
    """Whether all that reads the logits' gradient would first round it to bfloat16."""
    product = checks.common_dtype(own.hidden, own.kernel)
    return product == "bfloat16" and plain.logits.dtype == "float32" and "bias" not in wanted


def _only_gradients(function: Callable[[Results], Results], at: Results, of: Results) -> Results:
    """`jax.vjp`'s pullback, without the forward call. JAX prunes nothing in an op's lowering."""
    traced, like = jax.make_jaxpr(lambda: jax.vjp(function, at)[1](of)[0], return_shape=True)()
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(like), instantiate=True)
    return jax.tree.unflatten(jax.tree.structure(like), jax.core.eval_jaxpr(pruned, traced.consts))


def _along_vmap_axis(
    function: Callable[[Operands, Results], Results],
    given: Operands,
    cotangents: Results,
    sizes: Sizes,
) -> Results:
    """`function` under the contract of a kernel, whose arrays have a leading vmap axis."""
    args = given, cotangents
    squeezed = jax.tree.map(lambda array: array[0] if array.shape[0] == 1 else array, args)
    if vmap_size_of(jax.tree.leaves(args)) == 1:
        return jax.tree.map(lambda array: array[None], function(*squeezed))
    in_axes = jax.tree.map(lambda array: None if array.shape[0] == 1 else 0, args)
    results = jax.vmap(function, in_axes)(*squeezed)
    return {n: a.sum(0, keepdims=True) if sizes[n] == 1 else a for n, a in results.items()}
