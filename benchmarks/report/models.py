"""The report's table of whole models."""

from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.workload import OURS
from benchmarks.models import training
from benchmarks.models.results import Sides
from benchmarks.report import cells
from benchmarks.report.cells import Line


def _line(sides: Sides, target: float, details: bool) -> Line:
    def arrow(key: str, form: str, unit: float = 1) -> str:
        values = (side[key] for side in sides.both)
        return " → ".join("unknown" if v is None else format(v / unit, form) for v in values)

    flax, ours = (
        cells.ms(results.on_device(side)) + cells.SUM * (results.SUMMED in side)
        for side in sides.both
    )
    line = {
        **({"Our layers": sides.ours["layers"]} if "layers" in sides.ours else {}),
        "Flax, ms": flax,
        "`jax_ops`, ms": ours,
        "Speed-up": cells.factor(sides.speedup) + " (**losses differ**)" * (not sides.agree),
        "Wall time, ms": arrow("ms", ".3g"),
        "Compile, s": arrow("compile_seconds", ".0f"),
    }
    if details:
        line["Target"] = f"{target:g}x" + cells.shortfall(target / sides.speedup)
        line["Scratch, GB"] = arrow("scratch_bytes", ".1f", 1e9)
        line["Third loss"] = " → ".join(f"{side['losses'][-1]:.4g}" for side in sides.both)
        line["Commit"] = ", ".join(dict.fromkeys(s["setting"]["commit"] for s in sides.both))
    return line


def table(folder: Path, details: bool = False, side: str = OURS) -> str:
    """The step of each whole model, with Flax's layers and on that side."""
    saved, lines, summed = results.recorded(folder), [], False
    for name, model in training.MODELS.items():
        if side not in model.targets:
            continue
        if sides := Sides.find(name, model.description, saved, side):
            card = cells.other_cards(each["setting"] for each in sides.both)
            lines.append(
                {"Model": model.description + card} | _line(sides, model.targets[side], details)
            )
            summed |= any(results.SUMMED in each for each in sides.both)
        else:
            lines.append({"Model": model.description, "Speed-up": cells.NOT_TIMED})
    other = "with those of `jax_ops.nnx`" if side == OURS else "under `accelerate`"
    return (
        f"The time on the device of one training step in bfloat16, on an {cells.CARD}, with Flax's "
        f"layers and {other}:\n\n{cells.table(lines)}"
    ) + f"\n\n{cells.SUM_NOTE}" * summed
