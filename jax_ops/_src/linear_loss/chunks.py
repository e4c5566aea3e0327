"""The fused loss and its gradients, a chunk of rows at a time."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks
from jax_ops._src.core.op import Mask
from jax_ops._src.cross_entropy.op import (
    Operands,
    all_classes,
    classify_labels,
    limit_of,
    of_rows,
    scaled_sum,
)

if TYPE_CHECKING:
    from jax_ops._src.linear_loss.op import Options


class Inputs(NamedTuple):
    hidden: Any
    kernel: Any
    bias: Any
    labels: Any
    weights: Any
    class_weights: Any
    scale: Any = None


class _Chunks:
    """Deals rows out in turn, so that each chunk is sharded as evenly as the rows are."""

    def __init__(self, options: Options, given: Inputs) -> None:
        self.shape = given.labels.shape
        self.rows = rows = math.prod(self.shape)
        fewest = (rows + options.chunk - 1) // options.chunk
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


def _classify_labels(options: Options, given: Inputs, labels: jax.Array) -> tuple[Any, Any]:
    classes = all_classes(options.settings, given.kernel.shape[not options.transposed])
    return classify_labels(options.settings.options, labels, classes)


def _cleaned(
    options: Options, given: Inputs, hidden: jax.Array, labels: jax.Array, weights: jax.Array
) -> jax.Array:
    """`hidden` for the kernel's gradient: finite in the rows whose logits have gradient 0."""
    ignored, bad = _classify_labels(options, given, labels)
    no_gradient = ignored | bad | (weights == 0)
    return jnp.where(no_gradient[:, None] & ~jnp.isfinite(hidden), 0, hidden)


def _rows(
    options: Options,
    given: Inputs,
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    scale: Any = None,
) -> dict[str, jax.Array]:
    limit = limit_of(options.settings, logits.shape[1])
    operands = Operands(logits, labels, weights, given.class_weights, limit, scale=scale)
    return of_rows(options.settings, operands)


def _logits(
    options: Options, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    logits = options.product("rd,K->rc", hidden, kernel)
    if bias is None:
        return logits
    dtype = checks.common_dtype(logits, bias)
    return logits.astype(dtype) + bias.astype(dtype)[None]


def _summary(
    options: Options, given: Inputs, chunks: _Chunks, results: dict[str, jax.Array]
) -> tuple:
    results = jax.tree.map(chunks.join, results)
    _, bad = _classify_labels(options, given, given.labels)
    return scaled_sum(results["loss"], bad, given.scale), results


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(checks.compute_dtype(array))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded_logits(
    options: Options, hidden: jax.Array, cleaned: jax.Array, parameters: tuple, _: tuple
) -> jax.Array:
    """The logits. Parameters' tangents arrive on wide copies, which `scan` then sums in float32."""
    return _logits(options, hidden, *parameters)


def _guarded_logits_jvp(
    options: Options, args: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    (_, cleaned, (kernel, _), _), (d_hidden, _, _, (d_kernel, d_bias)) = args, tangents
    logits = _guarded_logits(options, *args)
    change = _logits(options, d_hidden, kernel, None) + _logits(options, cleaned, d_kernel, None)
    if d_bias is not None:
        real = checks.compute_dtype(logits)
        change = change.astype(real) + d_bias.astype(real)[None]
    return logits, change.astype(logits.dtype)


_guarded_logits.defjvp(_guarded_logits_jvp)


def value(options: Options, given: Inputs) -> tuple:
    """Its backward pass makes each chunk's logits again."""
    chunks, parameters = _Chunks(options, given), (given.kernel, given.bias)
    wide = jax.tree.map(_wide, parameters)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(inputs: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        hidden, labels, weights = inputs
        cleaned = _cleaned(options, given, *inputs)
        logits = _guarded_logits(options, hidden, cleaned, parameters, wide)
        return _rows(options, given, logits, labels, weights)

    return _summary(options, given, chunks, lax.map(step, chunks.inputs(given)))


def value_and_gradients(options: Options, wanted: Mask, given: Inputs) -> tuple:
    """Three products for each chunk, as many as with the whole logits."""
    chunks, parameters = _Chunks(options, given), (given.kernel, given.bias)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: tuple, inputs: tuple[jax.Array, ...]) -> tuple:
        (d_kernel, d_bias), (hidden, labels, weights) = sums, inputs
        cleaned = _cleaned(options, given, *inputs)
        logits = _guarded_logits(options, hidden, cleaned, parameters, parameters)
        results = _rows(options, given, logits, labels, weights, scale=given.scale)
        gradient = results.pop("gradient")
        if d_bias is not None:
            d_bias += gradient.sum(0, d_bias.dtype)
        gradient = gradient.astype(options.dtype)
        if d_kernel is not None:
            share = options.product("rd,rc->K", cleaned, gradient, checks.compute_dtype(gradient))
            d_kernel += share.astype(d_kernel.dtype)
        d_hidden = options.product("rc,K->rd", gradient, given.kernel) if wanted[0] else None
        return (d_kernel, d_bias), (d_hidden, results)

    real = checks.compute_dtype(*jax.tree.leaves(given[:3]))
    zeros = tuple(
        jnp.zeros_like(a, real) if w else None for a, w in zip(given[1:3], wanted[1:], strict=True)
    )
    sums, (d_hidden, results) = lax.scan(step, zeros, chunks.inputs(given))
    return _summary(options, given, chunks, results), (jax.tree.map(chunks.join, d_hidden), *sums)
