"""A softmax cross entropy, from before any cast of its logits to the last factor behind it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.cross_entropy.api import cross_entropy
from jax_ops._src.rewrite import axes, forms
from jax_ops._src.rewrite.axes import Layout
from jax_ops._src.rewrite.graph import Node, is_spent
from jax_ops._src.rewrite.rule import Found, Refusal, Replacement, call
from jax_ops._src.rewrite.rules import own_loss
from jax_ops._src.rewrite.rules.conv import convolutions
from jax_ops._src.rewrite.rules.ends import tangent_only, with_ends
from jax_ops._src.rewrite.rules.labels import Labels
from jax_ops._src.rewrite.rules.losses import Loss, losses
from jax_ops._src.rewrite.rules.softmax import is_product
from jax_ops._src.rewrite.rules.weighting import Weighting
from jax_ops._src.rewrite.term import Term, Values

LARGE = 2**22  # Fewer logits stay in the cache, where one more pass over them costs little.
FUSED = ("add", "sub", "mul", "div", "neg", "max", "min", "select_n", "tanh", "log", "slice", "pad")


class Source(NamedTuple):
    """Where a loss gets its logits.

    Attributes:
      examples: The layout of the op's labels, weights and results.
      loss: `(values, labels, **options)`, the op.
      logit: `(values, labels)`, the values for `loss` to go on from, and each example's logit at
        its label. It is only needed where that label is 0, or for `"frozen"` ones the last class.
      options: For `explain` to show.
    """

    name: str
    inputs: Sequence[Node]
    examples: Layout
    loss: Callable[..., jax.Array]
    logit: Callable[[Values, jax.Array], tuple[Values, jax.Array]]
    options: dict[str, Any]


def find(root: Term) -> Found:
    yield from own_loss.find(root)
    for loss in losses(root):
        if isinstance(loss, Refusal):
            yield loss
        elif _is_masked(loss.logits.node):
            yield Refusal(
                loss.subject, "it masks classes with -inf, where the op has its own rules"
            )
        elif _are_fused(loss):
            yield Refusal(
                loss.subject, "XLA makes its logits as it reads them, and the op would store them"
            )
        else:
            yield replacement(loss, _stored(loss))


def _is_masked(node: Node, steps: int = 8) -> bool:
    """Whether the last steps before it bring in -inf, so that a label may well meet one."""
    op, args, _, value = node.form
    if op == "log" or (op == "constant" and value == -math.inf):
        return True
    passes = op in (*FUSED, *forms.MOVES, "round") and steps > 0
    return passes and any(_is_masked(arg, steps - 1) for arg in args)


def _are_fused(loss: Loss) -> bool:
    """Whether the logits are large and come from an op that XLA fuses, but for a layer's bias."""
    x, size = loss.logits, axes.size(loss.logits.axes)
    if (isinstance(size, int) and size < LARGE) or x.op not in FUSED:
        return False
    return not (is_product(x, loss.classes) or any(convolutions(x)))


def has_indices(loss: Loss) -> bool:
    """Whether it suits a source that takes no probabilities, and has only class 0's logit."""
    return isinstance(loss.labels, Labels) and not (loss.apart and loss.labels.outside == "frozen")


def _stored(loss: Loss) -> Source:
    x, examples = loss.logits, [(axis,) for axis in loss.examples]
    axis = min(map(x.axes.index, axes.flat(loss.classes)))
    layout = [*examples[:axis], loss.classes, *examples[axis:]]
    # Otherwise XLA has to copy them before the kernel can put the gradient in their place.
    overwrite = is_spent(x.node, [loss.subject, loss.root.node])

    def op(values: Values, labels: jax.Array | None, **options: Any) -> jax.Array:
        target: Any = loss.labels.read(values, *layout) if isinstance(loss.labels, Term) else labels
        logits = x.read(values, *layout)
        logits = logits.astype("float64") if loss.subject.aval.dtype == "float64" else logits
        return cross_entropy(logits, target, axis=axis, overwrite_logits=overwrite, **options)

    def logit(values: Values, labels: jax.Array) -> tuple[Values, jax.Array]:
        whole, first, last = with_ends(x.read(values, *layout), axis)
        found = jnp.where(labels == 0, first.squeeze(axis), last.squeeze(axis))
        return {**values, x.node: x.placed(whole, layout)}, found

    return Source("cross_entropy", [x.node], examples, op, logit, {"overwrite_logits": overwrite})


def _evaluate(loss: Loss, source: Source, values: Values, implementation: Implementation) -> Any:
    weighting = Weighting(loss.root, loss.subject, loss.tail, source.examples, values)
    op = functools.partial(
        source.loss, ignore_index=None, implementation=implementation, **_front(loss)
    )
    if not isinstance(loss.labels, Labels):
        return weighting.inside(functools.partial(op, values, None))

    # The op gets labels that are in range, and what the program makes of the others is put back.
    given, outside = loss.labels.indices.read(values, *source.examples), loss.labels.outside
    given = given.astype("int32") if given.dtype.itemsize < 4 else given
    labels = jnp.clip(given, 0, axes.size(loss.classes) - 1)
    valid = labels == given
    if outside in ("zero", "nearest"):
        counted = valid if outside == "zero" else None
        return weighting.inside(functools.partial(op, values, labels), counted)
    if outside == "frozen" and not loss.apart:
        each = op(values, labels, reduction="none")
        return weighting.outside(jnp.where(valid, each, lax.stop_gradient(each)))
    missing = jnp.where(valid, 0, jnp.nan if outside == "nan" else 0).astype(weighting.dtype)
    if loss.apart:  # This undoes the label's part of the gradient, and leaves the logsumexp's.
        labels = jnp.where(valid, labels, 0) if outside == "nan" else labels
        values, logit = source.logit(values, labels)
        logit = logit.astype(weighting.dtype)
        logit = loss.softcap * jnp.tanh(logit / loss.softcap) if loss.softcap else logit
        missing += jnp.where(valid, 0, tangent_only(logit / (loss.temperature or 1)))
    result = weighting.inside(functools.partial(op, values, labels), None if loss.apart else valid)
    return result + weighting.outside(missing)


def _front(loss: Loss) -> dict[str, float]:
    options = {"softcap": loss.softcap, "temperature": loss.temperature}
    return {name: value for name, value in options.items() if value}


def replacement(loss: Loss, source: Source) -> Replacement:
    tail = loss.tail
    labels = loss.labels.indices if isinstance(loss.labels, Labels) else loss.labels
    text = call(source.name, **tail.options(loss.root), **_front(loss), **source.options)
    inputs = [*source.inputs, *(term.node for term in (labels, *tail.terms))]
    return Replacement(loss.subject, text, inputs, lambda *args: [_evaluate(loss, source, *args)])
