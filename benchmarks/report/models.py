"""The report's tables of whole models."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.workload import ACCELERATED
from benchmarks.models import training
from benchmarks.models.results import Sides
from benchmarks.report import cells
from benchmarks.report.cells import Line


def _recorded(folder: Path, side: str) -> dict[str, Sides]:
    """The models that have been timed both as they are written and on that side."""
    saved = results.recorded(folder)
    return {
        name: sides
        for name, model in training.MODELS.items()
        if (sides := Sides.find(name, model.description, saved, side))
    }


def _title(name: str, sides: Sides) -> str:
    cards = cells.other_cards(side["setting"] for side in sides.both)
    return training.MODELS[name].description + cards


def _speedup(times: float, sides: Sides) -> str:
    return cells.factor(times) + " (**losses differ**)" * (not sides.agree)


def headline(folder: Path) -> str:
    """The wall times of the main models under `accelerate`."""
    return cells.table(
        [
            {
                "Model": training.MAIN[name].description,
                "Card": ", ".join(dict.fromkeys(cells.card(s["setting"]) for s in sides.both)),
                "As written, ms": cells.ms(sides.flax["ms"]),
                "With `accelerate`, ms": cells.ms(sides.ours["ms"]),
                "Speed-up": _speedup(sides.flax["ms"] / sides.ours["ms"], sides),
                "On the device alone": cells.factor(sides.speedup),
            }
            for name, sides in _recorded(folder, ACCELERATED).items()
            if name in training.MAIN
        ]
    )


def _line(sides: Sides, target: float) -> Line:
    def arrow(key: str, form: str, unit: float = 1) -> str:
        values = (side[key] for side in sides.both)
        return " → ".join("unknown" if v is None else format(v / unit, form) for v in values)

    return {
        **({"Our layers": sides.ours["layers"]} if "layers" in sides.ours else {}),
        "Wall time, ms": arrow("ms", ".3g"),
        "On the device, ms": " → ".join(cells.ms(results.on_device(side)) for side in sides.both),
        "Speed-up on the device": _speedup(sides.speedup, sides),
        "Target": f"{target:g}x" + cells.shortfall(target / sides.speedup),
        "Compile, s": arrow("compile_seconds", ".0f"),
        "Scratch, GB": arrow("scratch_bytes", ".1f", 1e9),
        "Third loss": " → ".join(f"{side['losses'][-1]:.4g}" for side in sides.both),
        "Commit": ", ".join(dict.fromkeys(side["setting"]["commit"] for side in sides.both)),
    }


def details(folder: Path, side: str, models: Mapping[str, training.Model] = training.MAIN) -> str:
    """All that was measured of each model, as it is written and on that side."""
    timed = _recorded(folder, side)
    lines = [
        {"Model": _title(name, timed[name])} | _line(timed[name], model.targets[side])
        if name in timed
        else {"Model": model.description, "Wall time, ms": cells.NOT_TIMED}
        for name, model in models.items()
        if side in model.targets
    ]
    return cells.table(lines)
