"""A value of the program, seen through its reshapes, transposes, broadcasts and widening casts."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.rewrite import axes, forms
from jax_ops._src.rewrite.axes import Axes, Layout
from jax_ops._src.rewrite.graph import Node

Values = Mapping[Node, Any]


class Term:
    """The element of `node` at the indices `axes`.

    Walking down from a result, each operand gets its indices from its reader's. So a per-channel
    scale is a term with the channel's index alone, however the program brought it to that shape.

    Attributes:
      node: Never one that only moves values, unless no index can follow that move.
      result_dtype: That of the result where the walk began. Rounding that is no coarser than the
        result's own does not stand in the way of `op`, but `read` still gives the rounded values.
    """

    def __init__(self, node: Node, indices: Axes, result_dtype: Any) -> None:
        with contextlib.suppress(axes.Mismatch):
            while node.form.op in forms.MOVES:
                node, indices = node.form.args[0], _before_move(node, indices)
        self.node, self.result_dtype = node, result_dtype
        self._axes = () if node.form.op == "constant" else indices

    @classmethod
    def of(cls, node: Node) -> "Term":
        return cls(node, axes.fresh(node.aval.shape), node.aval.dtype)

    def at(self, node: Node, *layout: Axes) -> "Term":
        """Another node in the same walk."""
        return Term(node, axes.flat(*layout), self.result_dtype)

    @functools.cached_property
    def unrounded(self) -> "Term":
        """The term that `op`, `params`, `args` and `layout` describe."""
        term = self
        while term.node.form.op == "round" and forms.holds(term.dtype, self.result_dtype):
            term = self.at(term.node.form.args[0], term.axes)
        return term

    @property
    def axes(self) -> Axes:
        return axes.flat(self._axes)

    @property
    def dtype(self) -> Any:
        return self.node.aval.dtype

    @property
    def op(self) -> str | None:
        return self.unrounded.node.form.op

    @property
    def params(self) -> Mapping[str, Any]:
        return self.unrounded.node.form.params

    @property
    def operands(self) -> list[Node]:
        return list(self.unrounded.node.form.args)

    @property
    def number(self) -> Any:
        """Its value, if that is one number that is known now. Else None."""
        value = self.node.form.value
        return None if jax.export.is_symbolic_dim(value) else value

    @property
    def layout(self) -> list[Axes]:
        return axes.grouped(self.unrounded.axes, self.unrounded.node.aval.shape)

    @functools.cached_property
    def args(self) -> list["Term"]:
        """The operands of an elementwise op."""
        shape = self.unrounded.node.aval.shape

        def operand(node: Node) -> Term:
            if node.aval.shape == shape:
                return self.at(node, self.unrounded.axes)
            pairs = zip(self.layout, node.aval.shape, strict=False) if node.aval.shape else ()
            return self.at(node, *(group for group, length in pairs if length != 1))

        return [operand(node) for node in self.operands]

    def either_way(self, op: str) -> list[tuple["Term", "Term"]]:
        """Its two operands in both orders, if it is that op."""
        if self.op != op:
            return []
        first, second = self.args
        return [(first, second)] if first.is_same(second) else [(first, second), (second, first)]

    def scalings(self) -> list[tuple["Term", "Term"]]:
        """Each way to see it as a term that another multiplies or divides."""
        return self.either_way("mul") or self.either_way("div")[:1]

    def reduced(self) -> tuple["Term", Axes]:
        """The operand of a reduction, and the new indices that this runs over."""
        (operand,), kept = self.operands, iter(self.layout)
        new = {place: axes.fresh([operand.aval.shape[place]]) for place in self.params["axes"]}
        layout = [new[place] if place in new else next(kept) for place in range(operand.aval.ndim)]
        return self.at(operand, *layout), axes.flat(*new.values())

    def factors(self) -> tuple["Term", "Term", Axes]:
        """The operands of a `dot_general`, and the new indices of its sum."""
        summed, batched = self.params["dimension_numbers"]
        free = iter(self.layout)
        depth = [axes.fresh([self.operands[0].aval.shape[place]]) for place in summed[0]]
        shared = [*depth, *(next(free) for _ in batched[0])]

        def factor(node: Node, sums: Sequence[int], batches: Sequence[int]) -> Term:
            own = dict(zip((*sums, *batches), shared, strict=True))
            return self.at(
                node, *(own[p] if p in own else next(free) for p in range(node.aval.ndim))
            )

        first, second = map(factor, self.operands, summed, batched)
        return first, second, axes.flat(*depth)

    def multiplied(self) -> tuple["Term", "Term", Axes] | None:
        """The same for a matrix product, which has no batch axes."""
        _, (batched, _) = self.params["dimension_numbers"]
        return None if batched else self.factors()

    def averaged(self) -> tuple["Term", Axes] | None:
        """The same for a mean, which may be made of several sums and constant factors."""
        term, divisor = self, 1
        over: Axes = ()
        while True:
            factors = [pair for pair in term.either_way("mul") if pair[1].number]
            if term.op == "reduce_sum":
                term, more = term.reduced()
                over += more
            elif term.op == "div" and term.args[1].op == "constant":
                term, divisor = term.args[0], _product(divisor, term.args[1].node.form.value)
            elif factors:
                term, divisor = factors[0][0], _product(divisor, 1 / factors[0][1].number)
            else:
                return None
            if over and _is_count(divisor, axes.size(over), self.dtype):
                inner = term.averaged()
                return (inner[0], over + inner[1]) if inner else (term, over)

    def covers(self, other: "Term") -> bool:
        """Whether it has all of the other's indices."""
        return not axes.without(other.axes, self.axes)

    def varies(self, along: Axes) -> bool:
        """Whether it has any of these indices."""
        return not set(self.axes).isdisjoint(axes.flat(along))

    def is_same(self, other: "Term") -> bool:
        if self.op == other.op == "constant":
            return self.node.form.value == other.node.form.value
        return self.node is other.node and self.axes == other.axes

    def read(self, values: Values, *layout: Axes) -> jax.Array:
        """Its array, with these indices in each dimension."""
        array = jnp.asarray(values[self.node])  # A constant may be NumPy's.
        if self.op == "constant":
            array = jnp.asarray(self.node.form.value).astype(self.dtype)
        return axes.rearranged(array, self.axes, layout)

    def placed(self, array: jax.Array, layout: Layout) -> jax.Array:
        """An array in that layout, in the shape of `node`."""
        shape = self.node.aval.shape
        if self.axes != axes.flat(*layout):
            array = axes.rearranged(array, axes.flat(*layout), [(axis,) for axis in self.axes])
        return array.reshape(shape)


def _before_move(node: Node, indices: Axes) -> Axes:
    op, (operand, *_), params, _ = node.form
    if op == "view":
        return indices
    layout = axes.grouped(indices, node.aval.shape)
    if op == "transpose":
        places = list(params["permutation"])
        return axes.flat(*(layout[places.index(place)] for place in range(len(places))))
    pairs = zip(params["broadcast_dimensions"], operand.aval.shape, strict=True)
    return axes.flat(*(layout[place] for place, length in pairs if length != 1))


def _product(first: Any, second: Any) -> Any:
    """NaN for a symbolic size times a fraction."""
    if not any(map(jax.export.is_symbolic_dim, (first, second))):
        return first * second
    if any(isinstance(factor, float) and factor % 1 != 0 for factor in (first, second)):
        return math.nan
    return math.prod(int(f) if isinstance(f, float) else f for f in (first, second))


def _is_count(divisor: Any, count: Any, dtype: Any) -> bool:
    if any(map(jax.export.is_symbolic_dim, (divisor, count))):
        return jax.export.is_symbolic_dim(divisor) and divisor == count
    return math.isclose(divisor, count, rel_tol=2.0 ** (-51 if dtype == "float64" else -23))
