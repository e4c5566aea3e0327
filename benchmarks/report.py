"""Writes the pages and the chart from the recorded results. It needs no GPU."""

import collections
import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import cells, conv_report, results
from benchmarks.cells import Line
from benchmarks.results import AHEAD, BEHIND, LEVEL, TIE, VERDICTS, Row, Table, judge, pair
from benchmarks.workload import OURS, PASSES, REFERENCE, Target

ROOT = Path(__file__).parents[1]
MARKED_PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
BLOCK = re.compile(r"(<!-- benchmarks: (\w+) -->\n).*?(<!-- /benchmarks -->)", re.DOTALL)

# Common work for each op, ties included.
HEADLINE = {
    "xent/llm": "Cross entropy, 131,072 classes",
    "xent/cityscapes-nhwc": "Cross entropy for each pixel",
    "xent/linear": "Output layer with its loss",
    "softmax/vocab": "Softmax, rows of 131,072",
    "softmax/attention": "Softmax, rows of 1,024",
    "roi/mask-rcnn": "RoI align, Mask R-CNN",
    "roi/light-head": "Position-sensitive RoI align",
    "deconv/dcgan": "Transposed convolution, DCGAN",
    "deconv/fcn8": "Transposed convolution, FCN-8",
    "conv/stem": "7 x 7 convolution of RGB",
    "conv/3x3": "3 x 3 convolution, 128 channels",
    "act/scale-bias-mish": "Scale, bias and Mish",
    "hinge/2d": "Hinge tree convolution",
}
# Rows that say the same thing, and the line that stands for them.
FOLDS = {
    "*~*": "Random nearby shapes",
    "hinge/*-planar": "Channels first",
    "conv/*-planar": "Channels first",
    "conv/*-f32": "In float32",
    "act/*-f32": "One activation alone",
    "act/*-bf16": "One activation alone",
}
TITLES = {"forward": "Forward", "both": "Forward and backward"}

Tables = Mapping[str, Table]


def _rows(tables: Tables) -> list[Row]:
    return [row for table in tables.values() for row in table.rows]


def counts(rows: Iterable[Row], which: str) -> collections.Counter[str]:
    """How many rows are ahead of their fastest peer, level and behind, of those that have one."""
    return collections.Counter(verdict for row in rows if (verdict := row.verdict(which)))


def sentence(tables: Tables) -> str:
    """The counts, in words."""
    rows = _rows(tables)
    forward, both = (counts(rows, which) for which in PASSES)
    devices = " and ".join(dict.fromkeys(table.setting["device"] for table in tables.values()))
    text = (
        f"In {both.total()} workloads on an {devices}, forward and backward together, `jax_ops` is "
        f"ahead of the fastest peer in {both[AHEAD]}, level with it (within {TIE - 1:.0%}) in "
        f"{both[LEVEL]} and behind it in {both[BEHIND]}. For the forward pass alone the counts are "
        f"{forward[AHEAD]}, {forward[LEVEL]} and {forward[BEHIND]}."
    )
    if others := len(rows) - both.total():
        text += f" Not counted, since no peer was timed: {others} more."
    return text


def _headline_rows(tables: Tables) -> dict[str, Row]:
    rows = {row.name: row for row in _rows(tables) if row.peers}
    return {title: rows[name] for name, title in HEADLINE.items() if name in rows}


def headline(tables: Tables) -> str:
    """The sentence with the counts, and a short table of common work."""
    lines = [
        {
            "Forward and backward": title,
            "Row": f"`{row.name}`",
            "`jax_ops`, ms": f"{row.ms(OURS, 'both'):.3g}",
            "Fastest peer, ms": f"{row.peer_ms('both'):.3g} ({row.fastest_peer('both')})",
            "Speed-up": cells.speedup(row, "both"),
        }
        for title, row in _headline_rows(tables).items()
    ]
    return f"{sentence(tables)}\n\n{cells.table(lines)}"


def _folded(rows: Sequence[Row], which: str) -> str:
    speedups, found = [row.speedup(which) for row in rows if row.peers], counts(rows, which)
    if not speedups:
        return "no peer"
    tally = ", ".join(f"{found[verdict]} {verdict}" for verdict in VERDICTS if found[verdict])
    return f"{cells.factor(min(speedups))} to {cells.factor(max(speedups))}: {tally}"


def _summary_lines(rows: Sequence[Row]) -> Iterator[Line]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        folds = (title for pattern, title in FOLDS.items() if fnmatch.fnmatch(row.name, pattern))
        groups.setdefault(next(folds, row.name), []).append(row)
    for title, group in sorted(groups.items(), key=lambda item: item[0] in FOLDS.values()):
        if title in FOLDS.values():
            alone = sum(not row.peers for row in group)
            shape = f"{len(group)} rows" + f", {alone} without a peer" * bool(alone)
            line = {"Row": title, "Shape": shape, "ms": "", "Fastest peer": ""}
            yield line | {TITLES[which]: _folded(group, which) for which in PASSES}
        else:
            (row,) = group
            peers = dict.fromkeys(row.fastest_peer(which) for which in PASSES if row.peers)
            yield {
                "Row": f"`{row.name}`",
                "Shape": row.description,
                "ms": pair(row.ms(OURS, which) for which in PASSES),
                "Fastest peer": " / ".join(peers),
            } | {TITLES[which]: cells.speedup(row, which) for which in PASSES}


def summary(tables: Tables) -> str:
    """A table for each op, with the rows that say the same thing folded."""
    ops: dict[str, list[Row]] = {}
    for name, table in tables.items():
        if name not in conv_report.HALVES:
            ops.setdefault(name.partition("-")[0], []).extend(table.rows)
    return "\n\n".join(
        f"### `{op}`\n\n{cells.table(list(_summary_lines(rows)))}" for op, rows in ops.items()
    )


def behind(tables: Tables) -> str:
    """Every row that is behind a peer in either pass, folded or not."""
    lines = [
        {"Row": f"`{row.name}`", "Shape": row.description}
        | {TITLES[p]: f"{cells.speedup(row, p)}, {row.fastest_peer(p)}" for p in PASSES}
        for row in _rows(tables)
        if BEHIND in map(row.verdict, PASSES)
    ]
    return cells.table(lines) if lines else "No row is behind its fastest peer."


def memory(tables: Tables) -> str:
    """The time and scratch space of both passes, for the losses that exist to save memory."""

    def cell(figures: Mapping[str, float]) -> str:
        return f"{figures['ms']:.3g} ({figures['scratch_bytes'] / 1e6:.0f})"

    lines = [
        {"Row": f"`{row.name}`"}
        | {who: cell(own["both"]) for who, own in row.contenders.items() if who != REFERENCE}
        for row in _rows(tables)
        if row.name.startswith("linear/")
    ]
    return cells.table(lines)


def _beats_peers(row: Row, times: Iterable[float]) -> bool:
    pairs = zip(times, PASSES, strict=True)
    return any(judge(ms, row.peer_ms(which)) == AHEAD for ms, which in pairs)


def notes(tables: Tables, folder: Path = results.FOLDER) -> str:
    """Evidence that a row's peers could be faster. It changes no figure and no count."""
    rows = {row.name: row for row in _rows(tables) if row.peers}
    lines = [
        {
            "Row": f"`{row.name}`",
            "Fastest peer, ms": pair(map(row.peer_ms, PASSES)),
            "Other time, ms": pair(note["ms"]),
            "Of": f"{note['peer']}, in {note['source']}",
        }
        for note in results.read(folder / "notes.json")
        if (row := rows.get(note["row"])) and _beats_peers(row, note["ms"])
    ]
    parts = [
        cells.table(lines) if lines else "No peer is known to have been faster in another run."
    ]
    if slow := [
        name
        for name, row in rows.items()
        if REFERENCE in row.contenders and _beats_peers(row, (row.ms(REFERENCE, p) for p in PASSES))
    ]:
        named = [f"`{name}`" for name in slow if "~" not in name]
        nearby = len(slow) - len(named)
        parts.append(
            "Our reference, in plain `jnp` and `lax`, beats every peer in at least one pass of "
            f"these rows: {', '.join(named + [f'{nearby} of the nearby shapes'] * bool(nearby))}. "
            "The full tables have its times."
        )
    return "\n\n".join(parts)


def _target(row: Row, target: Target) -> str:
    worst = max(row.ms(OURS, which) / ms for which, ms in zip(PASSES, target, strict=True) if ms)
    text = " / ".join(f"{ms:.3g}" if ms else "none" for ms in target)
    return text + cells.shortfall(worst)


def _full_line(row: Row) -> Line:
    figures = [row.contenders[OURS][which] for which in PASSES]
    line = {"Row": f"`{row.name}`", "Shape": row.description}
    line |= {who: pair(row.ms(who, which) for which in PASSES) for who in row.contenders}
    if (queued := pair(f["ms"] for f in figures)) != line[OURS]:
        line[OURS] += f" (queued {queued})"
    elif on_device := [f["device_ms"] for f in figures if "device_ms" in f]:
        line[OURS] += f" (device {pair(on_device)})"
    seconds = figures[1].get("compile_seconds")
    shares = (floor / f["ms"] for floor, f in zip(row.floor, figures, strict=True))
    return line | {
        "Speed-up": " / ".join(cells.speedup(row, p) for p in PASSES) if row.peers else "no peer",
        **({"Target": _target(row, row.target)} if row.target else {}),
        "Share of floor": pair(shares, ".0%"),
        "Peak MB": pair(((f["scratch_bytes"] + f["data_bytes"]) / 1e6 for f in figures), ".0f"),
        "Scratch MB": pair((f["scratch_bytes"] / 1e6 for f in figures), ".1f"),
        "Compile s": f"{seconds:.1f}" if seconds is not None else "",
    }


def full(tables: Tables) -> str:
    """The page with every row and every contender."""
    parts = [
        "# All benchmark results",
        "Written by `python -m benchmarks.report`. Each table is from one run. Times are in ms, "
        "and each pair is\nforward / forward and backward. "
        "[Benchmarks](../../docs/benchmarks.md) has a summary, the method and the columns.",
    ]
    for name, table in tables.items():
        setting = ", ".join(f"{key} {value}" for key, value in table.setting.items())
        parts += [f"## {name}", f"Run: {setting}.", cells.table(list(map(_full_line, table.rows)))]
    return "\n\n".join(parts) + "\n"


def filled(text: str, tables: Tables, folder: Path = results.FOLDER) -> str:
    """Renews what stands between `<!-- benchmarks: NAME -->` and `<!-- /benchmarks -->`."""
    blocks = {
        "headline": lambda: headline(tables),
        "summary": lambda: summary(tables),
        "behind": lambda: behind(tables),
        "notes": lambda: notes(tables, folder),
        "memory": lambda: memory(tables),
        "kinds": lambda: conv_report.kinds(tables),
        "catalogue": lambda: conv_report.catalogue(tables),
        "models": lambda: conv_report.models(folder),
        "models_in_full": lambda: conv_report.models(folder, details=True),
    }
    return BLOCK.sub(lambda m: f"{m[1]}\n{blocks[m[2]]()}\n\n{m[3]}", text)


def pages() -> dict[Path, str]:
    """The text that each page with results should have."""
    tables = results.load()
    marked = {page: filled(page.read_text(encoding="utf-8"), tables) for page in MARKED_PAGES}
    return marked | {results.FOLDER.with_suffix(".md"): full(tables)}


def main() -> None:
    from benchmarks import chart  # Matplotlib is slow to import.

    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    chart.draw(_headline_rows(results.load()), results.FOLDER.with_suffix(".svg"))


if __name__ == "__main__":
    main()
