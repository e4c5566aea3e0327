"""The report's tables of convolution layers, for forward and backward together."""

import statistics

from benchmarks.harness.results import Row
from benchmarks.harness.workload import OURS
from benchmarks.report import cells, recorded
from benchmarks.report.recorded import Tables

HALVES = {"catalogue-tuning": "Tuning", "catalogue-held-out": "Held out"}
ALLOWED = {"lax": 0.05, "Torch": 0.10}  # How far behind each peer a layer of the catalogue may be.
VARIANTS = {"-f32": "Speed-up in float32", "-planar": "Speed-up, channels first"}


def kinds(tables: Tables) -> str:
    """Each kind of layer against its peers, floor and target, and in its other dtype and layout."""
    rows = {row.name: row for row in recorded.rows(tables)}
    lines = []
    for row in tables["conv-kinds"].rows if "conv-kinds" in tables else ():
        ms, target = row.ms(OURS, "both"), row.workload.target and row.workload.target[1]
        variants = {title: rows.get(row.name + suffix) for suffix, title in VARIANTS.items()}
        lines.append(
            {"Row": cells.label(row), "`jax_ops`": cells.ms(ms)}
            | {family: cells.ms(row.best_of(family, "both")) for family in ("lax", "Torch", "jnp")}
            | {
                "Floor": cells.ms(row.workload.floor[1]),
                "`jax_ops`, queued": cells.ms(row.queued_ms(OURS, "both")),
            }
            | {"Target": cells.ms(target) + cells.shortfall(ms / target) if target else ""}
            | {"Speed-up": cells.speedup(row, "both")}
            | {title: cells.speedup(other, "both") for title, other in variants.items() if other}
        )
    return cells.table(lines)


def _speedups(rows: list[Row], family: str) -> dict[str, float]:
    times = ((row, row.best_of(family, "both")) for row in rows)
    return {row.name: ms / row.ms(OURS, "both") for row, ms in times if ms}


def catalogue(tables: Tables) -> str:
    """For each half and peer: the geometric mean, and the layers that are furthest behind."""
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
