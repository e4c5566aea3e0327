"""Draws speed-ups as a bar chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.results import AHEAD, BEHIND, LEVEL, Row
from benchmarks.report import cells

COLOURS = {AHEAD: "#3b7dd8", LEVEL: "#9aa0a6", BEHIND: "#d8643b"}


@matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9})
def draw(rows: Mapping[str, Row], path: Path) -> None:
    """A bar for each of these rows, by title. Each must have a peer."""
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    plot = figure.subplots()
    for title, row in reversed(list(rows.items())):
        speedup, verdict = row.speedup("both"), row.verdict("both")
        assert verdict
        bar = plot.barh(title, speedup, color=COLOURS[verdict])
        standing = "tie with" if verdict == LEVEL else f"{cells.factor(speedup)} over"
        plot.bar_label(bar, [f"{standing} {row.fastest_peer('both')}"], padding=4)
    plot.axvline(1, color="black", linewidth=0.8)
    plot.margins(x=0.25, y=0.02)
    plot.set_xlabel("Times as fast as the fastest peer, forward and backward")
    plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
