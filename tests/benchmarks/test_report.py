"""The recorded results, and the pages that are written from them."""

import dataclasses

import pytest

from benchmarks.harness import results, run
from benchmarks.harness.workload import ACCELERATED, FLAX, OURS
from benchmarks.models import training
from benchmarks.report import cells, convolutions, models, pages, record, recorded
from tests.benchmarks.rows import made_up, on_device


def table_of(*rows):
    return {"roi": recorded.Table(list(rows))}


def test_counts_go_by_the_fastest_peer_and_leave_out_the_reference():
    tables = table_of(
        made_up("ahead", reference=0.5, jnp=1.04),
        made_up("above", jnp=5, Torch=1.02),
        made_up("below", jnp=0.98),
        made_up("slower", jnp=5, Torch=0.96),
        made_up("alone"),
    )
    assert "In 4 workloads" in pages.sentence(tables)
    assert "in 1, level with it (within 3%) in 2 and behind it in 1." in pages.sentence(tables)
    assert "no peer was timed: 1 more" in pages.sentence(tables)
    lines = {line.split("`")[1]: line for line in pages.full(tables).splitlines() if "| `" in line}
    assert "0.980x (tie)" in lines["below"]
    assert "0.960x (**behind**)" in lines["slower"]
    assert "no peer" in lines["alone"]
    assert [name for name in lines if f"`{name}`" in pages.behind(tables)] == ["slower"]


@pytest.mark.parametrize(("ms", "mark"), [(1.01, ""), (0.98, "(tie)"), (0.96, "(**missed**)")])
def test_a_near_miss_is_a_tie(ms, mark):
    cells = pages.full(table_of(made_up("row", (2, ms)))).split("|")
    assert f"2 / {ms} {mark}".strip() in map(str.strip, cells)


def test_a_time_on_the_device_is_at_most_the_queued_time():
    assert on_device(made_up("a", lax=2), **{OURS: 0.25, "lax": 4}).speedup("both") == 8


def test_a_time_on_the_device_is_never_compared_with_a_queued_one():
    row = on_device(made_up("a", lax=2), **{OURS: 0.25})
    del row.contenders["lax"]["both"]["device_ms"]
    assert row.speedup("both") == 2


def test_a_reference_that_beats_the_peers_is_noted():
    text = pages.slow_peers(table_of(made_up("a", jnp=3), made_up("b", reference=1, jnp=2)))
    assert [row for row in "ab" if f"`{row}`" in text] == ["b"]


def test_a_row_without_a_record_is_shown_as_not_timed():
    tables = {"roi": recorded.Table([made_up("a", jnp=2)], [made_up("linear/b").workload])}
    assert "Not timed yet: 1 more" in pages.sentence(tables)
    for page in (pages.full, pages.memory):
        (line,) = (line for line in page(tables).splitlines() if "`linear/b`" in line)
        assert "not timed" in line


def test_each_row_keeps_its_own_run():
    rows = made_up("a", jnp=2), made_up("b", jnp=2), made_up("c", commit="def", device="H200")
    page = pages.full(table_of(*rows))
    assert "Run: device NVIDIA H100 80GB HBM3, commit abc." in page
    assert "But for `c`: device H200, commit def." in page
    assert "`c` (on an H200)" in page
    assert "one of 2 commits" in pages.sentence(table_of(*rows))


def test_only_whole_rows_replace_the_recorded_ones(tmp_path, monkeypatch):
    old = {name: made_up(name, jnp=2) for name in "abcdef"}
    workloads = {name: row.workload for name, row in old.items()}
    workloads["d"] = dataclasses.replace(workloads["d"], on_device=True)
    monkeypatch.setattr(record, "TABLES", {"roi": workloads.values})
    results.save({name: row.entry for name, row in old.items()}, tmp_path / "roi.json")

    new = {name: made_up(name, commit="def", jnp=3).entry for name in "bcdefg"}
    del new["c"]["contenders"]["jnp"]
    new["e"]["description"] = "another shape"
    new["f"]["setting"]["commit"] = run.UNKNOWN
    assert record.record(new, tmp_path) == {
        "c": "it lacks jnp",
        "d": record.NO_PROFILE,
        "e": record.UNKNOWN_WORK,
        "f": record.NO_COMMIT,
        "g": record.UNKNOWN_WORK,
    }
    kept = {name: row.entry for name, row in old.items()}
    assert results.recorded(tmp_path) == kept | {"b": new["b"]}


def test_a_factor_has_three_digits():
    found = [cells.factor(times) for times in (0.98, 2, 36, 99.96, 110.2)]
    assert found == ["0.980x", "2.00x", "36.0x", "100x", "110x"]


def test_the_chart_marks_a_tie(tmp_path):
    from benchmarks.report import chart  # Matplotlib is slow to import.

    chart.draw({"Some work": made_up("a", jnp=0.99)}, tmp_path / "chart.svg")
    assert "tie with jnp" in (tmp_path / "chart.svg").read_text()


def test_every_recorded_row_is_one_of_today():
    names = {row.name for row in recorded.rows(recorded.load())}
    assert results.recorded().keys() - training.MODELS.keys() == names


def record_side(folder, name, side, ms, wall, loss=1, seconds=None):
    figures = {"ms": wall, "device_ms": ms, "compile_seconds": seconds, "losses": [loss]}
    figures |= {"scratch_bytes": 2e9, "setting": {"device": cells.CARD, "commit": f"at {side}"}}
    entry = {"description": training.MODELS[name].description, "sides": {side: figures}}
    assert record.record({name: entry}, folder) == {}


def test_models_are_reported_once_both_sides_are_recorded(tmp_path):
    count = sum(OURS in model.targets for model in training.MAIN.values())
    record_side(tmp_path, "model/unet3d", FLAX, 4, 5, seconds=60)
    assert models.details(tmp_path, OURS).count("not timed") == count
    record_side(tmp_path, "model/unet3d", OURS, 2, 3, loss=1.1)
    text = models.details(tmp_path, OURS)
    assert text.count("not timed") == count - 1
    for cell in ("2.00x (**losses differ**)", "60 → unknown", "5 → 3", "17x (**missed**)"):
        assert cell in text
    assert "2.0 → 2.0" in text
    assert "at flax, at jax_ops" in text


def test_the_headline_has_the_wall_time_of_each_main_model_under_accelerate(tmp_path):
    for name in ("model/unet3d", "model/resnet50", "model/resnet34"):
        record_side(tmp_path, name, FLAX, 8, 12)
    record_side(tmp_path, "model/resnet50", OURS, 5, 6)
    record_side(tmp_path, "model/unet3d", ACCELERATED, 1, 4)
    record_side(tmp_path, "model/resnet34", ACCELERATED, 1, 4)
    text = models.headline(tmp_path)
    assert all(cell in text for cell in ("U-Net", "3.00x", "8.00x"))
    assert "ResNet" not in text

    record_side(tmp_path, "model/resnet50", ACCELERATED, 1, 4, loss=1.1)
    assert models.headline(tmp_path).count("losses differ") == 1


def test_convolutions_go_by_the_best_layout_of_torch():
    rows = [
        made_up("a", (None, 0.5), lax=8, Torch=3, **{"Torch, planar": 0.8}),
        made_up("b", lax=2, Torch=5),
    ]
    tables = {"catalogue-held-out": recorded.Table(rows)}
    lax, torch = convolutions.catalogue(tables).splitlines()[2:]
    assert all(cell in lax for cell in ("4.00x", "0 by over 5%"))
    assert all(cell in torch for cell in ("2.00x", "0.800x `a`", "1 by over 10%"))
    assert "none / 0.5 (**missed**)" in pages.full(tables)


def test_the_pages_are_current():
    texts = pages.pages()
    assert all(f"`{row}`" in texts[pages.ROOT / "docs/benchmarks.md"] for row in pages.HEADLINE)
    stale = [page.name for page, text in texts.items() if page.read_text("utf-8") != text]
    assert not stale, "Run python -m benchmarks report."
