"""The report's summary of the convolution layers of published models."""

import statistics

from benchmarks.harness.results import Row
from benchmarks.harness.workload import OURS
from benchmarks.report import cells
from benchmarks.report.recorded import Tables

HALVES = {"catalogue-tuning": "Tuning", "catalogue-held-out": "Held out"}
ALLOWED = {"lax": 0.05, "Torch": 0.10}  # How far behind each peer a layer of the catalogue may be.


def _speedups(rows: list[Row], family: str) -> dict[str, float]:
    times = ((row, row.best_of(family, "both")) for row in rows)
    return {row.name: ms / row.ms(OURS, "both") for row, ms in times if ms}


def catalogue(tables: Tables) -> str:
    """For each half and peer, over both passes: the geometric mean, and the worst layers."""
    lines = []
    for name, half in HALVES.items():
        for family, allowed in ALLOWED.items():
            if name in tables and (found := _speedups(tables[name].rows, family)):
                worst = sorted(found, key=found.__getitem__)[:3]
                beyond = sum(1 / speedup > 1 + allowed for speedup in found.values())
                lines.append(
                    {
                        "Half": half,
                        "Peer": family,
                        "Layers": str(len(found)),
                        "Geometric mean": cells.factor(statistics.geometric_mean(found.values())),
                        "Worst": ", ".join(f"{cells.factor(found[row])} `{row}`" for row in worst),
                        "Far behind": f"{beyond} by over {allowed:.0%}",
                    }
                )
    return cells.table(lines)
