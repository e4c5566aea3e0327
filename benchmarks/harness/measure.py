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

from benchmarks.harness import device, torch_peers
from benchmarks.harness.workload import OURS, PASSES, QUEUE_SECONDS, Workload

QUEUES = 5
SLOW_SECONDS = 0.15  # A call that takes longer is timed once.
FAST_MS = 0.1  # Below this the dispatch of a call shows.
LONG_MS = 5  # Above this it cannot, even with cuDNN's work on a slow host.
Key = TypeVar("Key")
Figures = dict[str, dict[str, dict[str, Any]]]  # By contender and pass.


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
        # Side by side, large workloads run out of memory, and XLA fails or skips algorithms.
        self.large_lane = self.lane()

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
    """A workload's programs. Nothing else should use the GPU while they are timed.

    Attributes:
      failures: Why a contender has no figures. If the op or its reference fails, that is raised.
      kernels: Those of each contender and pass that has been profiled.
    """

    needed: tuple[str, ...] = (OURS,)  # Besides the reference.

    def __init__(self, workload: Workload, peers: bool, compiler: Compiler) -> None:
        self.workload = workload
        self.names = [name for name in workload.contenders if peers or name.startswith(OURS)]
        self.torch_contenders = workload.torch_contenders if peers else {}
        self.failures: dict[str, str] = {}
        self.checked: Figures = {}
        self.kernels: dict[tuple[str, str], list[device.Kernel]] = {}
        self.torch_errors: dict[str, list[float]] = {}
        key = jax.random.key(0)
        args = jax.eval_shape(workload.arrays, key)
        result = jax.eval_shape(workload.contenders[workload.reference], *args)

        def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
            cotangent = jax.random.normal(jax.random.fold_in(key, 1), result.shape)
            return cotangent.astype(result.dtype), *workload.arrays(key)

        self.start = compiler.large_lane if workload.large else compiler.lane()
        self.maker = self.start(arrays, key)
        self.programs: dict[tuple[str, str], Future] = {}
        # The library's two passes come first: later programs reuse the algorithms found for them.
        for name in dict.fromkeys((OURS, workload.reference, *self.names)):
            function = workload.contenders[name]
            both = _both_passes(function, workload.differentiate)
            with self._attempt(name):
                self.programs[name, "both"] = self.start(both, result, *args)
                if name in self.names:
                    self.programs[name, "forward"] = self.start(function, *args)
        outputs = result, *(args[i] for i in workload.differentiate)
        self.errors = [self.start(_relative_error, a, a) for a in outputs]
        self.input_dtype = args[0].dtype

    @property
    def compile_seconds(self) -> float | None:
        job = self.programs.get((OURS, "both"))
        return round(job.result()[1], 2) if job and not job.exception() else None

    def _attempt(self, name: str) -> contextlib.AbstractContextManager[None]:
        needed = name in (*self.needed, self.workload.reference)
        return contextlib.nullcontext() if needed else recording(self.failures, name)

    def _program(self, name: str, which: str) -> Any:
        return self.programs[name, which].result()[0]

    def operands(self) -> dict[str, Sequence[jax.Array]]:
        """Those of each pass, made anew so that a waiting trial holds no memory."""
        cotangent, *args = self.maker.result()[0](jax.random.key(0))
        return {"forward": args, "both": (cotangent, *args)}

    def error(self, name: str, place: int, got: jax.Array, wanted: jax.Array) -> float:
        """The relative error of the result (place 0) or a gradient. Too large a one is raised."""
        error = float(self.errors[place].result()[0](got.astype(wanted.dtype), wanted))
        rounding = jnp.finfo(self.input_dtype if self.workload.composite else got.dtype).eps
        usual = max(self.workload.tolerance, 2 * float(rounding))
        if not error < self.workload.inexact_peers.get(name, usual):
            raise RuntimeError(f"{self.workload.name}: {name} is off by {error:.1e}")
        return float(f"{error:.1e}")

    def _worst(self, name: str, got: Sequence[jax.Array], wanted: Sequence[jax.Array]) -> float:
        return max(self.error(name, i, array, wanted[i]) for i, array in enumerate(got))

    def check(self) -> None:
        """Runs each of JAX's contenders once, for its error and memory."""
        operands = self.operands()
        expected = self._program(self.workload.reference, "both")(*operands["both"])

        def figures(name: str, which: str) -> dict[str, float]:
            program = self._program(name, which)
            memory = program.memory_analysis()
            return {
                "error": self._worst(name, jax.tree.leaves(program(*operands[which])), expected),
                "scratch_bytes": memory.temp_size_in_bytes,
                "data_bytes": memory.argument_size_in_bytes + memory.output_size_in_bytes,
            }

        for name in self.names:
            if name not in self.failures:
                with self._attempt(name):
                    self.checked[name] = {which: figures(name, which) for which in PASSES}

    def time_jax(self) -> Figures:
        """For each of JAX's contenders and each pass: time, error and memory."""
        if not self.checked:
            self.check()
        operands = self.operands()
        for which in PASSES:
            jobs = {name: self.programs[name, which] for name in self.checked}
            calls = {j: functools.partial(j.result()[0], *operands[which]) for j in jobs.values()}
            times = milliseconds(calls, jax.block_until_ready, self.workload.queue_seconds)
            for name, job in jobs.items():
                self.checked[name][which]["ms"] = times[job]
        return self.checked

    def _with_torch(
        self, timer: Callable[[dict[str, Callable]], dict[str, float]] | None
    ) -> Figures:
        figures: Figures = {}
        names = [name for name in self.torch_contenders if name not in self.failures]
        if not names:
            return figures
        cotangent, *args = jax.block_until_ready(self.operands()["both"])

        def run(name: str) -> None:
            function, workload = self.torch_contenders[name], self.workload
            steps = torch_peers.passes(function, workload.differentiate, cotangent, args)
            if name not in self.torch_errors:
                expected = self._program(workload.reference, "both")(cotangent, *args)
                found = [self._worst(name, torch_peers.to_jax(step()), expected) for step in steps]
                self.torch_errors[name] = found
            if timer:
                ms = timer(dict(zip(PASSES, steps, strict=True)))
                errors = zip(PASSES, self.torch_errors[name], strict=True)
                figures[name] = {which: {"error": e, "ms": ms[which]} for which, e in errors}
                figures[name]["both"]["scratch_bytes"] = torch_peers.scratch_bytes(steps[1])

        for name in names:
            with self._attempt(name):
                run(name)
            torch_peers.release()
        return figures

    def check_torch(self) -> None:
        """Runs each of Torch's contenders once, which is when it chooses its algorithms."""
        self._with_torch(None)

    def time_torch(self, on_device: bool = False) -> Figures:
        """For each of Torch's contenders and each pass: time and error, and the memory of both."""

        def timer(calls: dict[str, Callable]) -> dict[str, float]:
            if not on_device:
                return milliseconds(calls, torch_peers.wait, self.workload.queue_seconds)
            traced = device.trace(calls, torch_peers.wait)
            return {which: device.milliseconds(kernels) for which, kernels in traced.items()}

        return self._with_torch(timer)

    def profile(self, always: bool = False) -> None:
        """Adds times on the device to the figures of `time_jax`, where dispatch may show.

        Args:
          always: Whether to profile the library's two passes, however long they take.
        """
        every = self.workload.on_device
        wanted = [
            (name, which)
            for name, own in self.checked.items()
            for which in PASSES
            if own[which]["ms"] < (LONG_MS if every else FAST_MS if name == OURS else 0)
            or (always and (name, which) == (OURS, "both"))
        ]
        if not wanted:
            return
        operands = self.operands()
        calls = {key: functools.partial(self._program(*key), *operands[key[1]]) for key in wanted}
        self.kernels = device.trace(calls, jax.block_until_ready)
        for (name, which), kernels in self.kernels.items():
            self.checked[name][which]["device_ms"] = device.milliseconds(kernels)
