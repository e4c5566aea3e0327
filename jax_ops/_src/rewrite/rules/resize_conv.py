"""Repeating each pixel and then a convolution, which together are one transposed convolution."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.rule import Found, Replacement
from jax_ops._src.rewrite.rules.conv import Convolution, convolutions
from jax_ops._src.rewrite.rules.resize import resizes
from jax_ops._src.rewrite.term import Term, Values


def find(root: Term) -> Found:
    for layer in convolutions(root):
        params, operand = layer.params, layer.term.operands[0]
        steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
        if any(step != 1 for step in steps):
            continue
        large = [axes.fresh([length]) for length in operand.aval.shape]
        x, small = _before_enlarging(root.at(operand, *large), large)
        factors = [axes.size(a) // axes.size(b) for a, b in zip(large, small, strict=True)]
        batch, channels, *factors = (factors[p] for p in params["dimension_numbers"].lhs_spec)
        if (batch, channels) != (1, 1) or not all(isinstance(f, int) for f in factors):
            continue
        pairs = zip(params["padding"], factors, strict=True)
        padding = [(low + f - 1, high + f - 1) for (low, high), f in pairs]
        params = {**params, "lhs_dilation": factors, "padding": padding}
        layer = dataclasses.replace(layer, params=params, growth=[f - 1 for f in factors])
        if layer.is_transposed and not layer.obstacle():
            yield _replacement(layer, x, small)


def _before_enlarging(term: Term, layout: list[Axes]) -> tuple[Term, list[Axes]]:
    """The array whose pixels `term` repeats, by `"nearest"` or by a broadcast, and its layout."""
    found = next(resizes(term), None)
    if found and found.method == "nearest" and all(n % m == 0 for m, n in found.sizes):
        old = {axes.flat(new): old for old, new in zip(found.old, found.new, strict=True)}
        if old.keys() <= set(map(axes.flat, layout)):
            term, layout = found.x, [old.get(axes.flat(group), group) for group in layout]

    def unrepeated(group: Axes) -> Axes:
        return unrepeated(group[:-1]) if len(group) > 1 and group[-1] not in term.axes else group

    return term, [unrepeated(axes.flat(group)) for group in layout]


def _widened(kernel: jax.Array, places: Sequence[int], factors: Sequence[int]) -> jax.Array:
    """Each tap becomes the sum of those that read copies of one pixel."""
    wide = kernel.astype(checks.compute_dtype(kernel))
    for place, factor in zip(places, factors, strict=True):
        edges = [(0, 0)] * kernel.ndim
        shifts = ([*edges[:place], (s, factor - 1 - s), *edges[place + 1 :]] for s in range(factor))
        first, *others = (jnp.pad(wide, shift) for shift in shifts)
        wide = sum(others, first)
    return wide.astype(kernel.dtype)


def _replacement(layer: Convolution, x: Term, layout: list[Axes]) -> Replacement:
    def build(values: Values, implementation: Implementation) -> list[jax.Array]:
        places = layer.params["dimension_numbers"].rhs_spec[2:]
        kernel = _widened(values[layer.parameters[0]], places, layer.params["lhs_dilation"])
        array = x.read(values, *layout).astype(kernel.dtype)
        return [layer.run(values, array, kernel, implementation)]

    return Replacement(layer.subject, layer.call, [x.node, *layer.parameters], build)
