"""The benchmark's machinery, on tiny shapes. Nothing here asserts a time."""

import dataclasses
import itertools
import types

import pytest

from benchmarks import activations, hinge, losses, measure, patches, report, roi
from benchmarks.workload import OURS

TINY = [
    hinge._workload(hinge.Row("hinge/conv", 2, 3, 4, (5, 6), 3, 2), -1),
    hinge._workload(hinge.Row("hinge/forest", 5, 3, 4, (), None, 2, "fern", (2,)), -1),
    losses._workload(losses.Row("xent/planes", (2, 3, 4), "float32", None, 1)),
    roi._workload(roi.Row("roi/sensitive", "ps_roi_align", 2, 98, (9, 8), 3, axis=1)),
    patches._workload(patches.Row("im2col/planar", 2, 3, None, (5, 6), 3, 2, 1, axis=1)),
    activations._activation("mish", (3, 5), "float32", None),
]


def measured(workload, peers=True):
    anywhere = {name: f for name, f in workload.contenders.items() if "cuda" not in name}
    changes = {"contenders": anywhere, "torch_contenders": {}, "queue_seconds": 1e-4}
    workload = dataclasses.replace(workload, **changes)
    with measure.Compiler() as compiler:
        trial = measure.Trial(workload, peers, compiler)
    return trial.measure()


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.name)
def test_contenders_agree_and_are_reported(workload):
    contenders = measured(workload)
    assert all(passes["both"]["error"] < 1e-5 for passes in contenders.values())
    row = vars(workload) | {"contenders": contenders, "target": (0, 0)}
    assert "**missed**" in report.markdown({"setting": {}, "workloads": {workload.name: row}})


def test_a_wrong_result_is_not_timed():
    workload = TINY[1]
    wrong = {**workload.contenders, OURS: lambda *args: 1.01 * workload.contenders[OURS](*args)}
    with pytest.raises(RuntimeError, match=r"jax_ops is off by 1\.0e-02"):
        measured(dataclasses.replace(workload, contenders=wrong), peers=False)


def test_a_slow_first_call_is_only_a_warm_up(monkeypatch):
    clock, costs = [0.0], itertools.chain([5.0], itertools.repeat(1e-5))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def advance(seconds):
        clock[0] += seconds

    times = measure.milliseconds(
        {"op": lambda: advance(next(costs))}, lambda _: advance(2e-5), 1e-4
    )
    assert times["op"] < 0.02  # A single call, with its wait, would take 0.03.
