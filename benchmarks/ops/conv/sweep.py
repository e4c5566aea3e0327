"""Times each pass of a convolution layer under each form that applies to it."""

import dataclasses
import functools
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import jax
from jax import lax

from benchmarks.harness import device, measure
from benchmarks.ops.conv import rows
from benchmarks.ops.conv.layer import Layer
from jax_ops._src.conv import forms, rule
from jax_ops._src.conv.passes import KERNEL, Operands, Pass
from jax_ops._src.core.windows import Window

QUEUE_SECONDS = 0.005


def _operands(layer: Layer, x: Any, kernel: Any, y: Any) -> Operands:
    return Operands(y, kernel, x) if layer.transposed else Operands(x, kernel, y)


def passes(layer: Layer) -> dict[str, Pass]:
    """The passes of a layer with channels last, on abstract arrays, by the array that they make."""
    arrays = _operands(layer, *(jax.ShapeDtypeStruct(shape, layer.dtype) for shape in layer.shapes))
    window = Window(layer.size, layer.stride, layer.dilation, tuple((p, p) for p in layer.padding))
    precision = (lax.Precision.DEFAULT,) * 2
    return {
        name: Pass(arrays, wanted, window, layer.groups, precision)
        for wanted, name in enumerate(Operands._fields)
    }


def _may_win(p: Pass, form: str) -> bool:
    """Each form on cuDNN takes seconds to compile, so those without a reason are left out."""
    window, channels = p.window, p.fans[0]
    reasons = {
        "columns": p.groups == 1 and not window.overlaps,
        "blocks": 8 < channels < 32,
        "folded": 8 < channels < 32,
        "interleaved": p.groups == 1 and p.wanted == KERNEL,
        "flat": p.groups == 1 and channels >= 32,
        "narrow": max(p.fans) > 1 or p.groups == 1,
    }
    return reasons.get(form, True) or form == rule.choose(p)


def _compute(p: Pass, form: str, *given: jax.Array) -> jax.Array:
    arrays = Operands._make((*given[: p.wanted], p.result, *given[p.wanted :]))
    return forms.FORMS[form](dataclasses.replace(p, arrays=arrays))


class Sweep(measure.Trial):
    """A layer's trial, with a program for each pass and form besides.

    Attributes:
      figures: For each pass and form: time, scratch space, and error against "direct".
    """

    needed = ()  # If the form that the rule chooses is wrong, the others still count.

    def __init__(
        self,
        name: str,
        layer: Layer,
        only: Collection[str] | None,
        peers: bool,
        compiler: measure.Compiler,
    ) -> None:
        super().__init__(rows.workload(name, layer), peers, compiler)
        self.layer, self.passes = layer, passes(layer)
        self.figures: measure.Figures = {which: {} for which in self.passes}
        self.jobs: dict[str, dict[str, Future]] = {which: {} for which in self.passes}
        for which, p in self.passes.items():
            for form in filter(functools.partial(_may_win, p), forms.applicable(p)):
                if only is None or form in ("direct", *only):
                    with measure.recording(self.failures, f"{which}, {form}"):
                        function = functools.partial(_compute, p, form)
                        self.jobs[which][form] = self.start(function, *p.given)

    def _given(self) -> dict[str, list[jax.Array]]:
        cotangent, x, kernel = self.operands()["both"]
        arrays = _operands(self.layer, x, kernel, cotangent)
        return {w: dataclasses.replace(p, arrays=arrays).given for w, p in self.passes.items()}

    def check(self) -> None:
        super().check()
        places = _operands(self.layer, 1, 2, 0)._asdict()  # Among the result and the gradients.
        for which, given in self._given().items():
            expected = self.jobs[which]["direct"].result()[0](*given)
            for form, job in self.jobs[which].items():
                with measure.recording(self.failures, f"{which}, {form}"):
                    program = job.result()[0]
                    self.figures[which][form] = {
                        "error": self.error(form, places[which], program(*given), expected),
                        "scratch_bytes": program.memory_analysis().temp_size_in_bytes,
                    }

    def time_jax(self) -> measure.Figures:
        whole = super().time_jax()
        for which, given in self._given().items():
            jobs, found = self.jobs[which], self.figures[which]
            calls = {form: functools.partial(jobs[form].result()[0], *given) for form in found}
            for form, ms in measure.milliseconds(
                calls, jax.block_until_ready, QUEUE_SECONDS
            ).items():
                found[form]["ms"] = ms
        return whole

    def profile(self, always: bool = False) -> None:
        super().profile(always)
        calls = {
            (which, form): functools.partial(self.jobs[which][form].result()[0], *given)
            for which, given in self._given().items()
            for form, own in self.figures[which].items()
            if own["ms"] < measure.LONG_MS
        }
        for (which, form), kernels in device.trace(calls, jax.block_until_ready).items():
            self.figures[which][form]["device_ms"] = device.milliseconds(kernels)
