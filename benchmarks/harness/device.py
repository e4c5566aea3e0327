"""What the GPU does during a call, from JAX's profiler.

The profiler reads CUPTI, which sees all of the process's work, and so Torch's too. While it is on,
XLA launches the kernels of a CUDA graph one by one, and later calls may be slower for it.
"""

import collections
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax.profiler import ProfileData
from tabulate import tabulate

CALLS = 5
# The GPU rests so long on each side of a queue. The host's clock and the card's may then differ
# by half as much, and each kernel still falls to its own queue.
PAUSE_SECONDS = 0.006
QUEUE = "benchmark queue"  # Its name in the trace.
Key = TypeVar("Key")


class Kernel(NamedTuple):
    """One launch, with its times in ns. A copy or a fill of memory counts as one."""

    name: str
    start: float
    end: float


def union(intervals: Iterable[tuple[float, float]]) -> float:
    """The length that at least one of the intervals covers."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def milliseconds(kernels: Iterable[Kernel]) -> float:
    """A call's time on the device, from the kernels of its queue.

    Their sum would be too long: streams run side by side, and from Hopper on a kernel may start
    early and wait for the one before it.
    """
    return round(union((kernel.start, kernel.end) for kernel in kernels) / CALLS / 1e6, 4)


def queues(profile: ProfileData) -> list[list[Kernel]]:
    """The kernels of each queue in a trace, in the order in which the queues ran."""
    kernels, spans = [], []
    for plane in profile.planes:
        for line in plane.lines:
            if not plane.name.startswith("/device:GPU"):
                spans += [(e.start_ns, e.end_ns) for e in line.events if e.name == QUEUE]
            elif line.name.startswith("Stream"):  # Other lines hold counters and CUPTI's own work.
                kernels += [Kernel(e.name, e.start_ns, e.end_ns) for e in line.events]
    margin = 1e9 * PAUSE_SECONDS / 2
    return [
        [kernel for kernel in kernels if start - margin < kernel.start < end + margin]
        for start, end in sorted(spans)
    ]


def trace(
    functions: Mapping[Key, Callable[[], Any]], wait: Callable[[Any], Any]
) -> dict[Key, list[Kernel]]:
    """The kernels of a queue of `CALLS` calls of each function.

    The functions share one session of the profiler, which is slow to start and to stop.
    """
    if not functions:
        return {}
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for function in functions.values():
                wait(function())  # It may load kernels, or compile.
                time.sleep(PAUSE_SECONDS)
                with jax.profiler.TraceAnnotation(QUEUE):
                    for _ in range(CALLS - 1):
                        function()
                    wait(function())
                time.sleep(PAUSE_SECONDS)
        (file,) = Path(folder).rglob("*.xplane.pb")
        found = queues(ProfileData.from_file(str(file)))
    if not all(found):
        raise RuntimeError("the profiler saw no kernel in a call: is CUPTI missing, or in use?")
    return dict(zip(functions, found, strict=True))


def listing(kernels: list[Kernel], count: int) -> str:
    """A table of the kinds of kernel that take most of a call, and a line for all kernels."""
    kinds = collections.defaultdict(list)
    for kernel in kernels:
        name = kernel.name.removeprefix("void ").replace("(anonymous namespace)::", "")
        kinds[name.rstrip("_0123456789")[:110]].append(kernel)  # XLA numbers its fusions.
    longest = sorted(kinds.items(), key=lambda item: -milliseconds(item[1]))[:count]
    lines = [
        (milliseconds(own), len(own) / CALLS, name) for name, own in (*longest, ("All", kernels))
    ]
    return tabulate(lines, ("ms", "Launches", "Kernel"), floatfmt=(".4f", "g"))
