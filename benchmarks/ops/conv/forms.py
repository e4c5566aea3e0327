"""Scores the rule that picks a form for each pass of a convolution, from a file of timings.

With --time it first times the forms on a GPU, and merges the figures into that file. The layers are
the named convolution rows and the catalogue's tuning half, never its held-out half.
"""

import argparse
import dataclasses
import fnmatch
import functools
import statistics
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.harness import results, run, schedule
from benchmarks.harness.workload import OURS, Workload
from benchmarks.ops.conv import catalogue, rows, sweep
from benchmarks.ops.conv.layer import Layer
from jax_ops._src.conv import forms, rule

Saved = dict[str, Any]  # For each layer: its row with the last run's setting, and its forms.


def tuning_layers() -> dict[str, Layer]:
    return rows.NAMED | catalogue.halves()[0]


def _merged(old: Mapping[str, Any], trial: sweep.Sweep, timed: results.Row) -> dict[str, Any]:
    """What this run did not try keeps its figures, and what failed in it loses them."""
    row = timed.entry
    if old.get("row", {}).get("description") != row["description"]:
        old = {"row": {"contenders": {}}, "forms": {which: {} for which in trial.figures}}
    earlier = old["row"]["contenders"].items()
    row["contenders"] = {who: v for who, v in earlier if who not in trial.failures}
    row["contenders"] |= timed.contenders
    found = {
        which: {
            f: v for f, v in old["forms"][which].items() if f"{which}, {f}" not in trial.failures
        }
        | new
        for which, new in trial.figures.items()
    }
    return {"row": row, "forms": found, "failures": trial.failures}


def time(
    path: Path,
    layers: Mapping[str, Layer],
    only: Collection[str] | None,
    peers: bool,
    plan: schedule.Schedule,
) -> dict[str, str]:
    """Times the layers, saves after each, and gives what failed."""
    saved, setting, trials = results.read(path), run.setting(run.commit()), {}
    makers = {n: functools.partial(sweep.Sweep, n, x, only, peers) for n, x in layers.items()}
    for name, trial, figures in plan.run(makers, list(makers)):
        assert isinstance(trial, sweep.Sweep)
        trials[name] = trial
        row = results.Row(trial.workload, setting, figures)
        saved[name] = _merged(saved.get(name, {}), trial, row)
        results.save(saved, path)
        both = "; ".join(f"{who} {passes['both']['ms']:.3g}" for who, passes in figures.items())
        print(f"{name}: timed. Both passes: {both}", flush=True)
    results.save(saved, path)  # With the times on the device.
    parts = {f"{n}, {what}": why for n, t in trials.items() for what, why in t.failures.items()}
    return plan.failures | parts


@dataclasses.dataclass(frozen=True)
class Choice:
    """The form that the rule takes for a pass, and the ms of each timed form that still applies."""

    workload: Workload
    which: str
    form: str
    times: Mapping[str, float]

    @property
    def layer(self) -> str:
        return self.workload.name

    @property
    def ms(self) -> float:
        return self.times[self.form]

    @property
    def over_best(self) -> float:
        return self.ms / min(self.times.values())


def choices(saved: Saved, layers: Mapping[str, Layer]) -> Iterator[Choice]:
    for name, layer in layers.items():
        if name in saved and saved[name]["row"]["description"] == layer.description:
            for which, p in sweep.passes(layer).items():
                found, names = saved[name]["forms"][which], forms.applicable(p)
                times = {f: results.on_device(v) for f, v in found.items() if f in names}
                yield Choice(rows.workload(name, layer), which, rule.choose(p), times)


def timed_choices(saved: Saved, layers: Mapping[str, Layer]) -> list[Choice]:
    """Those whose form has a time, the worst first."""
    timed = (choice for choice in choices(saved, layers) if choice.form in choice.times)
    return sorted(timed, key=lambda choice: -choice.over_best)


def _layer_lines(saved: Saved, timed: Sequence[Choice]) -> list[dict[str, Any]]:
    """The sum of each layer's three passes beside its peers, the worst first."""
    lines: list[dict[str, Any]] = []
    for name in saved:
        if len(own := [choice for choice in timed if choice.layer == name]) == 3:
            entry, ms = saved[name]["row"], sum(choice.ms for choice in own)
            row = results.Row(own[0].workload, entry["setting"], entry["contenders"])
            peers = {family: row.best_of(family, "both") for family in ("lax", "Torch")}
            lines.append(
                {
                    "Layer": name,
                    "Shape": row.workload.description,
                    "Rule": ms,
                    "Best forms": sum(min(choice.times.values()) for choice in own),
                    "As timed": row.ms(OURS, "both") if OURS in row.contenders else None,
                    **peers,
                    "Rule over peer": max((ms / t for t in peers.values() if t), default=0),
                }
            )
    return sorted(lines, key=lambda line: -line["Rule over peer"])


def means(saved: Saved, timed: Sequence[Choice]) -> list[dict[str, str]]:
    whole = _layer_lines(saved, timed)
    ratios = {
        "A pass over its best form": [c.over_best for c in timed],
        "A pass over direct": [c.ms / c.times["direct"] for c in timed],
        "Three passes over lax": [x["Rule"] / x["lax"] for x in whole if x["lax"]],
        "Three passes over Torch": [x["Rule"] / x["Torch"] for x in whole if x["Torch"]],
    }
    return [
        {
            "The rule's time": title,
            "Count": str(len(found)),
            "Geometric mean": f"{statistics.geometric_mean(found):.3f}",
            "Worst": f"{max(found):.3f}",
        }
        for title, found in ratios.items()
        if found
    ]


def score(saved: Saved, layers: Mapping[str, Layer], worst: int) -> str:
    """The rule as it is now against the best forms and the peers, with its worst cases."""
    untimed = [c for c in choices(saved, layers) if c.form not in c.times]
    named = ", ".join(f"{c.layer} {c.which} ({c.form})" for c in untimed)
    parts = [f"The chosen form has no time in: {named}."] if untimed else []
    if not (timed := timed_choices(saved, layers)):
        return "\n\n".join([*parts, "No pass can be scored."])
    passes = [
        {"Layer": c.layer, "Shape": layers[c.layer].description, "Pass": c.which, "Rule": c.form}
        | {"Over best": c.over_best, **c.times}
        for c in timed[:worst]
    ]
    wins = [
        {
            "Form": form,
            "Timed": sum(form in c.times for c in timed),
            "Chosen": sum(form == c.form for c in timed),
            "Alone the best": sum(_wins(form, c.times) for c in timed),
        }
        for form in forms.FORMS
    ]
    tables: Any = passes, _layer_lines(saved, timed)[:worst], wins, means(saved, timed)
    return "\n\n".join(parts + [tabulate(t, "keys", "github", floatfmt=".3g") for t in tables])


def _wins(form: str, times: Mapping[str, float]) -> bool:
    others = (ms for other, ms in times.items() if other != form)
    return form in times and all(results.judge(times[form], ms) == results.AHEAD for ms in others)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks forms", description=__doc__)
    parser.add_argument("file", type=Path, help="the timings, as JSON")
    parser.add_argument("--time", action="store_true", help="first time the forms")
    parser.add_argument("--layers", nargs="+", help="only these, such as 'conv/*' 'x3d-m/*'")
    parser.add_argument(
        "--forms", nargs="+", choices=forms.FORMS, help="time only these and direct"
    )
    parser.add_argument("--no-peers", action="store_true", help="time neither lax nor Torch")
    parser.add_argument("--worst", type=int, default=15, help="how many passes and layers to list")
    schedule.add_options(parser)
    options = parser.parse_args(arguments)

    layers, patterns = tuning_layers(), options.layers or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(layers, pattern)]:
        parser.error(f"no layer matches {unknown[0]!r}; there are {', '.join(layers)}")
    layers = {n: x for n, x in layers.items() if any(fnmatch.fnmatch(n, p) for p in patterns)}
    failures = {}
    if options.time:
        run.require_kernels()
        plan = schedule.Schedule(options.workers, options.compile_limit)
        failures = time(options.file, layers, options.forms, not options.no_peers, plan)
    elif not options.file.exists():
        parser.error(f"there is no {options.file}; make it with --time")
    print(score(results.read(options.file), layers, options.worst))
    if failures:
        sys.exit("\n".join(f"FAILED {what}: {why}" for what, why in failures.items()))
