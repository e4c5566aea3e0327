"""Writes the pages and the chart from the recorded results. It needs no GPU."""

import argparse
import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import AHEAD, BEHIND, LEVEL, TIE, Row, judge, pair
from benchmarks.harness.workload import ACCELERATED, OURS, PASSES, REFERENCE, Target
from benchmarks.models import training
from benchmarks.ops.tables import HEADLINE
from benchmarks.report import cells, convolutions, models, recorded
from benchmarks.report.cells import Line
from benchmarks.report.recorded import Tables

ROOT = Path(__file__).parents[2]
# Their prose is written by hand, and the blocks between the marks are written here.
MARKED_PAGES = (
    ROOT / "README.md",
    ROOT / "docs" / "benchmarks.md",
    ROOT / "benchmarks" / "results" / "h100.md",
    ROOT / "benchmarks" / "results" / "h100-models.md",
)
BLOCK = re.compile(r"(<!-- benchmarks: (\w+) -->\n).*?(<!-- /benchmarks -->)", re.DOTALL)
FOR_MEMORY = "linear/", "xent/product"  # How the names of the rows start that show memory.


def counts(rows: Iterable[Row], which: str) -> collections.Counter[str]:
    """How many rows are ahead of their fastest peer, level and behind, of those that have one."""
    return collections.Counter(verdict for row in rows if (verdict := row.verdict(which)))


def sentence(tables: Tables) -> str:
    """The counts, in words."""
    rows = recorded.rows(tables)
    forward, both = (counts(rows, which) for which in PASSES)
    devices = " or an ".join(dict.fromkeys(row.setting["device"] for row in rows))
    text = (
        f"In {both.total()} workloads on an {devices}, forward and backward together, `jax_ops` is "
        f"ahead of the fastest peer in {both[AHEAD]}, level with it (within {TIE - 1:.0%}) in "
        f"{both[LEVEL]} and behind it in {both[BEHIND]}. For the forward pass alone the counts are "
        f"{forward[AHEAD]}, {forward[LEVEL]} and {forward[BEHIND]}."
    )
    if others := len(rows) - both.total():
        text += f" Not counted, since no peer was timed: {others} more."
    if untimed := recorded.untimed(tables):
        text += f" Not timed yet: {len(untimed)} more."
    if len(commits := {row.setting["commit"] for row in rows}) > 1:
        text += f" Each row counts as it was when last timed, at one of {len(commits)} commits."
    return text


def _headline_rows(tables: Tables) -> dict[str, Row]:
    rows = {row.name: row for row in recorded.rows(tables) if row.peers}
    return {title: rows[name] for name, title in HEADLINE.items() if name in rows}


def headline(tables: Tables) -> str:
    """The sentence with the counts, and a short table of common work."""
    lines = [
        {
            "Forward and backward": title,
            "Row": cells.label(row),
            "`jax_ops`, ms": f"{row.ms(OURS, 'both'):.3g}",
            "Fastest peer, ms": f"{row.peer_ms('both'):.3g} ({row.fastest_peer('both')})",
            "Speed-up": cells.speedup(row, "both"),
        }
        for title, row in _headline_rows(tables).items()
    ]
    return f"{sentence(tables)}\n\n{cells.table(lines)}"


def _is_behind(row: Row) -> bool:
    return BEHIND in map(row.verdict, PASSES)


def behind(tables: Tables) -> str:
    """The names of the rows that are behind a peer in either pass, by table."""
    lines = [
        f"- [{name}](#{name}): {', '.join(map(cells.label, rows))}"
        for name, table in tables.items()
        if (rows := list(filter(_is_behind, table.rows)))
    ]
    return "\n".join(lines) or "No row is behind its fastest peer."


def memory(tables: Tables) -> str:
    """Each contender's MB of scratch space, for the losses that exist to save memory."""
    lines = [
        {"Row": cells.label(row)}
        | {
            who: f"{own['both']['scratch_bytes'] / 1e6:.0f}"
            for who, own in row.contenders.items()
            if who != REFERENCE
        }
        for row in recorded.rows(tables)
        if row.name.startswith(FOR_MEMORY)
    ]
    lines += [
        {"Row": f"`{workload.name}`", OURS: cells.NOT_TIMED}
        for workload in recorded.untimed(tables)
        if workload.name.startswith(FOR_MEMORY)
    ]
    return cells.table(lines)


def _reference_wins(row: Row) -> bool:
    timed = row.peers and REFERENCE in row.contenders
    return any(judge(row.ms(REFERENCE, p), row.peer_ms(p)) == AHEAD for p in PASSES if timed)


def slow_peers(tables: Tables) -> str:
    """The rows whose reference shows that a peer could be faster."""
    if not (slow := [row.name for row in recorded.rows(tables) if _reference_wins(row)]):
        return "Our reference beats the fastest peer in no row."
    named = [f"`{name}`" for name in slow if "~" not in name]
    nearby = len(slow) - len(named)
    return (
        "Our reference, in plain `jnp` and `lax`, beats every peer in at least one pass of "
        f"these rows: {', '.join(named + [f'{nearby} of the nearby shapes'] * bool(nearby))}."
    )


def _target(row: Row, target: Target) -> str:
    worst = max(row.ms(OURS, which) / ms for which, ms in zip(PASSES, target, strict=True) if ms)
    text = " / ".join(f"{ms:.3g}" if ms else "none" for ms in target)
    return text + cells.shortfall(worst)


def _full_line(row: Row) -> Line:
    figures = [row.contenders[OURS][which] for which in PASSES]
    line = {
        "Row": cells.label(row),
        "Shape": row.workload.description,
        "Speed-up": " / ".join(cells.speedup(row, p) for p in PASSES) if row.peers else "no peer",
    }
    line |= {who: pair(row.ms(who, which) for which in PASSES) for who in row.contenders}
    if (queued := pair(f["ms"] for f in figures)) != line[OURS]:
        line[OURS] += f" (queued {queued})"
    elif profiled := [f["device_ms"] for f in figures if "device_ms" in f]:
        line[OURS] += f" (device {pair(profiled)})"
    target = row.workload.target
    seconds = figures[1].get("compile_seconds")
    shares = (floor / row.ms(OURS, p) for floor, p in zip(row.workload.floor, PASSES, strict=True))
    return line | {
        **({"Target": _target(row, target)} if target else {}),
        "Share of floor": pair(shares, ".0%"),
        "Peak MB": pair(((f["scratch_bytes"] + f["data_bytes"]) / 1e6 for f in figures), ".0f"),
        "Scratch MB": pair((f["scratch_bytes"] / 1e6 for f in figures), ".1f"),
        "Compile s": f"{seconds:.1f}" if seconds is not None else "",
    }


def _runs(rows: Sequence[Row]) -> Iterator[str]:
    """The setting of each run. All but the one with most rows name theirs."""
    runs = collections.defaultdict(list)
    for row in rows:
        runs[", ".join(f"{key} {value}" for key, value in row.setting.items())].append(row)
    for place, (setting, own) in enumerate(sorted(runs.items(), key=lambda run: -len(run[1]))):
        names = ", ".join(f"`{row.name}`" for row in own)
        yield f"But for {names}: {setting}." if place else f"Run: {setting}."


def full(tables: Tables) -> str:
    """Every table, with every row and every contender."""
    parts = []
    for name, table in tables.items():
        lines = [*map(_full_line, table.rows), *map(cells.untimed, table.untimed)]
        parts += [f"### {name}", *_runs(table.rows), cells.table(lines)]
    return "\n\n".join(parts)


def filled(text: str, tables: Tables, folder: Path = results.FOLDER) -> str:
    """Renews what stands between `<!-- benchmarks: NAME -->` and `<!-- /benchmarks -->`."""
    blocks = {
        "headline": lambda: headline(tables),
        "full": lambda: full(tables),
        "behind": lambda: behind(tables),
        "slow_peers": lambda: slow_peers(tables),
        "memory": lambda: memory(tables),
        "catalogue": lambda: convolutions.catalogue(tables),
        "models": lambda: models.headline(folder),
        "models_accelerated": lambda: models.details(folder, ACCELERATED),
        "models_relatives": lambda: models.details(folder, ACCELERATED, training.RELATIVES),
        "models_with_layers": lambda: models.details(folder, OURS),
    }
    return BLOCK.sub(lambda m: f"{m[1]}\n{blocks[m[2]]()}\n\n{m[3]}", text)


def pages() -> dict[Path, str]:
    """The text that each page with results should have."""
    tables = recorded.load()
    return {page: filled(page.read_text(encoding="utf-8"), tables) for page in MARKED_PAGES}


def write() -> None:
    from benchmarks.report import chart  # Matplotlib is slow to import.

    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    chart.draw(_headline_rows(recorded.load()), results.FOLDER.with_suffix(".svg"))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks report", description=__doc__)
    parser.parse_args(arguments)
    write()
