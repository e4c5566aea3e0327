"""Time on the device. Without a GPU, a made-up card takes the profiler's place."""

import dataclasses
import types

import jax
import pytest

from benchmarks.harness import device, measure, results, schedule, torch_peers
from benchmarks.harness.run import Run
from benchmarks.harness.workload import OURS, PASSES, REFERENCE
from tests.benchmarks.rows import relu


@pytest.mark.parametrize(
    ("intervals", "length"),
    [
        ([], 0),
        ([(0, 2), (5, 6)], 3),
        ([(0, 2), (2, 3)], 3),
        ([(1, 4), (0, 2)], 4),
        ([(0, 10), (1, 2), (3, 4), (9, 11)], 11),
        ([(-3, -1), (-3, -1), (4, 4)], 2),
    ],
)
def test_the_union_counts_an_overlap_once_and_a_gap_not_at_all(intervals, length):
    assert device.union(intervals) == length


def plane(name, lines):
    """A plane of a trace as text, from each line's events: a name, a start and an end in ns."""
    names = list({event[0] for events in lines.values() for event in events})
    text = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, name in enumerate(names, 1)
    )
    for place, (title, events) in enumerate(lines.items()):
        listed = " ".join(
            f"events {{ metadata_id: {names.index(name) + 1} offset_ps: {int(1000 * start)} "
            f"duration_ps: {int(1000 * (end - start))} }}"
            for name, start, end in events
        )
        text += f' lines {{ id: {place} name: "{title}" {listed} }}'
    return f'planes {{ name: "{name}" {text} }}'


@pytest.fixture
def made_up_card(monkeypatch):
    """Adds a GPU to the host's real trace. Its clock is 1 ms early, and a call takes it 3 µs."""

    def from_file(path):
        planes = jax.profiler.ProfileData.from_file(path).planes
        events = (event for plane in planes for line in plane.lines for event in line.events)
        spans = [(e.name, e.start_ns, e.end_ns) for e in events if e.name == device.QUEUE]
        calls = [start - 1e6 + 1e4 * i for _, start, _ in spans for i in range(device.CALLS)]
        warm_ups = [("fusion_1", start - 7e6, start - 6e6) for _, start, _ in spans]
        lines = {
            "Stream #7(Compute)": warm_ups + [("fusion_1", t, t + 2000) for t in calls],
            "Stream #8(MemcpyD2D)": [("MemcpyD2D", t + 1500, t + 3000) for t in calls],
            "CUPTI overhead": [("Flush", t, t + 9000) for t in calls],
        }
        text = plane("/host:CPU", {"python": spans}) + plane("/device:GPU:0", lines)
        return jax.profiler.ProfileData.from_text_proto(text)

    monkeypatch.setattr(device, "ProfileData", types.SimpleNamespace(from_file=from_file))
    monkeypatch.setattr(schedule, "jax", types.SimpleNamespace(default_backend=lambda: "gpu"))


def test_each_queue_gets_its_own_kernels(made_up_card):
    traced = device.trace({"a": lambda: None, "b": lambda: None}, lambda _: None)
    assert [device.milliseconds(kernels) for kernels in traced.values()] == [0.003, 0.003]
    assert [line.split() for line in device.listing(traced["a"], 1).splitlines()[2:]] == [
        ["0.0020", "1", "fusion"],
        ["0.0030", "2", "All"],
    ]


def test_a_call_without_kernels_is_an_error():
    with pytest.raises(RuntimeError, match="saw no kernel"):
        device.trace({"nothing": lambda: None}, lambda _: None)


def test_a_run_profiles_every_contender(made_up_card, tmp_path, monkeypatch, capsys):
    def passes(function, differentiate, cotangent, args):
        y, pullback = jax.vjp(function, *args)
        gradients = pullback(cotangent)
        return lambda: (y,), lambda: (y, *gradients)

    stand_ins = {"passes": passes, "to_jax": list, "wait": id, "scratch_bytes": lambda _: 0}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch_peers, name, stand_in)
    monkeypatch.setattr(measure, "LONG_MS", float("inf"))
    row = dataclasses.replace(relu(), on_device=True, torch_contenders={"Torch": jax.nn.relu})
    assert Run(tmp_path / "run.json", "abc", kernels=3, workers=0).here([row]) == {}
    saved = results.read(tmp_path / "run.json")["act/relu"]["contenders"]
    assert list(saved) == [OURS, REFERENCE, "jnp", "Torch"]
    assert {own[which]["device_ms"] for own in saved.values() for which in PASSES} == {0.003}
    printed = capsys.readouterr().out
    assert "ms on the device" in printed
    assert "MemcpyD2D" in printed


@pytest.mark.gpu
def test_the_profiler_sees_each_launch_of_jax_and_of_torch(torch):
    x = jax.numpy.ones(2**20)
    negate = jax.jit(jax.numpy.negative)
    traced = device.trace(
        {"one": lambda: negate(x), "two": lambda: negate(negate(x))}, jax.block_until_ready
    )
    assert [len(kernels) for kernels in traced.values()] == [device.CALLS, 2 * device.CALLS]

    tensor = torch.from_dlpack(x)
    assert len(device.trace({"Torch": tensor.neg}, torch_peers.wait)["Torch"]) == device.CALLS
