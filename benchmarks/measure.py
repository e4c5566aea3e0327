"""Times the contenders of one workload, and checks their results."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workload import LOWERING, Workload
from jax_ops._core.op import restrict

QUEUE_SECONDS = 0.03
QUEUES = 5
PASSES = ("forward", "both")


def milliseconds(function: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median time of a call, over several queues of calls."""

    def queue(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            function()
        wait(function())
        return (time.perf_counter() - start) / calls

    queue(1)
    calls = math.ceil(QUEUE_SECONDS / queue(2))
    return 1e3 * statistics.median(queue(calls) for _ in range(QUEUES))


def _both_passes(function: Callable[..., jax.Array], differentiate: Sequence[int]) -> Callable:
    def step(cotangent: jax.Array, *args: jax.Array) -> tuple:
        mask = tuple(i in differentiate for i in range(len(args)))
        restricted, varied = restrict(lambda *args: [function(*args)], args, mask)
        (result,), pullback = jax.vjp(restricted, *varied)
        # A network has other work between the passes, so XLA may not fuse them here either.
        result, cotangent = lax.optimization_barrier((result, cotangent))
        return result, *pullback((cotangent,))

    return step


@jax.jit
def _relative_error(got: jax.Array, expected: jax.Array) -> jax.Array:
    got, expected = got.astype("float32"), expected.astype("float32")
    return jnp.sqrt(jnp.sum((got - expected) ** 2) / jnp.sum(expected**2))


def _compile(lowered: jax.stages.Lowered) -> tuple[Any, float]:
    start = time.perf_counter()
    return lowered.compile(), time.perf_counter() - start


def measure(workload: Workload, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each named contender and pass: time, memory, compile time and error."""
    args = jax.jit(workload.arrays)(jax.random.key(0))
    result = jax.eval_shape(workload.contenders[LOWERING], *args)
    cotangent = jax.random.normal(jax.random.key(1), result.shape, result.dtype)
    operands = {"forward": tuple(args), "both": (cotangent, *args)}

    with ThreadPoolExecutor() as pool:
        jobs = {}
        for name in dict.fromkeys((LOWERING, *names)):
            function = workload.contenders[name]
            steps = function, _both_passes(function, workload.differentiate)
            for which, step in zip(PASSES, steps, strict=True):
                jobs[name, which] = pool.submit(_compile, jax.jit(step).lower(*operands[which]))

    def figures(name: str, which: str, expected: Sequence[jax.Array]) -> dict[str, float]:
        program, seconds = jobs[name, which].result()
        pairs = zip(jax.tree.leaves(program(*operands[which])), expected, strict=False)
        errors = [(float(_relative_error(a, b)), a.dtype) for a, b in pairs]
        for error, dtype in errors:
            if not error < max(1e-3, 2 * float(jnp.finfo(dtype).eps)):
                raise RuntimeError(f"{workload.name}: {name} is off by {error:.1e} in pass {which}")
        memory = program.memory_analysis()
        return {
            "ms": round(milliseconds(lambda: program(*operands[which]), jax.block_until_ready), 4),
            "scratch_bytes": memory.temp_size_in_bytes,
            "data_bytes": memory.argument_size_in_bytes + memory.output_size_in_bytes,
            "compile_seconds": round(seconds, 2),
            "error": float(f"{max(error for error, _ in errors):.1e}"),
        }

    expected = jobs[LOWERING, "both"].result()[0](*operands["both"])
    return {name: {which: figures(name, which, expected) for which in PASSES} for name in names}
