"""The benchmark's convolution layers, and the job that tunes their rule."""

import jax
import numpy as np
import pytest

from benchmarks.harness import results
from benchmarks.harness.schedule import Schedule
from benchmarks.harness.workload import OURS
from benchmarks.ops.conv import architectures, catalogue, forms, peers, rows, sweep
from benchmarks.ops.conv.layer import Layer

LAYERS = {
    "up": Layer.of(2, (5,), 4, 6, 4, 2, 1, groups=2, transposed=True, dtype="float32"),
    "planar-up": Layer.of(1, (3, 4), 2, 4, (2, 3), 2, 0, transposed=True, planar=True),
    "dilated": Layer.of(2, (3, 6, 7), 2, 4, (1, 3, 3), (1, 2, 1), dilation=2, dtype="float32"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_the_same_on_lax(name):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, shape).astype("float32") for shape in layer.shapes[:2]]
    ours, theirs = jax.jit(lambda *a: (layer.apply(*a), peers.on_lax(layer, *a)))(*arrays)
    assert ours.shape == layer.shapes[2]
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "floor"),
    [("conv/mamba-dw4", 0.222), ("conv/convnext-dw7", 0.096), ("conv/nnunet-body", 0.368)],
)
def test_floors_of_memory_sums_and_products(name, floor):
    assert rows.KINDS[name].floor[1] == pytest.approx(floor, abs=1e-3)


def test_the_halves_share_no_layer_and_each_has_every_architecture():
    tuning, held_out = catalogue.halves()
    assert len(tuning) == len(held_out) == 45
    assert not set(held_out.values()) & set(forms.tuning_layers().values())
    for half in (tuning, held_out):
        assert {name.partition("/")[0] for name in half} == set(architectures.ARCHITECTURES)


def test_forms_are_timed_merged_and_scored(tmp_path, monkeypatch):
    path, layers, direct = tmp_path / "forms.json", {"up": LAYERS["up"]}, sweep.forms.direct
    names = {"direct": direct, "twin": direct, "wrong": lambda p: 2 * direct(p)}
    monkeypatch.setattr(sweep.forms, "FORMS", names)
    monkeypatch.setattr(sweep.forms, "applicable", lambda p: [*names, "earlier"])
    monkeypatch.setattr(forms.rule, "choose", lambda p: "twin" if p.wanted else "wrong")
    earlier = {"earlier": {"ms": 1e-9}, "wrong": {"ms": 1e-9}}
    row = {"description": layers["up"].description, "contenders": {}}
    results.save(
        {"up": {"row": row, "forms": dict.fromkeys(sweep.Operands._fields, earlier)}}, path
    )
    monkeypatch.setattr(Layer, "apply", lambda *args: 2 * peers.on_lax(*args))
    failures = forms.time(path, layers, names, False, Schedule(0))
    assert set(failures) == {f"up, {OURS}", *(f"up, {w}, wrong" for w in sweep.Operands._fields)}
    saved = results.read(path)
    assert set(saved["up"]["forms"]["kernel"]) == {"direct", "twin", "earlier"}
    assert all(choice.over_best > 1e3 for choice in forms.timed_choices(saved, layers))
    assert "no time in: up image (wrong)." in forms.score(saved, layers, 5)
