"""Takes many trials through two phases: all compile side by side, then each has the GPU alone.

A trial that is slow to compile is first rehearsed in a worker, which leaves its programs in the
compilation cache for this process to load. Torch's choice of algorithm cannot leave a process, so
that same worker times Torch when the trial's turn comes.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor, Future, as_completed

import jax

from benchmarks.harness import cache, workers
from benchmarks.harness.measure import Compiler, Figures, Trial, recording
from benchmarks.harness.workload import OURS, PASSES

Maker = Callable[[Compiler], Trial]

_rehearsed: dict[str, Trial] = {}  # In a worker.


def _rehearse(name: str, make: Maker) -> float | None:
    """Runs everything once, and gives the seconds that the library's program took to compile."""
    with Compiler() as compiler:
        trial = _rehearsed[name] = make(compiler)
    trial.check()
    trial.check_torch()
    return trial.compile_seconds


def _time_torch(name: str, on_device: bool = False) -> Figures:
    trial = _rehearsed[name]
    figures = trial.time_torch(on_device)
    if missing := [who for who in trial.torch_contenders if who not in figures]:
        raise RuntimeError(f"{missing[0]}: {trial.failures[missing[0]]}")
    return figures


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=int,
        help="processes that compile convolutions and Torch's layers; by default one for each "
        "spare core. With 0 each algorithm is chosen on an idle GPU",
    )
    parser.add_argument(
        "--compile-limit",
        type=float,
        help="the seconds after which the workers start no more rows, and the others are timed",
    )


@dataclasses.dataclass
class Schedule:
    """What a worker fails to do is done in this process, after the trials that had no trouble.

    Attributes:
      count: That of the workers, or None for as many as fit.
      limit: The seconds after which they start no more trials.
      every_profile: Whether to profile the library in every trial, however slow.
      failures: Why a trial has no figures.
    """

    count: int | None = None
    limit: float | None = None
    every_profile: bool = False
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def run(
        self, makers: Mapping[str, Maker], slow: Collection[str]
    ) -> Iterator[tuple[str, Trial, Figures]]:
        """Yields each trial as soon as it is timed. The makers of the slow ones must pickle.

        Times on the device are added to the figures last, since the profiler slows later calls.
        """
        start, cold = time.monotonic(), cache.is_cold(cache.kept())
        count = min(workers.default_count() if self.count is None else self.count, len(slow))
        trials: dict[str, Trial] = {}
        rehearsals: dict[str, tuple[Executor, float | None]] = {}
        with contextlib.ExitStack() as stack:
            jobs: dict[Future, str] = {}
            if count:
                pool = workers.Workers(count, stack.enter_context(cache.shared()))
                stack.enter_context(pool)
                jobs = {pool.submit(functools.partial(_rehearse, n, makers[n])): n for n in slow}
            with Compiler() as compiler:
                for name in (name for name in makers if name not in jobs.values()):
                    with recording(self.failures, name):
                        trials[name] = makers[name](compiler)
                for job in self._finished(jobs, start):
                    name = jobs[job]
                    with recording({}, name):
                        rehearsals[name] = job.result()
                        trial = makers[name](compiler)
                        trial.check()  # cuDNN builds its plan again, while the workers go on.
                        trials[name] = trial
                        print(f"{name}: ready after {time.monotonic() - start:.0f} s", flush=True)
            print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)

            timed = []
            for name in sorted(makers, key=lambda name: name not in trials):
                if name in self.failures:
                    continue
                with recording(self.failures, name):
                    if name not in trials:
                        rehearsals.pop(name, None)
                        with Compiler() as compiler:
                            trials[name] = makers[name](compiler)
                    worker, seconds = rehearsals.get(name, (None, trials[name].compile_seconds))
                    figures, timer = self._time(name, trials[name], worker)
                    if cold and OURS in figures and (worker or name not in jobs.values()):
                        figures[OURS]["both"]["compile_seconds"] = seconds
                    timed.append((name, trials[name], timer, figures))
                    yield name, trials[name], figures
            print(f"Timed after {time.monotonic() - start:.0f} s", flush=True)
            for name, trial, timer, figures in timed if jax.default_backend() == "gpu" else ():
                with recording(trial.failures, "profiler"):
                    self._profile(name, trial, timer, figures)
            print(f"Profiled after {time.monotonic() - start:.0f} s", flush=True)

    def _finished(self, jobs: Mapping[Future, str], start: float) -> Iterator[Future]:
        waiting = set(jobs)
        with contextlib.suppress(TimeoutError):
            left = None if self.limit is None else start + self.limit - time.monotonic()
            for job in as_completed(jobs, left):
                waiting.remove(job)
                yield job
        for job in jobs:
            if job.cancel():
                waiting.remove(job)
                self.failures[jobs[job]] = f"not started within {self.limit} s"
        yield from as_completed(waiting)

    def _time(
        self, name: str, trial: Trial, worker: Executor | None
    ) -> tuple[Figures, Executor | None]:
        """The figures, and the worker if it was the one to time Torch."""
        figures = trial.time_jax()
        if worker and trial.torch_contenders:
            with recording({}, name):
                return figures | worker.submit(_time_torch, name).result(), worker
        return figures | trial.time_torch(), None

    def _profile(self, name: str, trial: Trial, worker: Executor | None, figures: Figures) -> None:
        trial.profile(self.every_profile)
        if trial.workload.on_device and trial.torch_contenders:
            found = (
                worker.submit(_time_torch, name, True).result()
                if worker
                else trial.time_torch(True)
            )
            for who, which in itertools.product(found, PASSES):
                figures[who][which]["device_ms"] = found[who][which]["ms"]
