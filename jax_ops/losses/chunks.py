"""One device's share of `linear_cross_entropy`, a chunk of rows at a time."""

import dataclasses
import functools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._core import checks
from jax_ops._core.op import Mask
from jax_ops.losses import entropy, lowering, totals
from jax_ops.losses.options import Operands, Request
from jax_ops.losses.products import Product


class Inputs(NamedTuple):
    hidden: Any
    kernel: Any
    bias: Any
    labels: Any
    weights: Any
    class_weights: Any
    scale: Any = None


@dataclasses.dataclass(frozen=True)
class Plan:
    request: Request
    transposed: bool
    precision: Any
    chunk: int
    dtype: np.dtype  # That of `hidden @ kernel`.

    def product(self, spec: str, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
        """An `einsum` over rows, depth and classes, in which K is the kernel's two axes."""
        left, right, out = re.split(",|->", spec.replace("K", "cd" if self.transposed else "dc"))
        result = self.dtype if dtype is None else dtype
        return Product(left, right, out, self.dtype, result, self.precision)(a, b)


class _Chunks:
    """Deals rows out in turn, so that each chunk is sharded as evenly as the rows are."""

    def __init__(self, plan: Plan, given: Inputs) -> None:
        self.shape = given.labels.shape
        self.rows = rows = math.prod(self.shape)
        fewest = (rows + plan.chunk - 1) // plan.chunk
        self.count: Any = jax.core.max_dim(fewest, 1)
        if isinstance(rows, int):  # A few more chunks may avoid padding, and split evenly.
            nearby = range(self.count, 2 * self.count)
            self.count = max(nearby, key=lambda n: math.gcd(rows // n, 8) if rows % n == 0 else 0)
        self.size = (rows + self.count - 1) // self.count

    def split(self, array: jax.Array) -> jax.Array:
        inner = array.shape[len(self.shape) :]
        padding = [(0, self.size * self.count - self.rows)] + [(0, 0)] * len(inner)
        padded = jnp.pad(array.reshape(self.rows, *inner), padding)
        return padded.reshape(self.size, self.count, *inner).swapaxes(0, 1)

    def join(self, array: jax.Array) -> jax.Array:
        inner = array.shape[2:]
        flat = array.swapaxes(0, 1).reshape(self.size * self.count, *inner)
        return flat[: self.rows].reshape((*self.shape, *inner))

    def inputs(self, given: Inputs) -> tuple[jax.Array, ...]:
        """Hidden states, labels and weights. Padding has weight 0."""
        weights = jnp.ones_like(given.labels, "float32") if given.weights is None else given.weights
        return tuple(map(self.split, (given.hidden, given.labels, weights)))


def _judge(plan: Plan, given: Inputs, labels: jax.Array) -> tuple[Any, Any]:
    classes = totals.all_classes(plan.request, given.kernel.shape[not plan.transposed])
    return lowering.judge(plan.request.loss, labels, classes)


def _cleaned(
    plan: Plan, given: Inputs, hidden: jax.Array, labels: jax.Array, weights: jax.Array
) -> jax.Array:
    """`hidden` for the kernel's gradient: finite in the rows whose logits have gradient 0."""
    ignored, bad = _judge(plan, given, labels)
    dead = ignored | bad | (weights == 0)
    return jnp.where(dead[:, None] & ~jnp.isfinite(hidden), 0, hidden)


def _rows(
    plan: Plan,
    given: Inputs,
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    scale: Any = None,
) -> dict[str, jax.Array]:
    limit = entropy.limit_of(plan.request, logits.shape[1])
    operands = Operands(logits, labels, weights, given.class_weights, limit, scale=scale)
    return entropy.of_rows(plan.request, operands)


def _logits(plan: Plan, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = plan.product("rd,K->rc", hidden, kernel)
    if bias is None:
        return logits
    dtype = checks.common_dtype(logits, bias)
    return logits.astype(dtype) + bias.astype(dtype)[None]


def _summary(plan: Plan, given: Inputs, chunks: _Chunks, results: dict[str, jax.Array]) -> tuple:
    results = jax.tree.map(chunks.join, results)
    _, bad = _judge(plan, given, given.labels)
    return totals.scaled_sum(results["loss"], bad, given.scale), results


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(checks.compute_dtype(array))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded_logits(
    plan: Plan, hidden: jax.Array, cleaned: jax.Array, parameters: tuple, _: tuple
) -> jax.Array:
    """The logits. Parameters' tangents arrive on wide copies, which `scan` then sums in float32."""
    return _logits(plan, hidden, *parameters)


def _guarded_logits_jvp(plan: Plan, args: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (_, cleaned, (kernel, _), _), (d_hidden, _, _, (d_kernel, d_bias)) = args, tangents
    logits = _guarded_logits(plan, *args)
    change = _logits(plan, d_hidden, kernel, None) + _logits(plan, cleaned, d_kernel, None)
    if d_bias is not None:
        real = checks.compute_dtype(logits)
        change = change.astype(real) + d_bias.astype(real)[None]
    return logits, change.astype(logits.dtype)


_guarded_logits.defjvp(_guarded_logits_jvp)


def value(plan: Plan, given: Inputs) -> tuple:
    """Its backward pass makes each chunk's logits again."""
    chunks, parameters = _Chunks(plan, given), (given.kernel, given.bias)
    wide = jax.tree.map(_wide, parameters)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(inputs: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        hidden, labels, weights = inputs
        cleaned = _cleaned(plan, given, *inputs)
        logits = _guarded_logits(plan, hidden, cleaned, parameters, wide)
        return _rows(plan, given, logits, labels, weights)

    return _summary(plan, given, chunks, lax.map(step, chunks.inputs(given)))


def value_and_gradients(plan: Plan, wanted: Mask, given: Inputs) -> tuple:
    """Three products for each chunk, as many as with the whole logits."""
    chunks, parameters = _Chunks(plan, given), (given.kernel, given.bias)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: tuple, inputs: tuple[jax.Array, ...]) -> tuple:
        (d_kernel, d_bias), (hidden, labels, weights) = sums, inputs
        cleaned = _cleaned(plan, given, *inputs)
        logits = _guarded_logits(plan, hidden, cleaned, parameters, parameters)
        results = _rows(plan, given, logits, labels, weights, scale=given.scale)
        gradient = results.pop("gradient")
        if d_bias is not None:
            d_bias += gradient.sum(0, d_bias.dtype)
        gradient = gradient.astype(plan.dtype)
        if d_kernel is not None:
            share = plan.product("rd,rc->K", cleaned, gradient, checks.compute_dtype(gradient))
            d_kernel += share.astype(d_kernel.dtype)
        d_hidden = plan.product("rc,K->rd", gradient, given.kernel) if wanted[0] else None
        return (d_kernel, d_bias), (d_hidden, results)

    real = checks.compute_dtype(*jax.tree.leaves(given[:3]))
    zeros = tuple(
        jnp.zeros_like(a, real) if w else None for a, w in zip(given[1:3], wanted[1:], strict=True)
    )
    sums, (d_hidden, results) = lax.scan(step, zeros, chunks.inputs(given))
    return _summary(plan, given, chunks, results), (jax.tree.map(chunks.join, d_hidden), *sums)
