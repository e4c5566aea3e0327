"""Times workloads, and saves each row as soon as it has figures."""

import argparse
import dataclasses
import datetime
import functools
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax

from benchmarks.harness import device, results, torch_peers
from benchmarks.harness.measure import Trial
from benchmarks.harness.results import Row, pair
from benchmarks.harness.schedule import Schedule
from benchmarks.harness.workload import OURS, PASSES, Workload
from jax_ops.diagnostics import why_no_kernels

Workloads = Callable[[], Iterable[Workload]]
UNKNOWN = "unknown"  # The commit, outside a repository.


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those that rows and models share."""
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmark.json"),
        help="the file for the figures; what it holds of other rows and models stays",
    )
    parser.add_argument(
        "--kernels", type=int, default=0, help="list so many of the kernels that take longest"
    )
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")


def require_kernels() -> None:
    if reason := why_no_kernels():
        sys.exit(f"The benchmark times the CUDA kernels, but {reason}.")


@dataclasses.dataclass(frozen=True)
class Run:
    """
    Attributes:
      commit: That of the code which is timed.
      peers: Whether to time the peers and the reference too.
      torch: Whether the peers include those in Torch.
      kernels: How many of the library's kernels to list for each row.
      limit: The seconds after which a group of workloads is given up.
      workers, compile_limit: The `count` and `limit` of a `Schedule`.
    """

    output: Path
    commit: str
    peers: bool = True
    torch: bool = True
    kernels: int = 0
    limit: float | None = None
    workers: int | None = None
    compile_limit: float | None = None

    def groups(self, groups: Mapping[str, Workloads]) -> list[str]:
        """Times each group, and gives the names of those in which something failed.

        Each has its own process, since a fault on the GPU spoils all later work in a process.
        """
        if len(groups) == 1 and self.limit is None:  # It need not wait for a process to start.
            return [name for name, workloads in groups.items() if self.here(workloads())]
        failed = []
        for name, workloads in groups.items():
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=self._process, args=(workloads,))
            process.start()
            process.join(self.limit)
            if process.is_alive():
                print(f"{name}: stopped after {self.limit} s", flush=True)
                process.kill()
                process.join()
            if process.exitcode:
                failed.append(name)
        return failed

    def _process(self, workloads: Workloads) -> None:
        raise SystemExit(bool(self.here(workloads())))

    def here(self, workloads: Iterable[Workload]) -> dict[str, str]:
        """Times workloads in this process, and gives what failed and why."""
        if not (self.peers and self.torch):
            workloads = (dataclasses.replace(w, torch_contenders={}) for w in workloads)
        chosen = {workload.name: workload for workload in workloads}
        makers = {name: functools.partial(Trial, w, self.peers) for name, w in chosen.items()}
        slow = [name for name, workload in chosen.items() if workload.needs_worker]
        schedule = Schedule(self.workers, self.compile_limit, every_profile=self.kernels > 0)
        saved, recorded = results.read(self.output), results.recorded()
        conditions = setting(self.commit)
        timed: list[tuple[Trial, Row]] = []

        def save() -> None:
            results.save(saved | {row.name: row.entry for _, row in timed}, self.output)

        for name, trial, figures in schedule.run(makers, slow):
            timed.append((trial, row := Row(chosen[name], conditions, figures)))
            print(progress(row, Row.find(row.workload, recorded)), flush=True)
            save()
        save()  # With the times on the device, which the schedule adds last.
        failures = dict(schedule.failures)
        for trial, row in timed:
            failures |= {f"{row.name}, {who}": why for who, why in trial.failures.items()}
            if row.workload.on_device and trial.kernels:
                print(progress(row, Row.find(row.workload, recorded)))
            if self.kernels and (kernels := trial.kernels.get((OURS, "both"))):
                print(f"{row.name}, both passes:\n{device.listing(kernels, self.kernels)}\n")
        for what, why in failures.items():
            print(f"FAILED {what}: {why}")
        print(f"Saved {len(timed)} rows in {self.output}", flush=True)
        return failures


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return UNKNOWN


def setting(commit: str) -> dict[str, str]:
    return {
        "device": jax.devices()[0].device_kind,
        "JAX": jax.__version__,
        **torch_peers.versions(),
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "commit": commit,
    }


def progress(row: Row, recorded: Row | None = None) -> str:
    """A row in one line. A pair is forward / both passes, and other times are of both."""
    line = f"{row.name}: {pair(row.ms(OURS, which) for which in PASSES)} ms"
    if row.workload.on_device:
        if not row.is_profiled("both"):
            return f"{line} queued"
        line += " on the device"
    line += f", floor {row.workload.floor[1]:.3g}"
    if row.workload.target:
        line += f", target {row.workload.target[1]:.3g}"
    line += f", {row.contenders[OURS]['both']['scratch_bytes'] / 1e6:.0f} MB of scratch"
    if row.peers:
        line += f", speed-up {pair(map(row.speedup, PASSES))}"
    if others := [f"{who} {row.ms(who, 'both'):.3g}" for who in row.contenders if who != OURS]:
        line += f" ({'; '.join(others)})"
    if recorded:
        change = (row.ms(OURS, which) / recorded.ms(OURS, which) - 1 for which in PASSES)
        line += f", {pair(change, '+.1%')} on the recorded time"
        if row.peers and recorded.peers:
            line += f", the peer {row.peer_ms('both') / recorded.peer_ms('both') - 1:+.1%}"
    return line
