"""Recognises a softmax cross entropy, with the masks, weights, sums and factors behind it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.rewrite import axes, match
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.graph import Node
from jax_ops._src.rewrite.rule import Refusal
from jax_ops._src.rewrite.rules.labels import Labels, gathered, one_hot
from jax_ops._src.rewrite.rules.softmax import LOG_SOFTMAX, any_of
from jax_ops._src.rewrite.term import Term

MOST_STEPS = 8  # Between a loss and its root.


class Tail(NamedTuple):
    """The root is `number` times a sum over `summed` of the loss after these steps.

    Attributes:
      steps: In the program's order, which decides where a factor that is not finite is masked away.
        Each is "mul" or "div" and a term, or the value that lets an example count and a mask.
    """

    number: float = 1.0
    steps: tuple[tuple[str | bool, Term], ...] = ()
    summed: Axes = ()

    @property
    def terms(self) -> list[Term]:
        return [term for _, term in self.steps]

    @property
    def masks(self) -> list[Term]:
        return [term for op, term in self.steps if isinstance(op, bool)]

    def after(self, op: str | bool, term: Term) -> "Tail":
        """With one more step in front."""
        if isinstance(op, str) and _is_plain(term):
            return self.times(term.number if op == "mul" else 1 / term.number)
        return self._replace(steps=((op, term), *self.steps))

    def times(self, number: float) -> "Tail":
        return self._replace(number=self.number * number)

    def fits(self, root: Term, examples: Axes, classes: Axes = ()) -> bool:
        """Whether it has the examples' indices, and no others."""
        reached = axes.without(root.axes + self.summed, classes)
        inside = not any(axes.without(term.axes, examples) for term in self.terms)
        return inside and set(reached) == set(examples)

    def options(self, root: Term, reduction: str = "none") -> dict[str, Any]:
        """The arguments that it gives a loss with this `reduction`, for `explain` to show."""
        traced = any(isinstance(op, str) and not term.axes for op, term in self.steps)
        return {
            "weights": ... if self.masks or any(term.axes for term in self.terms) else None,
            "reduction": "sum" if reduction == "none" and not root.axes else reduction,
            "scale": ... if traced else None if self.number == 1 else float(f"{self.number:.6g}"),
        }


class Loss(NamedTuple):
    """
    Attributes:
      labels: Indices, or a term of probabilities.
      apart: The program subtracts the label's logit from a logsumexp, so that an example whose
        label picks nothing still has the logsumexp's gradient.
      softcap: With `temperature`, what the op is to do to `logits` first.
    """

    root: Term
    subject: Node
    logits: Term
    classes: Axes
    labels: Labels | Term
    tail: Tail
    apart: bool = False
    softcap: float | None = None
    temperature: float | None = None

    @property
    def examples(self) -> Axes:
        return axes.without(self.logits.axes, self.classes)


def losses(root: Term) -> Iterator[Loss | Refusal]:
    for term, tail in tails(root, "sub", "gather"):
        for found in (*_by_target(root, term, tail), *_by_gather(root, term, tail)):
            if isinstance(found, Refusal):
                yield found
            elif _fits(found):
                yield from _with_front(found)


def _capped(x: jax.Array, inner: jax.Array, outer: jax.Array) -> jax.Array:
    return jnp.tanh(x / inner) * outer


def _before_cap(loss: Loss) -> list[Loss]:
    """Only behind a product, since the op takes -inf for a mask, where `tanh` makes it finite."""
    if args := match.elementwise(_capped, loss.logits):
        x, inner, outer = args
        if x.op == "dot_general" and x.covers(loss.logits) and _is_positive(inner):
            return [loss._replace(logits=x, softcap=inner.number)] if inner.is_same(outer) else []
    return []


def _before_temperature(loss: Loss) -> list[Loss]:
    op = loss.logits.op
    for x, factor in loss.logits.scalings():
        if _is_positive(factor) and x.covers(loss.logits):
            temperature = factor.number if op == "div" else 1 / factor.number
            return [loss._replace(logits=x, temperature=temperature)]
    return []


def _with_front(loss: Loss) -> list[Loss]:
    """The same loss from before its cap and its temperature too, the longest way first."""
    if capped := _before_cap(loss):
        return [*capped, loss]
    tempered = _before_temperature(loss)
    return [*(_before_cap(tempered[0]) if tempered else ()), *tempered, loss]


def _is_positive(term: Term) -> bool:
    return _is_plain(term) and term.number > 0


def _fits(loss: Loss) -> bool:
    if isinstance(loss.labels, Labels) and axes.without(loss.labels.indices.axes, loss.examples):
        return False
    return bool(loss.classes) and loss.tail.fits(loss.root, loss.examples, loss.classes)


def tails(root: Term, *ops: str) -> Iterator[tuple[Term, Tail]]:
    """Each way to see the root as a tail behind one of these ops."""
    return _before_tail(root, ops, Tail(), MOST_STEPS)


def _before_tail(term: Term, ops: tuple, tail: Tail, steps: int) -> Iterator[tuple[Term, Tail]]:
    ways: list[tuple[Term, Tail]] = []
    if term.op in ops:
        yield term, tail
    elif term.op == "neg":
        ways = [(term.args[0], tail.times(-1))]
    elif term.op == "reduce_sum":
        inner, more = term.reduced()
        ways = [(inner, tail._replace(summed=tail.summed + more))]
    elif term.op == "select_n" and term.args[0].dtype == bool:
        mask, *choices = term.args
        ways = [
            (choices[side], tail.after(side, mask))
            for side in (True, False)
            if choices[not side].number == 0
        ]
    elif term.op in ("mul", "div"):
        ways = [(inner, tail.after(term.op, other)) for inner, other in term.scalings()]
    for inner, longer in ways if steps else ():
        yield from _before_tail(inner, ops, longer, steps - 1)


def _is_plain(term: Term) -> bool:
    return bool(term.number) and math.isfinite(term.number)


def _logsumexp(x: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(x)


def _by_gather(root: Term, term: Term, tail: Tail) -> Iterator[Loss]:
    if picked := gathered(term):
        log_p, labels = picked
        found = log_p.op == "sub" and any_of(LOG_SOFTMAX, log_p)
        if found and set(found.over) == set(axes.flat(labels.classes)):
            subject = log_p.unrounded.node
            yield Loss(root, subject, found.args[0], labels.classes, labels, tail.times(-1))
    for sign, (total, pick) in zip((1, -1), term.either_way("sub"), strict=False):
        if picked := gathered(pick):
            logits, labels = picked
            found = match.along_rows(_logsumexp, total, logits)
            if found and set(found.over) == set(axes.flat(labels.classes)):
                subject = term.unrounded.node
                yield Loss(root, subject, logits, labels.classes, labels, tail.times(sign), True)


def _by_target(root: Term, log_p: Term, tail: Tail) -> Iterator[Loss | Refusal]:
    factors = [term for op, term in tail.steps if op == "mul"]
    found = any_of(LOG_SOFTMAX, log_p) if log_p.op == "sub" and tail.summed and factors else None
    if not found or axes.without(found.over, tail.summed):
        return
    subject, classes = log_p.unrounded.node, found.over
    targets = [term for term in factors if not set(term.axes).isdisjoint(classes)]
    if len(targets) != 1:
        return
    (target,), tail = targets, tail.times(-1)
    tail = tail._replace(steps=tuple(step for step in tail.steps if step[1] is not target))
    labels = one_hot(target.unrounded)
    if labels and set(axes.flat(labels.classes)) == set(axes.flat(classes)):
        yield Loss(root, subject, found.args[0], labels.classes, labels, tail)
    elif target.op is None and target.covers(log_p) and not axes.without(target.axes, log_p.axes):
        yield Loss(root, subject, found.args[0], classes, target, tail)
    else:
        yield Refusal(
            subject, "XLA makes its targets as it reads them, and the op would store them"
        )
