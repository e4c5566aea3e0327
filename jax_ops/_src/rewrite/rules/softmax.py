"""`softmax` and `log_softmax` of long rows that come from a product."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite import axes, match
from jax_ops._src.rewrite.rule import Found, Refusal, Replacement, call
from jax_ops._src.rewrite.rules.conv import with_bias
from jax_ops._src.rewrite.term import Term, Values
from jax_ops._src.softmax.api import log_softmax, softmax

# XLA keeps a short row on the chip, as the kernels do, and fuses it with its neighbours too.
LEAST_CLASSES = 2**15


def shifted(x: jax.Array) -> jax.Array:
    return x - lax.stop_gradient(jnp.max(x))


# Without a shift the exponential overflows, and so gives other results than the ops.
SHIFTS = (lambda x: x - jnp.max(x), shifted)
LOGSUMEXP = (
    lambda x: jax.nn.logsumexp(x),
    lambda x: jnp.log(jnp.sum(jnp.exp(x - jnp.max(x)))) + jnp.max(x),
    lambda x: jnp.log(jnp.sum(jnp.exp(shifted(x)))) + lax.stop_gradient(jnp.max(x)),
)
SOFTMAX = (
    lambda x: jax.nn.softmax(x),
    *(lambda x, s=shift: jnp.exp(s(x)) / jnp.sum(jnp.exp(s(x))) for shift in SHIFTS),
)
LOG_SOFTMAX = (
    lambda x: jax.nn.log_softmax(x),
    *(lambda x, total=total: x - total(x) for total in LOGSUMEXP),
    *(lambda x, s=shift: s(x) - jnp.log(jnp.sum(jnp.exp(s(x)))) for shift in SHIFTS),
)


def any_of(
    patterns: tuple[Callable[..., Any], ...], term: Term, x: Term | None = None
) -> match.Match | None:
    found = (match.along_rows(pattern, term, x) for pattern in patterns)
    return next((m for m in found if m and m.over and m.args[0].covers(term)), None)


def is_product(logits: Term, classes: axes.Axes) -> bool:
    """Whether they are a matrix product with at most a bias, and so hold no mask of examples."""
    products = with_bias(logits, "dot_general")
    return any(bias is None or not axes.without(bias.axes, classes) for _, bias in products)


def find(root: Term) -> Found:
    forms = (softmax, ("div", "custom_jvp_call"), SOFTMAX), (log_softmax, ("sub",), LOG_SOFTMAX)
    for op, last, patterns in forms:
        if found := root.op in last and any_of(patterns, root):
            (x,), classes = found.args, axes.size(found.over)
            if not isinstance(classes, int) or classes < LEAST_CLASSES:
                reason = f"XLA is as fast on rows of fewer than {LEAST_CLASSES} classes"
                yield Refusal(root.unrounded.node, reason)
            elif not is_product(x, found.over):
                # XLA may fuse what makes them, and the ops do not give NaN for a row of -inf.
                yield Refusal(root.unrounded.node, "its logits do not come straight from a product")
            else:
                yield _replacement(root, x, found.over, op)


def _replacement(root: Term, x: Term, classes: axes.Axes, op: Callable[..., Any]) -> Replacement:
    layout = [(axis,) for axis in x.axes]
    places = tuple(map(x.axes.index, axes.flat(classes)))

    def build(values: Values, implementation: Implementation) -> list[jax.Array]:
        logits = x.read(values, *layout).astype(root.unrounded.dtype)
        return [root.placed(op(logits, places, implementation=implementation), layout)]

    return Replacement(root.unrounded.node, call(op.__name__), [x.node], build)
