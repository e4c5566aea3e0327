"""Recognises a softmax cross entropy, in the ways that programs write it."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core.checks import FLOATS
from jax_ops._src.rewrite import axes, match
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.graph import Node
from jax_ops._src.rewrite.rule import Refusal
from jax_ops._src.rewrite.rules.labels import Labels, gathered, one_hot
from jax_ops._src.rewrite.rules.softmax import LOG_SOFTMAX, LOGSUMEXP, any_of, shifted
from jax_ops._src.rewrite.rules.tails import Tail, is_plain, tails
from jax_ops._src.rewrite.term import Term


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
    for term, tail in tails(root, "add", "sub", "gather"):
        ways = _by_target, _by_gather, _by_difference
        for found in (found for way in ways for found in way(root, term, tail)):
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
    return is_plain(term) and term.number > 0


def _fits(loss: Loss) -> bool:
    if isinstance(loss.labels, Labels) and axes.without(loss.labels.indices.axes, loss.examples):
        return False
    return bool(loss.classes) and loss.tail.fits(loss.root, loss.examples, loss.classes)


def _by_gather(root: Term, term: Term, tail: Tail) -> Iterator[Loss]:
    if picked := gathered(term):
        log_p, labels = picked
        found = log_p.op == "sub" and any_of(LOG_SOFTMAX, log_p)
        if found and axes.are_same(found.over, labels.classes):
            subject = log_p.unrounded.node
            yield Loss(root, subject, found.args[0], labels.classes, labels, tail.times(-1))


def _differences(term: Term) -> Iterator[tuple[int, Term, Term]]:
    """Each way to see it as a sign times one term less another."""
    negated = [(a, b.args[0]) for a, b in term.either_way("add") if b.op == "neg"]
    for first, second in term.either_way("sub")[:1] or negated:
        yield from ((1, first, second), (-1, second, first))


def _unshifted_logsumexp(x: jax.Array) -> jax.Array:
    return jnp.log(jnp.sum(jnp.exp(x)))


def _logsumexp_of(total: Term, picked_from: Term) -> match.Match | None:
    """The logits, if `total` is the logsumexp of the array that the label picks from."""
    if found := match.along_rows(_unshifted_logsumexp, total, picked_from):
        # Without a shift it overflows, and so gives other results than the op.
        logits = any_of((shifted,), picked_from)
        return logits if logits and axes.are_same(logits.over, found.over) else None
    return any_of(LOGSUMEXP, total, picked_from)


def _by_difference(root: Term, term: Term, tail: Tail) -> Iterator[Loss | Refusal]:
    subject = term.unrounded.node
    for sign, total, pick in _differences(term):
        if picked := gathered(pick):
            array, labels = picked
            found = _logsumexp_of(total, array)
            if found and axes.are_same(found.over, labels.classes):
                logits = found.args[0]
                yield Loss(root, subject, logits, labels.classes, labels, tail.times(sign), True)
        elif pick.op in ("reduce_sum", "dot_general") and any_of(LOGSUMEXP, total):
            reason = "it counts the logsumexp even where the targets are 0, and the op does not"
            yield Refusal(subject, reason)


def _targets(tail: Tail, classes: Axes) -> tuple[Term, Tail] | None:
    """The one step that differs by class, and the tail with all that does not."""
    places = [place for place, (_, term) in enumerate(tail.steps) if term.varies(classes)]
    if len(places) != 1:
        return None
    (place,) = places
    op, target = tail.steps[place]
    # A later selection could hide a factor that is not finite.
    if op != "mul" and (place, op) != (0, True):
        return None
    tail = tail._replace(steps=(*tail.steps[:place], *tail.steps[place + 1 :]))
    while op == "mul" and (ways := [w for w in target.scalings() if not w[1].varies(classes)]):
        (inner, factor), *_ = ways
        target, tail = inner, tail.after(str(target.op), factor)
    return target, tail


def _by_target(root: Term, log_p: Term, tail: Tail) -> Iterator[Loss | Refusal]:
    found = any_of(LOG_SOFTMAX, log_p) if log_p.op == "sub" and tail.summed and tail.steps else None
    if not found or axes.without(found.over, tail.summed):
        return
    subject, classes = log_p.unrounded.node, found.over
    if not (parts := _targets(tail.times(-1), classes)):
        return
    target, tail = parts
    labels = one_hot(target.unrounded)
    stored = target.op is None and target.dtype in FLOATS
    if labels and axes.are_same(labels.classes, classes):
        yield Loss(root, subject, found.args[0], labels.classes, labels, tail)
    elif stored and target.covers(log_p) and log_p.covers(target):
        yield Loss(root, subject, found.args[0], classes, target, tail)
    else:
        yield Refusal(
            subject, "XLA makes its targets as it reads them, and the op would store them"
        )
