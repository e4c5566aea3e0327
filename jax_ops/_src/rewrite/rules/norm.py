"""Batch, group and instance norm, with the residual and the activation that follow."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.norm.api import batch_norm, group_norm
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.rule import Found, Refusal, Replacement, call
from jax_ops._src.rewrite.rules.activations import Activation, activation
from jax_ops._src.rewrite.rules.images import follows_convolution
from jax_ops._src.rewrite.rules.normalised import Normalised, Stages, normalised
from jax_ops._src.rewrite.term import Term, Values

# The axes of `x` in their order, as letters: `r` is reduced, and `k` is kept. A capital means that
# a parameter varies along it. With each, whether it is a batch norm, and has its channels last.
LAYOUTS = (
    ("(?P<batch>r)(?P<pixels>r*)(?P<groups>[kK]+)", True, True),
    ("(?P<batch>r+)(?P<groups>[kK]+)(?P<pixels>r+)", True, False),
    ("(?P<batch>[kK]*)(?P<pixels>r+)(?=[kKR])(?P<groups>[kK]*)(?P<within>[rR]*)", False, True),
    ("(?P<batch>[kK]*?)(?P<groups>K|k(?=r)|(?=R))(?P<within>R*)(?P<pixels>r+)", False, False),
)
ONE_EXAMPLE = "(?P<groups>K+)(?P<pixels>r+)", True, False  # With given statistics.


class _Layout(NamedTuple):
    over_batch: bool
    last: bool
    batch: Axes = ()
    pixels: Axes = ()
    groups: Axes = ()
    within: Axes = ()


def find(root: Term) -> Found:
    yield from _find(root, activation(root), None)
    for inner, shortcut in root.either_way("add"):
        if all(term.covers(root) and term.dtype == root.dtype for term in (inner, shortcut)):
            behind = activation(inner)
            yield from _find(root, behind, shortcut) if behind.name != "linear" else ()


def _find(root: Term, behind: Activation, shortcut: Term | None) -> Found:
    """`shortcut` is added after the activation."""
    for found in normalised(behind.x) if behind.x.covers(root) else ():
        if isinstance(found, Refusal):
            yield found
            continue
        if not found.x.covers(root):
            continue
        stages, residual = (found.stages, shortcut) if shortcut else _split(found.stages, root)
        if found.own_stages == len(found.stages) and behind.x is root:
            continue  # There is nothing to add to it.
        layout = _layout(found, stages)
        if any(t.covers(root) for _, t in stages):
            continue  # The residual is scaled, or there are two.
        if layout is None:
            reason = "its axes are not those of a batch, group or instance norm"
            yield Refusal(found.subject, reason)
        elif behind.obstacle:
            yield Refusal(root.node, f"the activation stays outside: {behind.obstacle}")
        else:
            options = {} if behind.name == "linear" else {"activation": behind.name}
            more = {"alpha": behind.alpha, "add_last": shortcut is not None}
            options |= {name: value for name, value in more.items() if value}
            for each in *_before_shift(found), found:
                yield _replacement(root, each, layout, stages, residual, options)


def _before_shift(found: Normalised) -> list[Normalised]:
    """The same norm from before a bias that only moves its mean, such as a convolution's.

    The gradient of that bias then takes no pass over the data.
    """
    if found.over is None:
        return []
    return [
        found._replace(x=x, shift=shift)
        for x, shift in found.x.either_way("add")
        if x.covers(found.x) and set(shift.axes).isdisjoint(axes.flat(found.over))
    ]


def _split(stages: Stages, root: Term) -> tuple[Stages, Term | None]:
    """Takes a residual out of the stages, if only sums follow it."""
    for place, (op, term) in reversed(list(enumerate(stages))):
        if op != "add":
            break
        if term.covers(root):
            return stages[:place] + stages[place + 1 :], term
    return stages, None


def _layout(found: Normalised, stages: Stages) -> _Layout | None:
    own = found.over is not None
    varying = axes.flat(*(t.axes for t in (*(t for _, t in stages), *found.statistics * (not own))))
    order = found.x.axes
    reduced = axes.without(order, varying) if found.over is None else axes.flat(found.over)
    letters = "".join(("kr", "KR")[axis in varying][axis in reduced] for axis in order)
    for pattern, over_batch, last in LAYOUTS if own else (*LAYOUTS[:2], ONE_EXAMPLE):
        # With one reduced axis and no parameter to show the channels, it is a layer norm.
        if not over_batch and len(reduced) < 2 and "K" not in letters:
            return None
        if parts := re.fullmatch(pattern, letters):
            spans = {name: order[slice(*parts.span(name))] for name in parts.groupdict()}
            return _Layout(over_batch, last, **spans)
    return None


def _scale_and_bias(stages: Stages, values: Values, layout: list[Axes], dtype: Any) -> list[Any]:
    scale = bias = None
    for op, term in stages:
        array = term.read(values, *layout).astype(dtype)
        if op == "add":
            bias = array if bias is None else bias + array
        else:
            array = array if op == "mul" else jnp.reciprocal(array)
            scale = array if scale is None else scale * array
            bias = None if bias is None else bias * array
    return [scale, bias]


def _replacement(
    root: Term,
    found: Normalised,
    layout: _Layout,
    stages: Stages,
    residual: Term | None,
    options: dict[str, Any],
) -> Replacement:
    channels = layout.groups + layout.within
    # Flax rounds float32 parameters to the result's type. To widen them again takes a kernel each.
    stages = tuple((op, term.unrounded) for op, term in stages)
    pixels: list[Axes] = [(axis,) for axis in layout.pixels]
    pixels = pixels if len(pixels) <= windows.MAX_RANK else [layout.pixels]
    last = layout.last or follows_convolution(found.x)
    data = windows.in_layout((layout.batch,), tuple(pixels), channels, last)
    conditioned = any(axes.without(term.axes, channels) for _, term in stages)
    given = found.statistics if found.over is None else ()
    shared = found.statistics if layout.over_batch and not given else ()
    options = options if layout.over_batch else {"groups": axes.size(layout.groups), **options}

    def build(values: Values, implementation: Implementation) -> list[jax.Array]:
        x = found.x.read(values, *data).astype(checks.common_dtype(found.x.dtype, root.dtype))
        each = [layout.batch, channels] if conditioned else [channels]
        real = checks.compute_dtype(x)
        args = x, *_scale_and_bias(stages, values, each, real)
        more: dict[str, Any] = {**options} | {
            "residual": residual and residual.read(values, *data),
            "epsilon": found.epsilon,
            "channel_axis": -1 if last else 1,
            "implementation": implementation or found.implementation,
        }
        if not layout.over_batch:
            return [root.placed(group_norm(*args, **more), data)]
        statistics = [term.read(values, channels) for term in given] or None
        y, made = batch_norm(*args, statistics=statistics, **more)
        if found.shift:
            made = made._replace(mean=made.mean + found.shift.read(values, channels).astype(real))
        pairs = zip(shared, made, strict=False)
        return [root.placed(y, data), *(term.placed(array, [channels]) for term, array in pairs)]

    name = "batch_norm" if layout.over_batch else "group_norm"
    text = call(name, statistics=... if given else None, **options, residual=residual and ...)
    terms = found.x, *(term for _, term in stages), *given, residual, found.shift
    return Replacement(
        found.subject, text, [t.node for t in terms if t], build, [t.node for t in shared]
    )
