"""The report's tables of convolution layers and whole models, for forward and backward together."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from benchmarks import cells, results
from benchmarks.results import Row, Table
from benchmarks.workload import FLAX, OURS

HALVES = {"catalogue-tuning": "Tuning", "catalogue-held-out": "Held out"}
ALLOWED = {"lax": 0.05, "Torch": 0.10}  # How far behind each peer a layer of the catalogue may be.
VARIANTS = {"-f32": "Speed-up in float32", "-planar": "Speed-up, channels first"}


def _ms(ms: float | None) -> str:
    return f"{ms:.3g}" if ms else ""


def kinds(tables: Mapping[str, Table]) -> str:
    """Each kind of layer against its peers, floor and target, and in its other dtype and layout."""
    rows = {row.name: row for table in tables.values() for row in table.rows}
    lines = []
    for row in tables["conv-kinds"].rows if "conv-kinds" in tables else ():
        ms, target = row.ms(OURS, "both"), row.target and row.target[1]
        variants = {title: rows.get(row.name + suffix) for suffix, title in VARIANTS.items()}
        lines.append(
            {"Row": f"`{row.name}`", "`jax_ops`": _ms(ms)}
            | {family: _ms(row.best_of(family, "both")) for family in ("lax", "Torch", "jnp")}
            | {"Floor": _ms(row.floor[1]), "`jax_ops`, queued": _ms(row.queued_ms(OURS, "both"))}
            | {"Target": _ms(target) + cells.shortfall(ms / target) if target else ""}
            | {"Speed-up": cells.speedup(row, "both")}
            | {title: cells.speedup(other, "both") for title, other in variants.items() if other}
        )
    return cells.table(lines)


def _speedups(rows: list[Row], family: str) -> dict[str, float]:
    times = ((row, row.best_of(family, "both")) for row in rows)
    return {row.name: ms / row.ms(OURS, "both") for row, ms in times if ms}


def catalogue(tables: Mapping[str, Table]) -> str:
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


def models(folder: Path, details: bool = False) -> str:
    """The step of each whole model, with Flax's layers and with the library's."""
    found, lines = results.models(results.read(folder / "models.json")), []
    if not found:
        return "No run of the whole models is recorded yet."
    for model in found.values():
        sides = [model.sides[FLAX], model.sides[OURS]]
        seconds = [side["compile_seconds"] for side in sides]
        line = {
            "Model": model.description,
            "Flax, ms": _ms(sides[0]["ms"]),
            "`jax_ops`, ms": _ms(sides[1]["ms"]),
            "Speed-up": cells.factor(model.speedup) + " (**losses differ**)" * (not model.agrees),
            "Compile, s": " → ".join("unknown" if s is None else f"{s:.0f}" for s in seconds),
        }
        if details:
            line["Target"] = f"{model.target:g}x" + cells.shortfall(model.target / model.speedup)
            line["Kernels alone, ms"] = " → ".join(_ms(side["device_ms"]) for side in sides)
            line["Third loss"] = " → ".join(f"{side['losses'][-1]:.4g}" for side in sides)
            line["Commit"] = ", ".join(dict.fromkeys(side["setting"]["commit"] for side in sides))
        lines.append(line)
    settings = (side["setting"] for model in found.values() for side in model.sides.values())
    devices = " and ".join(dict.fromkeys(setting["device"] for setting in settings))
    return (
        f"One training step in bfloat16 on an {devices}, with Flax's `Conv` and `ConvTranspose` "
        f"and with those of `jax_ops.nnx`:\n\n{cells.table(lines)}"
    )
