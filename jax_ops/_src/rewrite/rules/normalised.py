"""Recognises `(x - mean) / sqrt(variance + epsilon)`, and the factors and sums behind it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.primitive import call_p
from jax_ops._src.norm.options import Options
from jax_ops._src.rewrite import axes, match
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.graph import Node, ancestors
from jax_ops._src.rewrite.rule import Refusal
from jax_ops._src.rewrite.term import Term

Stages = tuple[tuple[str, Term], ...]  # Each is "mul", "div" or "add", and the other operand.
MOST_STAGES = 6
VARIANCES = (
    lambda x: jnp.mean((x - jnp.mean(x)) ** 2),
    lambda x: jnp.mean(x**2) - jnp.mean(x) ** 2,
)
# With the mean folded into the bias, as in TensorFlow and Keras.
FOLDED = (
    lambda x, mean, factor, bias: x * factor + (bias - mean * factor),
    lambda x, mean, factor, bias: x * factor + (-mean * factor + bias),
    lambda x, mean, factor: x * factor + -mean * factor,
    lambda x, mean, factor: x * factor - mean * factor,
)


class Normalised(NamedTuple):
    """
    Attributes:
      over: The axes that the statistics are taken over, or None if they are given.
      statistics: The mean and the variance, where the program has them.
      stages: What follows, in order.
      own_stages: If the program calls this library's norm, how many of them that call has.
      implementation: That call's.
      shifts: What the program adds to `x` first, if that is the same for all pixels.
    """

    subject: Node
    x: Term
    over: Axes | None
    statistics: tuple[Term, ...]
    epsilon: float
    stages: Stages
    own_stages: int | None = None
    implementation: Implementation = None
    shifts: tuple[Term, ...] = ()


def normalised(term: Term, stages: Stages = ()) -> Iterator[Normalised | Refusal]:
    if term.op == call_p.name:
        yield from _ours(term, stages)
    if term.op == "sub":
        yield from _centred(term.args[0], term.args[1], stages)
    for pattern in FOLDED if term.op in ("add", "sub") else ():
        if args := match.elementwise(pattern, term):
            x, mean, factor, *bias = args
            yield from _centred(x, mean, (("mul", factor), *(("add", b) for b in bias), *stages))
    if term.op in ("mul", "div", "add") and len(stages) < MOST_STAGES:
        for inner, other in term.either_way("add") or term.scalings():
            # Only one operand may be as large as the data, and that is a residual.
            large = [op for op, t in ((term.op, other), *stages) if t.covers(term)]
            if inner.covers(term) and large in ([], ["add"]):
                yield from normalised(inner, ((term.op, other), *stages))


def _centred(x: Term, mean: Term, stages: Stages) -> Iterator[Normalised | Refusal]:
    if mean.covers(x) or not all(x.covers(t) for t in (mean, *(t for _, t in stages))):
        return
    for place, (op, factor) in enumerate(stages):
        if op == "add":
            break
        for root, others in _reciprocal_roots(op, factor):
            yield _written(x, mean, root, (*stages[:place], *others, *stages[place + 1 :]))


def _reciprocal_roots(op: str, factor: Term, depth: int = 3) -> Iterator[tuple[Term, Stages]]:
    """A square root that this stage divides by, and the rest of the stage."""
    if (op, factor.op) in (("mul", "rsqrt"), ("div", "sqrt")):
        yield factor, ()
    elif factor.op == "integer_pow" and factor.params["y"] == -1 and depth:
        yield from _reciprocal_roots("div" if op == "mul" else "mul", factor.args[0], depth - 1)
    elif factor.op in ("mul", "div") and depth:
        parts = (op, factor.args[0]), ("mul" if op == factor.op else "div", factor.args[1])
        for part, other in parts, parts[::-1]:
            for root, others in _reciprocal_roots(*part, depth - 1):
                yield root, (*others, other)


def _written(x: Term, mean: Term, root: Term, stages: Stages) -> Normalised | Refusal:
    subject = root.unrounded.node
    sums = [pair for pair in root.args[0].either_way("add") if pair[1].number is not None]
    if not sums or not sums[0][1].number >= 0:
        return Refusal(subject, "no constant epsilon is added to its variance")
    variance, epsilon = sums[0]
    found = Normalised(subject, x, None, (mean, variance), epsilon.number, stages)
    sources = ancestors([mean.node, variance.node], lambda node: node.position < x.node.position)
    if x.node not in sources:
        return found
    if any(map(_is_collective, sources)):
        return Refusal(subject, "its statistics are shared along a named axis")
    average = match.along_rows(_mean, mean, x)
    if average is None or not average.over:
        return Refusal(subject, "what it subtracts is not the plain mean of its input")
    clamped = match.elementwise(_clamped, variance)
    spreads = (match.along_rows(form, clamped[0] if clamped else variance, x) for form in VARIANCES)
    if not any(spread and spread.over == axes.flat(average.over) for spread in spreads):
        return Refusal(subject, "it does not divide by the plain, biased variance of its input")
    return found._replace(over=average.over)


def _is_collective(node: Node) -> bool:
    name = node.step.equation.primitive.name if node.step else ""
    return name.startswith("psum") and node.form.op != "reduce_sum"


def _mean(x: Any) -> Any:
    return jnp.mean(x)


def _clamped(variance: Any) -> Any:
    return jnp.maximum(variance, 0)


def _ours(term: Term, stages: Stages) -> Iterator[Normalised]:
    """A call of `batch_norm` or `group_norm` that has no activation yet."""
    call, node = term.params["call"], term.unrounded.node
    options = call.op.options
    if not isinstance(options, Options) or call.steps or call.saves or options.names:
        return
    if options.activation != "linear" or node.step is None:
        return
    batch, *others = term.layout
    pixels, channels = others if options.channels_last else others[::-1]

    def operand(node: Node) -> Term:
        layout = term.layout if node.aval.ndim == 3 else (batch, channels)[-node.aval.ndim :]
        return term.at(node, *layout)

    given = options.operands([operand(node) for node in term.operands])
    own = ("mul", given.scale), ("add", given.bias), ("add", given.residual)
    inside = tuple(stage for stage in own if stage[1])
    over: Axes | None
    statistics: tuple[Term, ...]
    if given.mean:
        over, statistics = None, (given.mean, given.variance)
    elif options.groups is None:
        over, statistics = batch + pixels, tuple(map(operand, node.step.outputs[1:]))
    else:
        within = axes.grouped(channels, (options.groups, axes.size(channels) // options.groups))[1]
        over, statistics = pixels + within, ()
    if given.x.covers(term):
        found = Normalised(node, given.x, over, statistics, options.epsilon, inside + stages)
        found = found._replace(shifts=(given.shift,) if given.shift else ())
        yield found._replace(own_stages=len(inside), implementation=call.implementation)
