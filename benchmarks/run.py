"""Times tables of workloads, and saves their results.

Only a run of all of a table's rows and contenders writes `<output>/<table>.json`, and it replaces
that file whole. Whatever else was measured goes to `<output>/partial`.
"""

import dataclasses
import datetime
import json
import multiprocessing
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from benchmarks import results, torch_peers
from benchmarks.measure import FAST_MS, Compiler, Trial, recording
from benchmarks.tables import Workloads
from benchmarks.workload import OURS, PASSES


@dataclasses.dataclass(frozen=True)
class Run:
    """
    Attributes:
      commit: That of the code which is timed.
      peers: Whether to time the peers and the reference too.
      whole: Whether the workloads are whole tables, and not some rows of them.
      limit: The seconds after which a table is given up.
    """

    output: Path
    commit: str
    peers: bool = True
    whole: bool = True
    limit: float | None = None

    def tables(self, tables: Mapping[str, Workloads]) -> list[str]:
        """Times each table, and gives the names of those in which something failed.

        Each has its own process, since a fault on the GPU spoils all later work in a process.
        """
        failed = []
        for name, workloads in tables.items():
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=self._process, args=(name, workloads))
            process.start()
            process.join(self.limit)
            if process.is_alive():
                print(f"{name}: stopped after {self.limit} s", flush=True)
                process.kill()
                process.join()
            if process.exitcode:
                failed.append(name)
        return failed

    def _process(self, name: str, workloads: Workloads) -> None:
        raise SystemExit(bool(self.table(name, workloads)["failures"]))

    def table(self, name: str, workloads: Workloads) -> dict[str, Any]:
        """Times one table in this process, and gives what it has saved."""
        start, path = time.monotonic(), self.output / "partial" / f"{name}.json"
        rows: dict[str, Any] = {}
        failures: dict[str, str] = {}
        table = {"setting": self._setting(), "whole": False, "failures": failures, "rows": rows}
        recorded = {row.name: row for t in results.load().values() for row in t.rows}
        trials: dict[str, Trial] = {}
        with Compiler() as compiler:
            for workload in workloads():
                with recording(failures, workload.name):
                    trials[workload.name] = Trial(workload, self.peers, compiler)
        print(f"{name}: compiled in {time.monotonic() - start:.0f} s", flush=True)

        for row, trial in trials.items():
            with recording(failures, row):
                rows[row] = {
                    "description": trial.workload.description,
                    "floor": [round(ms, 4) for ms in trial.workload.floor],
                    "target": trial.workload.target,
                    "contenders": trial.measure(),
                }
                print(_progress(results.Row.of(row, rows[row]), recorded.get(row)), flush=True)
            failures.update({f"{row}, {who}": why for who, why in trial.failures.items()})
            _save(table, path)
        if self.whole and self.peers and not failures:
            table["whole"], path = True, path.replace(self.output / path.name)
        _save(table, path)

        # Last, since the profiler may slow down later calls. The times stand without it.
        with recording({}, "profiler"):
            for row in rows if jax.default_backend() == "gpu" else ():
                for which, figures in rows[row]["contenders"][OURS].items():
                    if figures["ms"] < FAST_MS:
                        figures["device_ms"] = trials[row].device_ms(which)
        _save(table, path)
        for what, why in failures.items():
            print(f"FAILED {what}: {why}")
        print(f"{name}: saved {path} after {time.monotonic() - start:.0f} s", flush=True)
        return table

    def _setting(self) -> dict[str, str]:
        return {
            "device": jax.devices()[0].device_kind,
            "JAX": jax.__version__,
            **torch_peers.versions(),
            "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
            "commit": self.commit,
        }


def _progress(row: results.Row, recorded: results.Row | None) -> str:
    line = f"{row.name}: {results.pair(row.ms(OURS, which) for which in PASSES)} ms"
    if row.peers:
        line += f", speed-up {results.pair(map(row.speedup, PASSES))}"
    if recorded:
        change = (row.ms(OURS, which) / recorded.ms(OURS, which) - 1 for which in PASSES)
        line += f", {results.pair(change, '+.1%')} on the recorded time"
    return line


def _save(table: Mapping[str, Any], path: Path) -> None:
    """Never leaves half a file, even if the process is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(table, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)
