"""Maximum and average pooling by `lax.reduce_window`."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jax_ops._src.core import windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.pool.api import avg_pool, max_pool
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.rule import Found, Refusal, Replacement, call
from jax_ops._src.rewrite.rules.images import Images
from jax_ops._src.rewrite.term import Term, Values

WINDOW = {"kernel_size": "window_dimensions", "stride": "window_strides", "padding": "padding"}


def find(root: Term) -> Found:
    if root.op == "reduce_window_max":
        yield from _pool(root, root, max_pool)
    elif root.op == "reduce_window_sum" and root.operands[0].form.op != "constant":
        # A sum may be a count that has to be exact, which an average times the window is not.
        yield Refusal(root.unrounded.node, "it is not divided by the size of its window")
    else:
        for total, other in root.scalings():
            if total.op == "reduce_window_sum" and total.covers(root):
                yield from _average(root, total, other)


def _average(root: Term, total: Term, other: Term) -> Found:
    taps = math.prod(total.params["window_dimensions"])
    if other.number is not None and isinstance(taps, int):
        wanted = taps if root.op == "div" else 1 / taps
        if other.number == float(root.unrounded.dtype.type(wanted)):
            yield from _pool(root, total, avg_pool)
    elif root.op == "div" and _counts_pixels(other, total):
        yield from _pool(root, total, avg_pool, count_include_pad=False)


def _windowed(term: Term) -> list[int]:
    each = zip(*(term.params[name] for name in WINDOW.values()), strict=True)
    return [place for place, window in enumerate(each) if window != (1, 1, (0, 0))]


def _counts_pixels(count: Term, total: Term) -> bool:
    """Whether it is the same pool of ones, in which no window holds padding alone."""
    if count.op != "reduce_window_sum" or count.operands[0].form.value != 1:
        return False

    def described(term: Term) -> list[Any]:
        names = *WINDOW.values(), "base_dilation", "window_dilation"
        columns = *(term.params[name] for name in names), term.operands[0].aval.shape
        layout = term.layout
        return [(axes.flat(layout[p]), *(c[p] for c in columns)) for p in _windowed(term)]

    sizes = zip(total.params["window_dimensions"], total.params["padding"], strict=True)
    plain = all(d == 1 for d in count.params["base_dilation"])
    return plain and described(count) == described(total) and all(max(p) < k for k, p in sizes)


def _pool(root: Term, window: Term, op: Callable[..., jax.Array], **options: Any) -> Found:
    params, subject, places = window.params, window.unrounded.node, _windowed(window)
    options = {n: tuple(params[own][p] for p in places) for n, own in WINDOW.items()} | options
    if any(d != 1 for d in (*params["base_dilation"], *params["window_dilation"])):
        yield Refusal(subject, "it is dilated")
    elif any(isinstance(n, int) and n < 0 for pair in params["padding"] for n in pair):
        yield Refusal(subject, "its padding is negative")
    elif not 1 <= len(places) <= windows.MAX_RANK:
        yield Refusal(subject, "the op takes windows over 1 to 3 axes")
    else:
        (operand,), layout = window.operands, window.layout
        pixels = {place: axes.fresh([operand.aval.shape[place]]) for place in places}
        whole = [pixels.get(place, group) for place, group in enumerate(layout)]
        x = window.at(operand, *whole)
        if axes.without(axes.flat(*whole), x.axes):
            return
        images = Images.of(x, list(pixels.values()))

        def build(values: Values, implementation: Implementation) -> list[jax.Array]:
            array = x.read(values, *images.layout(list(pixels.values()))).astype(subject.aval.dtype)
            y = op(
                array, channel_axis=images.channel_axis, implementation=implementation, **options
            )
            return [root.placed(y, images.layout([layout[place] for place in places]))]

        shown = {name: value for name, value in options.items() if name != "padding"}
        yield Replacement(subject, call(op.__name__, **shown), [x.node], build)
