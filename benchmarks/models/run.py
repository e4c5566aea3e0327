"""Times a training step of whole models, with Flax's layers, with ours, and under accelerate.

Each model and side compiles in a process of its own, as many at once as the machine has room for.
Then they take turns on the GPU. The figures are merged into the output file. With a compilation
cache, a side takes the algorithms that XLA has chosen for it before, and compiles much faster.
"""

import argparse
import contextlib
import hashlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import cache, device, measure, results, run, workers
from benchmarks.harness.workload import FLAX, OURS
from benchmarks.models import training
from benchmarks.models.results import Sides, merged

CHECKED_STEPS = 3
QUEUE_SECONDS = 0.1
Pair = tuple[str, str]  # A model and a side.


class Side:
    """A compiled step.

    Attributes:
      compile_seconds: Those of tracing and compiling with no cache. With a cache from an earlier
        run they are that run's, or None if the program has changed since.
    """

    def __init__(self, model: training.Model, side: str) -> None:
        self.step, folder = training.Step(model, side), cache.kept()
        cold, start = cache.is_cold(folder), time.perf_counter()
        lowered = self.step.lower()
        self.program = lowered.compile()
        self.compile_seconds = round(time.perf_counter() - start, 1) if cold else None
        if folder:
            note = folder / f"{hashlib.sha256(lowered.as_text().encode()).hexdigest()}.seconds"
            if cold:
                note.write_text(str(self.compile_seconds))
            elif note.exists():
                self.compile_seconds = float(note.read_text())
        self.arguments: Any = self.step.arguments()

    def _advance(self) -> jax.Array:
        state, loss = self.program(*self.arguments)
        self.arguments = state, *self.arguments[1:]
        return loss

    def measure(self) -> dict[str, Any]:
        self.arguments = jax.device_put(self.arguments)
        losses = [round(float(self._advance()), 5) for _ in range(CHECKED_STEPS)]
        times = measure.milliseconds({"step": self._advance}, jax.block_until_ready, QUEUE_SECONDS)
        memory: Any = self.program.memory_analysis()
        return {
            "ms": times["step"],
            "compile_seconds": self.compile_seconds,
            "losses": losses,
            "scratch_bytes": memory.temp_size_in_bytes,
        }

    def kernels(self) -> list[device.Kernel]:
        """Those of a queue of steps. Later steps may be slower for the profiler."""
        return device.trace({"step": self._advance}, jax.block_until_ready)["step"]


_side: Side  # In a worker.


def _compile(name: str, side: str) -> float | None:
    global _side
    _side = Side(training.MODELS[name], side)
    return _side.compile_seconds


def _call(method: str) -> Any:
    return getattr(_side, method)()


def _entry(name: str, side: str, figures: dict[str, Any]) -> dict[str, Any]:
    model = training.MODELS[name]
    layers = {"layers": model.layers} if side == OURS else {}
    return {"description": model.description, "sides": {side: figures | layers}}


def _progress(figures: dict[str, Any]) -> str:
    return (
        f"{figures.get('device_ms', 'unknown')} ms on the device, {figures['ms']} of wall time, "
        f"{figures['scratch_bytes'] / 1e9:.2f} GB of scratch, losses {figures['losses']}"
    )


def _loaded(
    pairs: Sequence[Pair], folder: Path, limit: float | None, failures: dict[str, str]
) -> Iterator[tuple[Pair, Executor]]:
    """Once all are compiled, gives the process that holds each step, until the next is asked for.

    A process that can be timed never hands memory back, and trying cuDNN's algorithms takes many
    GB. So a frugal process compiles each step first, and leaves it in the cache.
    """
    with contextlib.ExitStack() as stack:

        def start(pair: Pair, frugal: bool) -> tuple[Executor, Future]:
            worker = stack.enter_context(workers.process(folder.joinpath(*pair), frugal=frugal))
            return worker, worker.submit(os.getpid)

        first, second = ({pair: start(pair, frugal) for pair in pairs} for frugal in (True, False))
        jobs = {first[pair][0].submit(_compile, *pair): pair for pair in pairs}
        loads = {}
        with contextlib.suppress(TimeoutError):
            for job in futures.as_completed(list(jobs), limit):
                pair = jobs.pop(job)
                with measure.recording({}, ""):  # What fails here is left to the second process.
                    print(f"{', '.join(pair)}: compiled, cold in {job.result()} s", flush=True)
                loads[pair] = second[pair][0].submit(_compile, *pair)
                first[pair][0].shutdown(wait=False)
        for pair in jobs.values():
            os.kill(first[pair][1].result(), signal.SIGKILL)
            failures[", ".join(pair)] = f"not compiled within {limit} s"
        futures.wait(loads.values())
        for pair in filter(loads.__contains__, pairs):
            with measure.recording(failures, ", ".join(pair)):
                loads[pair].result()
                yield pair, second[pair][0]
            second[pair][0].shutdown()  # The next step needs its memory.


def time_models(
    path: Path, pairs: Sequence[Pair], commit: str, kernels: int = 0, limit: float | None = None
) -> dict[str, str]:
    """Times each model and side, saves after each, and gives what failed."""
    saved, setting = results.read(path), run.setting(commit)
    failures: dict[str, str] = {}
    size = math.ceil(len(pairs) / math.ceil(len(pairs) / max(workers.default_count(), 1)))
    with cache.shared() as folder:
        batches = (pairs[start : start + size] for start in range(0, len(pairs), size))
        steps = (step for batch in batches for step in _loaded(batch, folder, limit, failures))
        for (name, side), worker in steps:
            with measure.recording(failures, f"{name}, {side}"):
                figures = worker.submit(_call, "measure").result() | {"setting": setting}
                with measure.recording(failures, f"{name}, {side}, profiler"):
                    found = worker.submit(_call, "kernels").result()
                    figures["device_ms"] = device.milliseconds(found)
                    if kernels:
                        print(f"{name}, {side}:\n{device.listing(found, kernels)}")
                saved[name] = merged(saved.get(name), _entry(name, side, figures))
                results.save(saved, path)
                print(f"{name}, {side}: {_progress(figures)}", flush=True)
    recorded = results.recorded()
    for name in dict.fromkeys(name for name, _ in pairs if name in saved):
        # A side that was left out is compared by its recorded figures.
        entry = merged(recorded.get(name), saved[name])
        for side in training.MODELS[name].targets:
            if sides := Sides.find(name, entry["description"], {name: entry}, side):
                print(f"{name}, {side}: {sides.speedup:.3g} times as fast on the device as {FLAX}")
                if not sides.agree:
                    failures[f"{name}, {side}"] = f"its losses are not those of {FLAX}"
    return failures


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks models", description=__doc__)
    known = [name.removeprefix("model/") for name in training.MODELS]
    parser.add_argument("models", nargs="*", help=f"by default all of them: {', '.join(known)}")
    parser.add_argument("--side", choices=training.SIDES, help="by default all")
    parser.add_argument("--compile-limit", type=float, help="the seconds that compiling may take")
    run.add_options(parser)
    options = parser.parse_args(arguments)

    names = dict.fromkeys(name.removeprefix("model/") for name in options.models or known)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no model {unknown[0]!r}; there are {', '.join(known)}")
    run.require_kernels()
    sides = [options.side] if options.side else list(training.SIDES)
    models = {f"model/{name}": training.MODELS[f"model/{name}"] for name in names}
    pairs = [(n, side) for n, m in models.items() for side in sides if side in (FLAX, *m.targets)]
    if not pairs:
        parser.error(f"none of these models has the side {options.side}")
    commit = options.commit or run.commit()
    if failures := time_models(
        options.output, pairs, commit, options.kernels, options.compile_limit
    ):
        sys.exit("\n".join(f"FAILED {what}: {why}" for what, why in failures.items()))
