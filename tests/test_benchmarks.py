"""The benchmark's machinery, on tiny shapes. Nothing here asserts a time."""

import dataclasses
import functools
import itertools
import json
import os
import threading
import types

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks import (
    __main__,
    activations,
    architectures,
    boxes,
    cache,
    catalogue,
    cells,
    conv,
    conv_peers,
    conv_report,
    cross_entropy,
    forms,
    hinge,
    im2col,
    linear_loss,
    loss_options,
    measure,
    report,
    results,
    roi,
    softmax,
    sweep,
    workers,
)
from benchmarks.layer import Layer
from benchmarks.run import Run
from benchmarks.schedule import Schedule
from benchmarks.tables import TABLES
from benchmarks.workload import FLAX, OURS, PASSES, REFERENCE


def on_any_device(workload):
    """With the default, the reference and JAX's peers."""
    variant = f"{OURS} "
    anywhere = {name: f for name, f in workload.contenders.items() if not name.startswith(variant)}
    return dataclasses.replace(
        workload, contenders=anywhere, torch_contenders={}, queue_seconds=1e-4
    )


def light_head(mode):
    row = roi.Row(f"roi/{mode}", "light_head_roi_align", 2, 98, (15, 17), 9, -1, mode=mode)
    return roi._workload(row)


TINY = [
    hinge._workload(hinge.Row("hinge/conv", 2, 3, 4, (5, 6), 3, 2), -1),
    hinge._workload(hinge.Row("hinge/forest", 5, 3, 4, (), None, 2, "fern", (2,)), -1),
    softmax.workload(softmax.Row("softmax/rows", (3, 4), "float32")),
    cross_entropy._workload(softmax.Row("xent/planes", (2, 3, 4), "float32", axis=1)),
    linear_loss._workload(4, 8, 16),
    *(
        linear_loss._tied(f"linear/{loss}", loss, 4, 8, 16, 3.0)
        for loss in ("cross_entropy", "log_probs", "divergence")
    ),
    *(
        loss_options._workload(f"xent/{name}", kind, (4, 9))
        for name, kind in loss_options.KINDS.items()
    ),
    roi._workload(roi.Row("roi/sensitive", "ps_roi_align", 2, 98, (9, 8), 3, axis=1)),
    roi._workload(roi.Row("roi/bytes", "roi_align", 2, 3, (29, 28), 3, bins=10, dtype="uint8")),
    boxes._workload(boxes.Row("nms/classes", 2, 50, 30, 0.5, objects=5, classes=2)),
    light_head("max"),
    light_head("mean"),
    im2col._workload(im2col.Row("im2col/last", 2, 3, (5, 6), 3, 2, 1)),
    im2col._workload(im2col.Row("im2col/planar", 2, 3, (5, 6), 3, 2, 1, axis=1)),
    conv.workload("deconv/line", Layer.of(2, (5,), 3, 4, 4, 2, 1, transposed=True)),
    activations._activation("mish", (3, 5), "float32", None),
]
TINY = {workload.name: workload for workload in TINY}


def relu(name="act/relu", **contenders):
    workload = on_any_device(activations._activation("relu", (3, 5), "float32", None))
    return dataclasses.replace(workload, name=name, contenders=workload.contenders | contenders)


def wrong(x):
    return 1.01 * jax.nn.relu(x)


def broken(x):
    raise MemoryError("too large")


def one_row():
    return [relu()]


def crash():
    os._exit(3)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
def test_contenders_agree_and_are_reported(name, tmp_path):
    workload = on_any_device(TINY[name])
    assert Run(tmp_path, "abc").here({"roi": lambda: [workload]})["roi"]["failures"] == {}
    tables = results.load(tmp_path)
    (row,) = tables["roi"].rows
    assert row.peers
    assert list(row.contenders) == list(workload.contenders)
    in_bfloat16 = workload.composite or workload.name in ("xent/linear", "deconv/line")
    bound = 2e-2 if in_bfloat16 else 1e-5
    assert all(passes["both"]["error"] < bound for passes in row.contenders.values())
    assert workload.name in report.full(tables)
    assert "commit abc" in report.full(tables)


@pytest.mark.parametrize("name", activations.PLAIN)
def test_plain_activations_match_also_at_kinks(name):
    """Many bfloat16 values lie exactly on a kink, where a wrong slope would fail the check."""
    x = np.arange(0.25, 7.25, 0.25, dtype="float32")
    x = np.concatenate([-x, x])  # No random value rounds to 0.
    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f)))(x)
        for f in (activations.PLAIN[name], lambda x: jax_ops.activation(x, name))
    )
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_failure_keeps_the_other_figures_but_not_as_a_table(tmp_path):
    peers = relu("act/a", wrong=wrong, broken=broken)
    peers = dataclasses.replace(peers, torch_contenders={"Torch": broken})
    (tmp_path / "roi.json").write_text("an earlier run")
    Run(tmp_path, "abc").here({"roi": lambda: [peers, relu("act/b", **{OURS: wrong}), relu()]})
    assert (tmp_path / "roi.json").read_text() == "an earlier run"
    saved = json.loads((tmp_path / "partial" / "roi.json").read_text())
    assert set(saved["failures"]) == {"act/a, wrong", "act/a, broken", "act/a, Torch", "act/b"}
    assert "jax_ops is off by 1.0e-02" in saved["failures"]["act/b"]
    assert list(saved["rows"]) == ["act/a", "act/relu"]
    assert list(saved["rows"]["act/a"]["contenders"]) == [OURS, REFERENCE, "jnp"]


def test_an_inexact_peer_excuses_no_other_contender(tmp_path):
    row = relu("act/a", known=wrong, other=wrong)
    row = dataclasses.replace(row, inexact_peers={"known": 0.02})
    saved = Run(tmp_path, "abc").here({"roi": lambda: [row]})["roi"]
    assert set(saved["failures"]) == {"act/a, other"}


@pytest.mark.parametrize("less", ["peers", "whole"])
def test_a_partial_run_is_no_table(less, tmp_path):
    Run(tmp_path, "abc", **{less: False}).here({"roi": one_row})
    assert files(tmp_path) == ["partial/roi.json"]
    with pytest.raises(ValueError, match="partial run"):
        results.load(tmp_path / "partial")


@pytest.mark.slow
def test_a_crash_loses_only_its_table(tmp_path):
    assert Run(tmp_path, "abc").tables({"hinge": crash, "roi": one_row}) == ["hinge"]
    assert files(tmp_path) == ["roi.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["xent/*"], "use --rows"), (["--rows", "none/*"], "no row matches 'none/*'")],
)
def test_an_unknown_name_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        __main__.main(arguments)
    assert message in capsys.readouterr().err


def test_a_slow_first_call_is_only_a_warm_up(monkeypatch):
    clock, costs = [0.0], itertools.chain([5.0], itertools.repeat(1e-5))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def advance(seconds):
        clock[0] += seconds

    times = measure.milliseconds(
        {"op": lambda: advance(next(costs))}, lambda _: advance(2e-5), 1e-4
    )
    assert times["op"] < 0.02  # A single call, with its wait, would take 0.03.


def made_up(name, target=None, reference=9, **peers):
    """A row in which we take 1 ms."""
    rest = {"scratch_bytes": 0, "data_bytes": 0, "compile_seconds": 0}
    times = {OURS: 1, f"{OURS} cuda": 0.1, REFERENCE: reference, **peers}
    contenders = {who: {p: {"ms": ms, **rest} for p in PASSES} for who, ms in times.items()}
    return results.Row(name, "", (1, 1), target, contenders)


def table_of(*rows):
    return {"roi": results.Table({"device": "H100"}, list(rows))}


def test_counts_go_by_the_fastest_peer_and_leave_out_the_reference():
    tables = table_of(
        made_up("ahead", reference=0.5, jnp=1.04),
        made_up("above", jnp=5, Torch=1.02),
        made_up("below", jnp=0.98),
        made_up("slower", jnp=5, Torch=0.96),
        made_up("alone"),
    )
    assert "In 4 workloads" in report.sentence(tables)
    assert "in 1, level with it (within 3%) in 2 and behind it in 1." in report.sentence(tables)
    assert "no peer was timed: 1 more" in report.sentence(tables)
    lines = {line.split("`")[1]: line for line in report.full(tables).splitlines() if "| `" in line}
    assert "0.980x (tie)" in lines["below"]
    assert "0.960x (**behind**)" in lines["slower"]
    assert "no peer" in lines["alone"]
    assert [name for name in lines if f"`{name}`" in report.behind(tables)] == ["slower"]


@pytest.mark.parametrize(("ms", "mark"), [(1.01, ""), (0.98, "(tie)"), (0.96, "(**missed**)")])
def test_a_near_miss_is_a_tie(ms, mark):
    cells = report.full(table_of(made_up("row", (2, ms)))).split("|")
    assert f"2 / {ms} {mark}".strip() in map(str.strip, cells)


def test_like_rows_are_folded():
    rows = made_up("act/a-f32", jnp=1), made_up("act/b-bf16", jnp=2), made_up("act/c-f32")
    text = report.summary(table_of(*rows))
    assert "act/" not in text
    assert "3 rows, 1 without a peer" in text
    assert "1.00x to 2.00x: 1 ahead, 1 level" in text


def test_kernels_that_overlap_count_as_their_queued_time():
    times = {OURS: {"ms": 0.5, "device_ms": 0.25}, "lax": {"ms": 1.0, "device_ms": 4.0}}
    row = results.Row("a", "", (0.1, 0.1), None, {who: {"both": t} for who, t in times.items()})
    assert row.speedup("both") == 4


def test_only_better_times_are_noted(tmp_path):
    notes = [{"row": row, "peer": "jnp", "ms": [2, 3], "source": "a test"} for row in "ab"]
    (tmp_path / "notes.json").write_text(json.dumps(notes))
    rows = made_up("a", jnp=3), made_up("b", jnp=2), made_up("c", reference=1, jnp=2)
    text = report.notes(table_of(*rows), tmp_path)
    assert [row for row in "abc" if f"`{row}`" in text] == ["a", "c"]


def test_a_factor_has_three_digits():
    found = [cells.factor(times) for times in (0.98, 2, 36, 99.96, 110.2)]
    assert found == ["0.980x", "2.00x", "36.0x", "100x", "110x"]


def test_the_chart_marks_a_tie(tmp_path):
    from benchmarks import chart  # Late, since the processes that tests start import this file.

    chart.draw({"Some work": made_up("a", jnp=0.99)}, tmp_path / "chart.svg")
    assert "tie with jnp" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("name", results.load())
def test_a_recorded_table_has_all_its_rows(name):
    recorded = [(row.name, row.description) for row in results.load()[name].rows]
    assert recorded == [(workload.name, workload.description) for workload in TABLES[name]()]


LAYERS = {
    "up": Layer.of(2, (5,), 4, 6, 4, 2, 1, groups=2, transposed=True, dtype="float32"),
    "planar-up": Layer.of(1, (3, 4), 2, 4, (2, 3), 2, 0, transposed=True, planar=True),
    "dilated": Layer.of(2, (3, 6, 7), 2, 4, (1, 3, 3), (1, 2, 1), dilation=2, dtype="float32"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_the_same_on_lax(name):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, shape).astype("float32") for shape in layer.shapes[:2]]
    ours, theirs = jax.jit(lambda *a: (layer.apply(*a), conv_peers.on_lax(layer, *a)))(*arrays)
    assert ours.shape == layer.shapes[2]
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "floor"),
    [("conv/mamba-dw4", 0.222), ("conv/convnext-dw7", 0.096), ("conv/nnunet-body", 0.368)],
)
def test_floors_of_memory_sums_and_products(name, floor):
    assert conv.KINDS[name].floor[1] == pytest.approx(floor, abs=1e-3)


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
    monkeypatch.setattr(Layer, "apply", lambda *args: 2 * conv_peers.on_lax(*args))
    failures = forms.time(path, layers, names, False, Schedule(0))
    assert set(failures) == {f"up, {OURS}", *(f"up, {w}, wrong" for w in sweep.Operands._fields)}
    saved = results.read(path)
    assert set(saved["up"]["forms"]["kernel"]) == {"direct", "twin", "earlier"}
    assert all(choice.over_best > 1e3 for choice in forms.timed_choices(saved, layers))
    assert "no time in: up image (wrong)." in forms.score(saved, layers, 5)


@pytest.mark.slow
def test_a_worker_fills_the_cache_and_is_replaced_after_a_crash(tmp_path):
    with workers.Workers(1, tmp_path) as pool:
        assert pool.submit(functools.partial(os._exit, 3)).exception()
        assert cache.is_cold(tmp_path)
        assert pool.submit(os.getpid).result()[1] != os.getpid()
    assert not cache.is_cold(tmp_path)


@pytest.mark.parametrize("cold", [True, False])
def test_only_a_cold_compile_time_is_recorded(cold, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "is_cold", lambda folder: cold)
    rows = Run(tmp_path, "abc", peers=False).here({"roi": one_row})["roi"]["rows"]
    assert ("compile_seconds" in rows["act/relu"]["contenders"][OURS]["both"]) == cold


PARAMETERS = {
    "model/hifigan": 13_936_130,
    "model/convnext-t": 28_589_128,
    "model/mobilenet-v2": 3_504_872,
    "model/resnet50": 25_557_032,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_model_has_its_published_size(name):
    from benchmarks import training

    parameters = training.Step(training.MODELS[name], FLAX).state[0]
    assert sum(array.size for array in jax.tree.leaves(parameters)) == PARAMETERS[name]


def test_both_sides_of_a_model_learn_alike(monkeypatch):
    import optax
    from flax import nnx

    from benchmarks import models, networks, training

    def build(layers):
        parts = networks.Parts(layers, 1)
        return nnx.Sequential(parts.normed(2, 4, 3), networks.WeightNorm(parts.upsample(4, 4, 2)))

    monkeypatch.setattr(models, "QUEUE_SECONDS", 1e-4)
    model = training.Model("", build, (2, 5, 2), optax.sgd(0.1), 1)
    sides = {side: models.Side(model, side).measure() for side in training.SIDES}
    assert results.Model("", 1, sides).agrees
    assert sides[OURS]["losses"][-1] < sides[OURS]["losses"][0]


def test_models_are_reported_once_both_sides_are_timed(tmp_path):
    def side(ms, loss, seconds=None):
        setting = {"device": "H100", "commit": "abc"}
        times = {"ms": ms, "device_ms": ms - 1, "compile_seconds": seconds}
        return times | {"losses": [loss], "setting": setting}

    assert "No run" in conv_report.models(tmp_path)
    sides = {"a": {FLAX: side(4, 1, 60), OURS: side(2, 1.1)}, "b": {OURS: side(1, 1)}}
    saved = {n: {"description": f"Net {n}", "target": 3, "sides": s} for n, s in sides.items()}
    results.save(saved, tmp_path / "models.json")
    text = conv_report.models(tmp_path, details=True)
    assert "Net b" not in text
    for cell in ("2.00x (**losses differ**)", "60 → unknown", "3 → 1", "3x (**missed**)"):
        assert cell in text


def test_convolutions_go_by_the_best_layout_of_torch():
    rows = [
        made_up("a", (None, 0.5), lax=8, Torch=3, **{"Torch, planar": 0.8}),
        made_up("a-f32", lax=2, Torch=5),
    ]
    tables = {name: results.Table({}, rows) for name in ("catalogue-held-out", "conv-kinds")}
    lax, torch = conv_report.catalogue(tables).splitlines()[2:]
    assert all(cell in lax for cell in ("4.00x", "0 by over 5%"))
    assert all(cell in torch for cell in ("2.00x", "0.800x `a`", "1 by over 10%"))
    assert all(cell in conv_report.kinds(tables) for cell in ("0.5 (**missed**)", "in float32"))
    assert "none / 0.5 (**missed**)" in report.full(tables)


def test_the_pages_are_current():
    pages = report.pages()
    assert all(f"`{row}`" in report.headline(results.load()) for row in report.HEADLINE)
    stale = [page.name for page, text in pages.items() if page.read_text("utf-8") != text]
    assert not stale, "Run python -m benchmarks.report."


def test_large_workloads_compile_one_at_a_time(monkeypatch):
    threads, compile_ = set(), jax.stages.Lowered.compile

    def spied(lowered):
        threads.add(threading.current_thread())
        return compile_(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spied)
    with measure.Compiler() as compiler:
        for classes in (8, 16):
            measure.Trial(linear_loss._workload(4, 8, classes), False, compiler)
    assert len(threads) == 1
