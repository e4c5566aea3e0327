"""Times the contenders of one workload, and checks their results."""

import contextlib
import functools
import math
import os
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import profiler

from benchmarks import torch_peers
from benchmarks.workload import OURS, PASSES, QUEUE_SECONDS, REFERENCE, Workload

QUEUES = 5
SLOW_SECONDS = 0.15  # A call that takes longer is timed once.
FAST_MS = 0.1  # Below this the dispatch of a call shows.
Key = TypeVar("Key")


def milliseconds(
    functions: Mapping[Key, Callable[[], Any]],
    wait: Callable[[Any], Any],
    queue_seconds: float = QUEUE_SECONDS,
) -> dict[Key, float]:
    """The median time of each call, over several queues of calls.

    The functions take turns, so that a card that warms up or slows down does so for all.
    """

    def queue(key: Key, calls: int) -> float:
        function, start = functions[key], time.perf_counter()
        for _ in range(calls - 1):
            function()
        wait(function())
        return (time.perf_counter() - start) / calls

    times: dict[Key, list[float]] = {}
    lengths: dict[Key, int] = {}
    for key in functions:
        queue(key, 1)  # The first call loads its kernels, and would pass for a slow one.
        if (first := queue(key, 1)) > SLOW_SECONDS:
            times[key] = [queue(key, 1)]
        else:
            sample = queue(key, math.ceil(queue_seconds / first))
            times[key], lengths[key] = [], math.ceil(queue_seconds / sample)
    for _ in range(QUEUES):
        for key, calls in lengths.items():
            times[key].append(queue(key, calls))
    return {key: round(1e3 * statistics.median(found), 4) for key, found in times.items()}


def _both_passes(function: Callable[..., jax.Array], differentiate: Sequence[int]) -> Callable:
    def step(cotangent: jax.Array, *args: jax.Array) -> tuple:
        def restricted(*varied: jax.Array) -> jax.Array:
            given = dict(zip(differentiate, varied, strict=True))
            return function(*(given.get(i, arg) for i, arg in enumerate(args)))

        result, pullback = jax.vjp(restricted, *(args[i] for i in differentiate))
        if result.ndim == 0:  # A loss.
            return result, *pullback(jnp.ones_like(result))
        # A network has other work between the passes, so XLA may not fuse them here either.
        result, cotangent = lax.optimization_barrier((result, cotangent))
        return result, *pullback(cotangent)

    return step


def _relative_error(got: jax.Array, expected: jax.Array) -> jax.Array:
    got, expected = got.astype("float32"), expected.astype("float32")
    return jnp.sqrt(jnp.sum((got - expected) ** 2) / jnp.sum(expected**2))


@contextlib.contextmanager
def recording(failures: dict[str, str], name: str) -> Iterator[None]:
    """Keeps an error under `name` and goes on, so that it does not end a long run."""
    try:
        yield
    except Exception as error:
        failures[name] = f"{type(error).__name__}: {error}"[:500]
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()


class Compiler(contextlib.ExitStack):
    """Compiles workloads side by side, and equal programs once. Leaving it waits for them all."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[str, Future] = {}
        self.cores = threading.Semaphore(os.cpu_count() or 1)

    def lane(self) -> Callable[..., Future]:
        """Starts jobs that run in turn, so that they share XLA's choice for an equal product."""
        return functools.partial(self._start, self.enter_context(ThreadPoolExecutor(1)))

    def _start(self, lane: ThreadPoolExecutor, function: Callable, *args: Any) -> Future:
        """A job that gives the program, and the seconds that it took to compile."""
        lowered = jax.jit(function).lower(*args)

        def run() -> tuple[Any, float]:
            with self.cores:
                start = time.perf_counter()
                return lowered.compile(), time.perf_counter() - start

        # With one device no custom partitioning hides anything from the text.
        text = lowered.as_text().partition("\n")[2]
        if text not in self.jobs:
            self.jobs[text] = lane.submit(run)
        return self.jobs[text]


class Trial:
    """A workload's programs. The compiler should be idle before `measure`.

    Attributes:
      failures: Why a contender has no figures. If the op or its reference fails, that is raised.
    """

    def __init__(self, workload: Workload, peers: bool, compiler: Compiler) -> None:
        self.workload, self.peers = workload, peers
        self.names = [name for name in workload.contenders if peers or name.startswith(OURS)]
        self.failures: dict[str, str] = {}
        key = jax.random.key(0)
        args = jax.eval_shape(workload.arrays, key)
        result = jax.eval_shape(workload.contenders[REFERENCE], *args)

        def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
            cotangent = jax.random.normal(jax.random.fold_in(key, 1), result.shape)
            return cotangent.astype(result.dtype), *workload.arrays(key)

        start = compiler.lane()
        self.arrays = start(arrays, key)
        self.programs: dict[tuple[str, str], Future] = {}
        for name in dict.fromkeys((REFERENCE, *self.names)):
            function = workload.contenders[name]
            both = _both_passes(function, workload.differentiate)
            with self._attempt(name):
                self.programs[name, "forward"] = start(function, *args)
                self.programs[name, "both"] = start(both, result, *args)
        outputs = result, *(args[i] for i in workload.differentiate)
        self.errors = [start(_relative_error, a, a) for a in outputs]

    def _attempt(self, name: str) -> contextlib.AbstractContextManager[None]:
        needed = name in (OURS, REFERENCE)
        return contextlib.nullcontext() if needed else recording(self.failures, name)

    def _working(self) -> list[str]:
        return [name for name in self.names if name not in self.failures]

    def device_ms(self, which: str) -> float:
        """The time of the library's kernels alone. The profiler may slow down later calls."""
        cotangent, *args = self.arrays.result()[0](jax.random.key(0))
        timed = profiler.measure(self.programs[OURS, which].result()[0], iterations=QUEUES)
        times: Any = timed(*args if which == "forward" else (cotangent, *args))[1]
        return round(statistics.median(times), 4)

    def measure(self) -> dict[str, dict[str, Any]]:
        """For each contender and pass: time, error, and for JAX's memory and compile time."""
        cotangent, *args = self.arrays.result()[0](jax.random.key(0))
        operands = {"forward": args, "both": (cotangent, *args)}
        expected = self.programs[REFERENCE, "both"].result()[0](*operands["both"])

        def check(name: str, results: Sequence[jax.Array]) -> float:
            worst = 0.0
            for job, got, wanted in zip(self.errors, results, expected, strict=False):
                error = float(job.result()[0](got.astype(wanted.dtype), wanted))
                rounding = jnp.finfo(args[0].dtype if self.workload.composite else got.dtype).eps
                if not error < max(self.workload.tolerance, 2 * float(rounding)):
                    raise RuntimeError(f"{self.workload.name}: {name} is off by {error:.1e}")
                worst = max(worst, error)
            return float(f"{worst:.1e}")

        def of_jax(name: str, which: str) -> dict[str, float]:
            program, seconds = self.programs[name, which].result()
            memory = program.memory_analysis()
            return {
                "error": check(name, jax.tree.leaves(program(*operands[which]))),
                "scratch_bytes": memory.temp_size_in_bytes,
                "data_bytes": memory.argument_size_in_bytes + memory.output_size_in_bytes,
                "compile_seconds": round(seconds, 2),
            }

        def of_torch(name: str, function: Callable) -> dict[str, dict[str, float]]:
            steps = torch_peers.passes(function, self.workload.differentiate, cotangent, args)
            errors = [check(name, torch_peers.to_jax(step())) for step in steps]
            ms = milliseconds(dict(zip(PASSES, steps, strict=True)), torch_peers.wait)
            return {p: {"error": e, "ms": ms[p]} for p, e in zip(PASSES, errors, strict=True)}

        figures = {}
        for name in self._working():
            with self._attempt(name):
                figures[name] = {which: of_jax(name, which) for which in PASSES}
        for which in PASSES:
            jobs = {name: self.programs[name, which] for name in figures}
            calls = {j: functools.partial(j.result()[0], *operands[which]) for j in jobs.values()}
            times = milliseconds(calls, jax.block_until_ready, self.workload.queue_seconds)
            for name, job in jobs.items():
                figures[name][which]["ms"] = times[job]
        for name, function in self.workload.torch_contenders.items() if self.peers else ():
            with self._attempt(name):
                figures[name] = of_torch(name, function)
            torch_peers.release()
        return figures
