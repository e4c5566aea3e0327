"""Finds a pattern, which is a plain function that is traced. It knows no op of this library.

Tracing the installed JAX's own `softmax` or `gelu` means that a new release of it can cost a match,
and never a result.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jax_ops._src.core.checks import FLOATS
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.forms import holds, is_enabled
from jax_ops._src.rewrite.graph import Graph, Node, Step, with_type
from jax_ops._src.rewrite.term import Term

COMMUTATIVE = ("add", "add_any", "mul", "max", "min", "and", "or", "eq", "ne")
REDUCTIONS = ("reduce_sum", "reduce_max")
ROW = 3  # The length at which a pattern with a reduction is traced. Any but 1 would do.


class Match(NamedTuple):
    """
    Attributes:
      args: What stands in the place of each argument of the pattern.
      over: The axes of `args[0]` that the pattern's reductions run along.
    """

    args: Sequence[Term]
    over: Axes


class _Use(NamedTuple):
    """One of a pattern's arguments, where it occurs, and the indices of the reduction around it."""

    argument: int
    term: Term
    scope: Axes | None


def elementwise(pattern: Callable[..., Any], term: Term) -> Sequence[Term] | None:
    """The arguments, if `term` is this function of scalars."""
    found = _match(pattern, (), term, ())
    return found and found.args


def along_rows(pattern: Callable[..., Any], term: Term, x: Term | None = None) -> Match | None:
    """Finds a function of one vector, which stands for any axes of an array, or of `x`."""
    return _match(pattern, (ROW,), term, (_Use(0, x, None),) if x else ())


def is_identical(first: Node, second: Node) -> bool:
    """Whether two arrays that depend on no argument are made by the same equations."""

    @functools.cache
    def same(a: Node, b: Node) -> bool:
        if a.form.op is None or (a.aval.shape, a.aval.dtype) != (b.aval.shape, b.aval.dtype):
            return False
        if (a.form.op, a.form.value, _options(a)) != (b.form.op, b.form.value, _options(b)):
            return False
        return len(a.form.args) == len(b.form.args) and all(map(same, a.form.args, b.form.args))

    return same(first, second)


def _options(node: Node) -> dict[str, Any]:
    params = node.form.params.items()
    return {name: value for name, value in params if value is not None and "sharding" not in name}


@functools.cache
def _traced(
    pattern: Callable[..., Any], shape: tuple[int, ...], dtype: Any, mesh: Any
) -> tuple[Graph, Term]:
    """Once for each mesh, and in the program's dtype, so that constants are rounded alike."""
    parameters = inspect.signature(pattern).parameters.values()
    count = sum(parameter.default is parameter.empty for parameter in parameters)
    graph = Graph.of(pattern, *[jax.ShapeDtypeStruct(shape, dtype)] * count)
    return graph, Term.of(graph.outputs[0])


def _match(
    pattern: Callable[..., Any], shape: tuple[int, ...], term: Term, given: tuple[_Use, ...]
) -> Match | None:
    if term.dtype not in FLOATS or not is_enabled(term.unrounded.dtype):
        return None
    graph, result = _traced(pattern, shape, term.unrounded.dtype, jax.sharding.get_abstract_mesh())
    # A function of half types rounds its own sums, even if its result is widened later.
    own = term.unrounded.dtype
    narrow = Term(term.node, term.axes, own) if holds(term.result_dtype, own) else term
    for uses in _unify(graph, result, narrow, None, given):
        by_argument = [[u for u in uses if u.argument == i] for i in range(len(graph.inputs))]
        found = [_agreed(each) for each in by_argument]
        if all(found):
            matches = [match for match in found if match]
            return Match(
                [term.at(m.args[0].node, m.args[0].axes) for m in matches], matches[0].over
            )
    return None


def _unify(
    graph: Graph,
    pattern: Term,
    term: Term,
    scope: Axes | None,
    uses: tuple[_Use, ...],
    depth: int = 2,
) -> Iterator[tuple[_Use, ...]]:
    """Each way in which `term` has the arithmetic of `pattern`, as `uses` and its own."""

    def all_of(patterns: Sequence[Term], terms: Sequence[Term], uses: tuple) -> Iterator[tuple]:
        if not patterns:
            yield uses
            return
        for more in _unify(graph, patterns[0], terms[0], scope, uses, depth):
            yield from all_of(patterns[1:], terms[1:], more)

    if pattern.node in graph.inputs:
        yield (*uses, _Use(graph.inputs.index(pattern.node), term, scope))
    elif pattern.op == "constant":
        if pattern.is_same(term):
            yield uses
    elif mean := pattern.averaged():
        if found := term.averaged():
            yield from _unify(graph, mean[0], *found, uses, depth)
    elif pattern.op is None or pattern.op != term.op or len(pattern.operands) != len(term.operands):
        return
    elif pattern.op in REDUCTIONS:
        yield from _unify(graph, pattern.reduced()[0], *term.reduced(), uses, depth)
    elif pattern.op == "custom_jvp_call" and _takes_rows(pattern):
        if inside := _uses_of_rows(pattern, term, depth):
            row = pattern.at(pattern.operands[0], axes.fresh([ROW]))
            ways: Iterable[tuple] = [uses]
            for use in inside:
                own = scope if use.scope is None else use.scope
                ways = [
                    new for old in ways for new in _unify(graph, row, use.term, own, old, depth)
                ]
            yield from ways
    elif pattern.op == "custom_jvp_call":
        if _is_same_function(pattern, term, depth):
            yield from all_of(pattern.args, term.args, uses)
    elif _options(pattern.unrounded.node) == _options(term.unrounded.node):
        yield from all_of(pattern.args, term.args, uses)
        if pattern.op in COMMUTATIVE and pattern.operands[0] is not pattern.operands[1]:
            yield from all_of(pattern.args, term.args[::-1], uses)


def _agreed(uses: Sequence[_Use]) -> Match | None:
    """Whether the uses of an argument read one array, and all reductions the same axes of it."""
    first, *others = sorted(uses, key=lambda use: use.scope is not None)
    if not all(first.term.is_same(use.term) for use in others if use.scope is None):
        return None
    reduced = [use for use in uses if use.scope is not None]
    if any(use.term.node is not first.term.node for use in reduced):
        return None
    found = []
    for use in reduced:
        pairs, scope = axes.paired(first.term.axes, use.term.axes), axes.flat(use.scope or ())
        over = tuple(own for own, other in pairs if other in scope)
        if len(over) != len(scope) or any(a is not b for a, b in pairs if b not in scope):
            return None
        found.append(over)
    if len({axes.flat(over) for over in found}) > 1:
        return None
    return Match([first.term], axes.flat(*found[:1]))


def _is_same_function(pattern: Term, term: Term, depth: int) -> bool:
    """Whether two elementwise `custom_jvp` functions have the same value and the same rule.

    A rule mostly calls its own function, so the comparison stops `depth` rules deep.
    """
    ours, theirs = pattern.unrounded.node.step, term.unrounded.node.step
    assert ours and theirs
    shape = theirs.outputs[0].aval.shape
    varying = (arg for arg in theirs.inputs if arg.form.op != "constant")
    if len(theirs.outputs) != 1 or any(arg.aval.shape != shape for arg in varying):
        return False

    def agree(tangents: bool) -> bool:
        wanted, found = _body(ours, tangents), _body(theirs, tangents)
        if wanted is None or found is None or len(wanted.inputs) != len(found.inputs):
            return False
        indices = axes.fresh(shape)
        inputs = [term.at(node, indices) for node in found.inputs]
        for a, b in zip(wanted.outputs, found.outputs, strict=True):
            ways = _unify(wanted, Term.of(a), term.at(b, indices), None, (), depth - tangents)
            if not any(all(u.term.is_same(inputs[u.argument]) for u in uses) for uses in ways):
                return False
        return True

    key = ours, depth, term.result_dtype, *(arg.form.value for arg in theirs.inputs)
    if key not in theirs.notes:
        theirs.notes[key] = agree(False) and (depth == 0 or agree(True))
    return theirs.notes[key]


def _takes_rows(pattern: Term) -> bool:
    """Whether a `custom_jvp` function reduces a vector, as `softmax` does from JAX 0.12.1 on."""
    step = pattern.unrounded.node.step
    body = step and _body(step, False)
    return bool(body and any(s.equation.primitive.name in REDUCTIONS for s in body.steps))


def _uses_of_rows(pattern: Term, term: Term, depth: int) -> list[_Use] | None:
    """Where such a function reads its first operand, if it has the pattern's value and rule.

    Its rule's reads of the tangent count too, so that these must be along the same rows.
    """
    ours, theirs = pattern.unrounded.node.step, term.unrounded.node.step
    assert ours and theirs
    if len(theirs.outputs) != 1 or theirs.inputs[0].form.op == "constant":
        return None
    uses: list[_Use] = []
    for tangents in (False, True) if depth else (False,):
        wanted, found = _body(ours, tangents), _body(theirs, tangents)
        if wanted is None or found is None or len(wanted.inputs) != len(found.inputs):
            return None
        for a, b in zip(wanted.outputs, found.outputs, strict=True):
            result = term.at(b, term.unrounded.axes)
            ways = _unify(wanted, Term.of(a), result, None, (), depth - tangents)
            fit = (way for way in ways if all(u.term.node is found.inputs[u.argument] for u in way))
            if (own := next(fit, None)) is None:
                return None
            uses += [u._replace(term=term.at(theirs.inputs[0], u.term.axes)) for u in own]
    return uses


def _body(step: Step, tangents: bool) -> Graph | None:
    """A `custom_jvp` call as a function of its operands that vary, or else its `jvp`."""
    program, known = step.equation.params["call_jaxpr"], [a.form.value for a in step.inputs]
    varying = [arg.aval for arg in step.inputs if arg.form.value is None]

    def function(*args: jax.Array) -> Any:
        given = iter(args)
        operands = [
            next(given) if v is None else _full(a.aval, v)
            for a, v in zip(step.inputs, known, strict=True)
        ]
        return step.bind(*operands) if tangents else jaxpr_as_fun(program)(*operands)

    def traced() -> Graph:
        if tangents:
            return Graph.of(lambda x, t: jax.jvp(function, x, t), varying, varying)
        return Graph(program) if len(varying) == len(known) else Graph.of(function, *varying)

    key = tangents, *known
    if key not in step.notes:
        try:
            with step.equation.ctx.manager:
                step.notes[key] = traced()
        except Exception:  # Nothing has traced a user's rule yet, and it may well refuse.
            step.notes[key] = None
    return step.notes[key]


def _full(aval: Any, value: Any) -> jax.Array:
    return with_type(jnp.full(aval.shape, value, aval.dtype), aval)
