"""Batch, group and instance norm, with the residual and the activation that follow."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays
from jax_ops._src.norm.api import checked, evaluate, group_norm
from jax_ops._src.norm.options import Operands, Options
from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes, Layout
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
MOST_SHIFTS = 3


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
            for each in _before_shifts(found, layout):
                yield _replacement(root, each, layout, stages, residual, options)


def _before_shifts(found: Normalised, layout: _Layout) -> Iterator[Normalised]:
    """The same norm from before sums that only move each channel, the earliest first, and itself.

    Such are a convolution's bias and a time embedding. Their gradients then take no pass.
    """
    pixels = layout.pixels + layout.batch * layout.over_batch
    for x, shift in found.x.either_way("add") if len(found.shifts) < MOST_SHIFTS else ():
        if found.over is not None and x.covers(found.x) and not shift.varies(pixels):
            yield from _before_shifts(found._replace(x=x, shifts=(*found.shifts, shift)), layout)
    yield found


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


@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """A norm that was found, as a call of the op.

    Attributes:
      options: The keywords for its activation, and for when the residual is added.
    """

    root: Term
    found: Normalised
    layout: _Layout
    stages: Stages
    residual: Term | None
    options: dict[str, Any]

    @property
    def x(self) -> Term:
        return self.found.x

    @property
    def channels(self) -> Axes:
        return self.layout.groups + self.layout.within

    @functools.cached_property
    def last(self) -> bool:
        return self.layout.last or follows_convolution(self.x)

    @property
    def data(self) -> Layout:
        """The layout in which the op takes `x`."""
        pixels: list[Axes] = [(axis,) for axis in self.layout.pixels]
        pixels = pixels if len(pixels) <= windows.MAX_RANK else [self.layout.pixels]
        return windows.in_layout((self.layout.batch,), tuple(pixels), self.channels, self.last)

    @property
    def given(self) -> tuple[Term, ...]:
        """The statistics, if they are not those of `x`."""
        return self.found.statistics if self.found.over is None else ()

    @property
    def made(self) -> tuple[Term, ...]:
        """Those that the op gives, and that the program may read elsewhere too."""
        return self.found.statistics if self.layout.over_batch and not self.given else ()

    @property
    def shifts(self) -> Stages:
        """Those that the mean does not cancel."""
        return tuple(("add", t) for t in self.found.shifts if t.varies(self.layout.within))

    @property
    def implementation(self) -> Implementation:
        return self.found.implementation

    def parameters(self, stages: Stages, values: Values, x: jax.Array) -> list[Any]:
        conditioned = any(axes.without(term.axes, self.channels) for _, term in stages)
        each = [self.layout.batch, self.channels] if conditioned else [self.channels]
        return _scale_and_bias(stages, values, each, checks.compute_dtype(x))

    def arguments(self, values: Values) -> tuple[list[Any], dict[str, Any]]:
        """`x`, the scale and the bias, and the keywords that both ops take."""
        dtype = checks.common_dtype(self.x.dtype, self.root.dtype)
        x = self.x.read(values, *self.data).astype(dtype)
        return [x, *self.parameters(self.stages, values, x)], {
            **self.options,
            "residual": self.residual and self.residual.read(values, *self.data),
            "epsilon": self.found.epsilon,
            "channel_axis": -1 if self.last else 1,
        }

    def build(self, values: Values, implementation: Implementation) -> list[jax.Array]:
        args, keywords = self.arguments(values)
        _, keywords["shift"] = self.parameters(self.shifts, values, args[0])
        y = group_norm(*args, **keywords, implementation=implementation or self.implementation)
        return [self.root.placed(y, self.data)]


class BatchNorm(Norm):
    @property
    def is_half(self) -> bool:
        """Whether its images have one half type, and their channels last."""
        dtypes = {term.dtype for term in (self.x, self.root, self.residual) if term}
        return self.last and dtypes == {self.x.dtype} and self.x.dtype.itemsize == 2

    def joins(self, other: "BatchNorm") -> bool:
        """Whether one call can do for the channels of both."""
        one, two = ((n.options, n.found.epsilon, [s for s, _ in n.stages]) for n in (self, other))
        return one == two and not (self.residual or other.residual)

    def call(self, values: Values, statistics: Arrays | None = None) -> tuple[Options, Operands]:
        """`statistics` are those of `x`, if they are known."""
        args, keywords = self.arguments(values)
        given = [term.read(values, self.channels) for term in self.given]
        return checked(*args, given or statistics, **keywords)  # type: ignore[call-arg]

    def shared(self, values: Values, mean: jax.Array, variance: jax.Array) -> list[jax.Array]:
        """The arrays of `made`."""
        for shift in self.found.shifts:
            mean += shift.read(values, self.channels).astype(mean.dtype)
        pairs = zip(self.made, (mean, variance), strict=False)
        return [term.placed(array, [self.channels]) for term, array in pairs]

    def build(self, values: Values, implementation: Implementation) -> list[jax.Array]:
        options, given = self.call(values)
        y, mean, variance = evaluate(options, implementation or self.implementation, given)
        return [self.root.placed(y, self.data), *self.shared(values, mean, variance)]


def _replacement(
    root: Term,
    found: Normalised,
    layout: _Layout,
    stages: Stages,
    residual: Term | None,
    options: dict[str, Any],
) -> Replacement:
    # Flax rounds float32 parameters to the result's type. To widen them again takes a kernel each.
    stages = tuple((op, term.unrounded) for op, term in stages)
    found = found._replace(shifts=tuple(term.unrounded for term in found.shifts))
    name, kind = ("batch_norm", BatchNorm) if layout.over_batch else ("group_norm", Norm)
    options = options if layout.over_batch else {"groups": axes.size(layout.groups), **options}
    norm = kind(root, found, layout, stages, residual, options)
    arrays = {"shift": ... if norm.shifts else None, "residual": residual and ...}
    text = call(name, statistics=... if norm.given else None, **options, **arrays)
    terms = found.x, *(term for _, term in stages), *norm.given, residual, *found.shifts
    inputs, also = [t.node for t in terms if t], [t.node for t in norm.made]
    return Replacement(found.subject, text, inputs, norm.build, also, norm)
