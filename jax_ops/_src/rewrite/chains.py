"""Moves batch norms into the convolutions around them, once the rules have found both.

A convolution *measures* for the norm behind it: it sums the statistics as it stores its result. It
*applies* the norm before it as it loads, and stores that norm's result only if others read it.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.norm import api as norm_api
from jax_ops._src.norm.statistics import statistics
from jax_ops._src.normed_conv import rule
from jax_ops._src.normed_conv.op import Pending, normed_conv
from jax_ops._src.rewrite import axes, forms
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.gates import Gated
from jax_ops._src.rewrite.graph import Node
from jax_ops._src.rewrite.plan import Plan
from jax_ops._src.rewrite.rule import Replacement
from jax_ops._src.rewrite.rules.conv import Layer
from jax_ops._src.rewrite.rules.norm import BatchNorm
from jax_ops._src.rewrite.schedule import Task, needed
from jax_ops._src.rewrite.term import Term, Values


class _Source(NamedTuple):
    """A norm that a convolution applies. `term` is its result, in the convolution's indices."""

    place: int
    term: Term
    layout: list[Axes]
    pending: Node


@dataclasses.dataclass(eq=False)
class _Link:
    """What a convolution does for its neighbours.

    Attributes:
      held: The places of the tasks between it and its sources, which only move their results.
    """

    sources: Sequence[_Source] = ()
    held: Sequence[int] = ()
    keeps: bool = False
    statistics: Node | None = None
    reversed: bool = False


def _part(task: Task, kind: type) -> Any:
    found = task.work.part if isinstance(task.work, Replacement) else None
    return found if isinstance(found, kind) else None


def _channel(term: Term, channels: Axes) -> tuple[Any, Any] | None:
    """The number of channels and their stride in the term's node, which tell that axis apart."""
    order, channels = term.axes, axes.flat(channels)
    for start in range(len(order)):
        if order[start : start + len(channels)] == channels:
            return axes.size(channels), axes.size(order[start + len(channels) :])
    return None


def _same_images(first: Term, second: Term, *layouts: Sequence[Axes]) -> bool:
    """Whether both are all of one node, and have the same channels."""
    sizes = {axes.size(axes.flat(*layout)) for layout in layouts}
    one, other = (
        _channel(t, layout[-1]) for t, layout in zip((first, second), layouts, strict=True)
    )
    return (
        first.node is second.node and sizes == {first.node.aval.size} and one == other is not None
    )


class _Chains:
    def __init__(self, plan: Plan, tasks: Sequence[Task]) -> None:
        self.plan, self.tasks = plan, tasks
        self.makers = {task.outputs[0]: i for i, task in enumerate(tasks) if task.outputs}
        # By the node that a task reads, however that was moved. The caller comes last.
        self.readers: dict[Node, list[int]] = collections.defaultdict(list)
        self.movers: dict[Node, list[int]] = collections.defaultdict(list)
        for place, task in enumerate([*tasks, Task(None, plan.graph.outputs, [])]):
            origins = {node.before(*forms.MOVES) for node in task.outputs}
            for node in dict.fromkeys(node.before(*forms.MOVES) for node in task.inputs):
                moves = origins == {node} and not task.has_effects
                (self.movers if moves else self.readers)[node].append(place)
        self.links: dict[int, _Link] = {}
        self.measured: dict[int, _Link] = {}  # By the norm's place.
        self.chained: set[_Link] = set()  # Those with a norm between them that makes no pass.
        for place, task in enumerate(tasks):
            if layer := _part(task, Layer):
                self._link(place, layer)
        for place, link in list(self.links.items()):
            if link not in self.chained and not _part(tasks[place], Layer).gains_alone:
                del self.links[place]
        self.measured = {
            p: link for p, link in self.measured.items() if link in self.links.values()
        }

    def _link(self, place: int, layer: Layer) -> None:
        link = self._applying(place, layer) or _Link()
        before = [self.measured.get(source.place) for source in link.sources]
        link.reversed = bool(before) and not (before[-1] and before[-1].reversed)
        self.chained.update(*((other, link) for other in before if other))
        for reader in self.readers[layer.root.node]:
            norm = _part(self.tasks[reader], BatchNorm) if reader < len(self.tasks) else None
            if not norm or not norm.is_half or norm.given:
                continue
            if _same_images(norm.x, layer.root, norm.data, layer.result):
                link.statistics = link.statistics or Node(None)
                self.measured[reader] = link
        if link.sources or link.statistics:
            self.links[place] = link

    def _source(self, place: int, term: Term, layout: list[Axes]) -> _Source | None:
        """The norm that gives a term, if the task at that place is the first to read it."""
        maker = self.makers.get(term.node)
        norm = None if maker is None else _part(self.tasks[maker], BatchNorm)
        if maker is None or not norm or not norm.is_half or self.readers[term.node][0] != place:
            return None
        if not _same_images(term, norm.root, layout, norm.data):
            return None
        return _Source(maker, term, layout, Node(None, term.node.step))

    def _applying(self, place: int, layer: Layer) -> _Link | None:
        x, layout = layer.x, layer.image
        if x.dtype != layer.root.dtype or layer.kernel.node is x.node:
            return None
        if source := self._source(place, x, layout):
            held = [mover for mover in self.movers[x.node] if mover < place]
            return _Link([source], held, keeps=len(self.readers[x.node]) > 1)
        if x.node.form.op != "concatenate" or self.readers[x.node] != [place]:
            return None
        joins, halves = x.node.form.params["dimension"], x.node.form.args
        if len(halves) != 2 or x.layout[joins] != axes.flat(layout[-1]):
            return None
        sources = []
        for half in halves:
            channels = axes.fresh([half.aval.shape[joins]])
            term = x.at(half, *x.layout[:joins], channels, *x.layout[joins + 1 :])
            source = self._source(self.makers.get(x.node, -1), term, [*layout[:-1], channels])
            if not source or len(self.readers[term.node]) > 1 or term.dtype != x.dtype:
                return None
            sources.append(source)
        first, second = (_part(self.tasks[source.place], BatchNorm) for source in sources)
        whole = halves[0].aval.shape[joins] % rule.PACK == 0
        return _Link(sources) if whole and first is not second and first.joins(second) else None

    def _with_gates(self) -> tuple[list[Task], dict[int, Node]]:
        """The tasks with norms folded into gates, and what stands for each such norm."""
        tasks, pending = list(self.tasks), {}
        for place, task in enumerate(self.tasks):
            norm = _part(task, BatchNorm)
            readers = self.readers[task.outputs[0]] if norm else []
            if not norm or len(tasks) in readers:
                continue
            if gated := Gated.of(norm, [tasks[reader] for reader in readers]):
                pending[place] = gated.pending
                for reader in readers:
                    tasks[reader] = gated.reading(tasks[reader])
        return tasks, pending

    def rewritten(self) -> list[Task]:
        given, gated = self._with_gates()
        pending = gated | {s.place: s.pending for link in self.links.values() for s in link.sources}
        held = {place for link in self.links.values() for place in link.held}
        tasks = []
        for place, task in enumerate(given):
            if link := self.links.get(place):
                tasks += [self._convolution(task, link), *(self.tasks[p] for p in link.held)]
            elif place in pending or place in self.measured:
                measured = self.measured.get(place, _Link()).statistics
                tasks.append(self._norm(task, measured, pending.get(place), place in gated))
            elif place not in held:
                tasks.append(task)
        return needed(self.plan, tasks)

    def _norm(self, task: Task, measured: Node | None, pending: Node | None, gated: bool) -> Task:
        """With `pending`, it gives that in the place of its result, for a gate or a convolution."""
        found, norm = task.work, _part(task, BatchNorm)
        assert isinstance(found, Replacement)
        notes = ["measured by the convolution before it"] * bool(measured)
        notes += [f"applied by the {'gate' if gated else 'convolution'} behind it"] * bool(pending)
        verdict = self.plan.verdicts[found.subject]
        self.plan.verdicts[found.subject] = verdict._replace(call=", ".join([found.call, *notes]))

        def build(values: Values, implementation: Implementation) -> list[Any]:
            implementation = implementation or norm.implementation
            options, given = norm.call(values, measured and values[measured])
            if given.mean is None:
                x, *made = statistics(given.x, implementation)
                options, given = norm.call(values, made)
                given = given._replace(x=x)
            shared = norm.shared(values, given.mean, given.variance)
            if pending:
                return [Pending(options, given), *shared]
            options = dataclasses.replace(options, measured=True)
            y = norm_api.evaluate(options, implementation, given)[0]
            return [norm.root.placed(y, norm.data), *shared]

        more = [measured] if measured else []
        work = dataclasses.replace(found, inputs=[*found.inputs, *more], build=build)
        return Task(work, [*task.inputs, *more], [pending or task.outputs[0], *task.outputs[1:]])

    def _convolution(self, task: Task, link: _Link) -> Task:
        found, layer = task.work, _part(task, Layer)
        assert isinstance(found, Replacement)
        norms = [_part(self.tasks[source.place], BatchNorm) for source in link.sources]

        def applied(values: Values, source: _Source, norm: BatchNorm) -> Pending:
            def moved(array: jax.Array | None) -> jax.Array | None:
                if array is None:
                    return None
                made = {source.term.node: norm.root.placed(array, norm.data)}
                return source.term.read(made, *source.layout)

            options, given = values[source.pending]
            return Pending(
                options, given._replace(x=moved(given.x), residual=moved(given.residual))
            )

        def build(values: Values, implementation: Implementation) -> list[Any]:
            x = [applied(values, *pair) for pair in zip(link.sources, norms, strict=True)]
            y, a, *made = normed_conv(
                x or layer.x.read(values, *layer.image).astype(layer.root.dtype),
                layer.kernel.read(values, *layer.weights),
                layer.window,
                layer.groups,
                keeps=link.keeps,
                measures=link.statistics is not None,
                reversed=link.reversed,
                implementation=implementation,
            )
            kept = [layer.x.placed(a, layer.image)] if link.keeps else []
            return [layer.root.placed(y, layer.result), *kept, *[made] * bool(link.statistics)]

        inputs = [*([s.pending for s in link.sources] or [layer.x.node]), layer.kernel.node]
        also = [*[layer.x.node] * link.keeps, *filter(None, [link.statistics])]
        work = dataclasses.replace(found, inputs=inputs, build=build, also=also)
        at_hand = dict(zip(found.inputs, task.inputs, strict=True))
        return Task(work, [at_hand.get(node, node) for node in inputs], [task.outputs[0], *also])


def chained(plan: Plan, tasks: Sequence[Task]) -> Sequence[Task]:
    return _Chains(plan, tasks).rewritten() if any(_part(t, Layer) for t in tasks) else tasks
