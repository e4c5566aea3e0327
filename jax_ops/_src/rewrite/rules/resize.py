"""`jax.image.resize`, which is a gather or a product for each axis, with an array that is fixed."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jax_ops._src.core import windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.resize.api import resize
from jax_ops._src.rewrite import axes, match
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.graph import Graph, Node
from jax_ops._src.rewrite.rule import Found, Refusal, Replacement, call
from jax_ops._src.rewrite.rules.images import Images
from jax_ops._src.rewrite.term import Term, Values

NEAREST = "nearest", True
FILTERS = [(method, antialias) for method in ("linear", "cubic") for antialias in (True, False)]
# JAX finds a sample's place in float32. Up to here that is within a hundredth of a pixel.
LONGEST = 2**14


class Resized(NamedTuple):
    """
    Attributes:
      old: The indices of `x` along each resized axis, in the order that `x` has them.
      new: Those of the result.
    """

    x: Term
    old: tuple[Axes, ...]
    new: tuple[Axes, ...]
    method: str
    antialias: bool

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(axes.size(a), axes.size(b)) for a, b in zip(self.old, self.new, strict=True)]


def find(root: Term) -> Found:
    for found in resizes(root):
        if found.method == "nearest" and any(_may_round_apart(m, n) for m, n in found.sizes):
            yield Refusal(root.node, "a sample lies between two pixels, where rounding picks one")
            return
        yield _replacement(root, found)


def _may_round_apart(m: int, n: int) -> bool:
    return n % m != 0 and (m * n > 2**21 or any((2 * i + 1) * m % (2 * n) == 0 for i in range(n)))


def _replacement(root: Term, found: Resized) -> Replacement:
    images, size = Images.of(found.x, found.old), tuple(n for _, n in found.sizes)

    def build(values: Values, implementation: Implementation) -> list[jax.Array]:
        y = resize(
            found.x.read(values, *images.layout(found.old)).astype(root.unrounded.dtype),
            size,
            method=found.method,
            antialias=found.antialias,
            channel_axis=images.channel_axis,
            implementation=implementation,
        )
        return [root.placed(y, images.layout(found.new))]

    text = call("resize", size=size, method=found.method)
    return Replacement(root.unrounded.node, text, [found.x.node], build)


def resizes(term: Term, most: int = windows.MAX_RANK) -> Iterator[Resized]:
    """`term` as a resize of another, along the most axes first."""
    last = _along_one_axis(term) if most else None
    if last is None:
        return
    for first in resizes(last.x, most - 1):
        apart = set(axes.flat(*first.new)).isdisjoint(axes.flat(*last.old))
        if apart and (first.method, first.antialias) == (last.method, last.antialias):
            pairs = zip(first.old + last.old, first.new + last.new, strict=True)
            order = first.x.axes
            old, new = zip(
                *sorted(pairs, key=lambda p: order.index(axes.flat(p[0])[0])), strict=True
            )
            yield first._replace(old=old, new=new)
    yield last


def _along_one_axis(term: Term) -> Resized | None:
    if term.op not in ("gather", "dot_general"):
        return None
    for x, table, old, new, options in (_gathers if term.op == "gather" else _products)(term):
        m, n = axes.size(old), axes.size(new)
        if not (
            isinstance(m, int) and isinstance(n, int) and min(m, n) > 1 and max(m, n) <= LONGEST
        ):
            continue
        whole = not axes.without(term.axes + old, x.axes + new)
        own = axes.flat(new if term.op == "gather" else old + new)
        if whole and table.axes == own and _is_fixed(table.node):
            for option in options:
                wanted = _table(m, n, *option, term.unrounded.dtype)
                if wanted and match.is_identical(wanted, table.node):
                    return Resized(x, (old,), (new,), *option)
    return None


def _gathers(term: Term) -> Iterator[tuple[Term, Term, Axes, Axes, list]]:
    (operand, indices), numbers = term.operands, term.params["dimension_numbers"]
    shape, layout = operand.aval.shape, term.layout
    if len(numbers.start_index_map) != 1 or indices.aval.ndim != 2 or len(layout) != len(shape):
        return
    (place,) = numbers.start_index_map
    others = tuple(p for p in range(len(shape)) if p != place)
    sizes = tuple(1 if p == place else length for p, length in enumerate(shape))
    found = numbers.offset_dims, numbers.collapsed_slice_dims, term.params["slice_sizes"]
    if tuple(map(tuple, found)) == (others, (place,), sizes):
        old, new = axes.fresh([shape[place]]), layout[place]
        x = term.at(operand, *layout[:place], old, *layout[place + 1 :])
        yield x, term.at(indices, new), old, new, [NEAREST]


def _products(term: Term) -> Iterator[tuple[Term, Term, Axes, Axes, list]]:
    if product := term.multiplied():
        *factors, old = product
        for x, table in factors, factors[::-1]:
            yield x, table, old, axes.without(table.axes, old), FILTERS


def _is_fixed(node: Node) -> bool:
    """Whether it depends on no argument. That spares tracing a resize for each dense layer."""
    pending, seen = [node], {node}
    while pending:
        form = pending.pop().form
        if form.op is None:
            return False
        pending += set(form.args) - seen
        seen.update(form.args)
    return True


@functools.cache
def _table(m: int, n: int, method: str, antialias: bool, dtype: Any) -> Node | None:
    """The indices or the matrix with which the installed JAX resizes one axis."""
    row = jax.ShapeDtypeStruct((m,), dtype)
    result = Term.of(
        Graph.of(lambda x: jax.image.resize(x, (n,), method, antialias), row).outputs[0]
    )
    if result.op not in ("gather", "dot_general"):
        return None
    tables = (result.at(node, axes.fresh(node.aval.shape)).node for node in result.operands)
    return next(filter(_is_fixed, tables), None)
