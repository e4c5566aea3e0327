"""Puts the rows and models of a run in the place of the recorded ones, and writes the pages again.

Each keeps the card, date and commit of its own run, and what the run did not time stays as it is.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import results, run
from benchmarks.harness.results import Row
from benchmarks.harness.workload import PASSES, Workload
from benchmarks.models import training
from benchmarks.models.results import merged
from benchmarks.ops.tables import TABLES
from benchmarks.report import pages

UNKNOWN_WORK = "the benchmark has no such work"
NO_COMMIT = "its commit is unknown; name it with --commit"
NO_PROFILE = "it has no time on the device"


def _settings(entry: Mapping[str, Any]) -> list[dict[str, str]]:
    return [part["setting"] for part in (entry["sides"].values() if "sides" in entry else [entry])]


def _row_fault(workload: Workload, saved: Mapping[str, Any]) -> str | None:
    """A speed-up is over the fastest peer, so it counts only if every peer was in the same run."""
    if not (row := Row.find(workload, saved)):
        return UNKNOWN_WORK
    wanted = (*workload.contenders, *workload.torch_contenders)
    if missing := [who for who in wanted if who not in row.contenders]:
        return f"it lacks {', '.join(missing)}"
    return NO_PROFILE if workload.on_device and not all(map(row.is_profiled, PASSES)) else None


def _model_fault(name: str, entry: Mapping[str, Any]) -> str | None:
    if name not in training.MODELS or training.MODELS[name].description != entry["description"]:
        return UNKNOWN_WORK
    return None if all("device_ms" in side for side in entry["sides"].values()) else NO_PROFILE


def record(saved: Mapping[str, Any], folder: Path = results.FOLDER) -> dict[str, str]:
    """Records what is complete, and gives the reason for each entry that is left out."""
    places = {w.name: (table, w) for table, workloads in TABLES.items() for w in workloads()}
    refused = {}
    for name, entry in saved.items():
        table, workload = places.get(name, ("models", None))
        fault = _row_fault(workload, saved) if workload else _model_fault(name, entry)
        if not fault and any(setting["commit"] == run.UNKNOWN for setting in _settings(entry)):
            fault = NO_COMMIT
        if fault:
            refused[name] = fault
        else:
            old = results.read(path := folder / f"{table}.json")
            results.save(old | {name: entry if workload else merged(old.get(name), entry)}, path)
    return refused


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks record", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the outputs of runs, the oldest first")
    parser.add_argument("--commit", help="the commit of a run in which git could not tell")
    options = parser.parse_args(arguments)
    if absent := [file for file in options.files if not file.is_file()]:
        parser.error(f"there is no file {absent[0]}")

    faults = []
    for file in options.files:
        saved = results.read(file)
        for setting in (setting for entry in saved.values() for setting in _settings(entry)):
            if options.commit and setting["commit"] == run.UNKNOWN:
                setting["commit"] = options.commit
        refused = record(saved)
        print(f"{file}: recorded {len(saved) - len(refused)} of {len(saved)}")
        faults += [f"{name} is not recorded: {why}" for name, why in refused.items()]
    pages.write()
    if faults:
        sys.exit("\n".join(faults))
