"""Checks that a call gives the same again, and while others run."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.testing.comparison import assert_close, assert_equal
from jax_ops._src.testing.subject import (
    Check,
    Function,
    NotApplicable,
    Subject,
    default_platform,
    in_turn,
    of_floats,
    total,
    with_gradients,
)


def _repeats(subject: Subject) -> None:
    on_cpu = default_platform() == "cpu"
    if subject.implementation == "xla" and not on_cpu:
        raise NotApplicable  # XLA's own atomics are only ordered under its flags.
    # A race needs many blocks at once.
    arrays = subject.resized(30 if on_cpu else 3000)
    args = jax.device_put((subject.cotangent(arrays), *arrays))
    step = jax.jit(with_gradients(subject.op))
    first = step(*args)
    for _ in range(100):
        assert_equal(step(*args), first)


def _in_threads(jobs: Sequence[Callable[[], Any]]) -> list:
    device = jax.default_device.value

    def work(job: Callable[[], Any]) -> Any:
        # Each thread has its own settings.
        with jax.default_matmul_precision("highest"), jax.default_device(device):
            return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(work, jobs))


def _threads(subject: Subject) -> None:
    """Two threads for each batch size, so that they trace, compile and run at once."""
    step = jax.jit(with_gradients(subject.op))
    examples = []
    for index, batch in enumerate((3, 21, 3, 21)):
        pairs = zip(subject.resized(index + batch), subject.batched, strict=True)
        arrays = [a[index:] if batched else a for a, batched in pairs]
        examples.append((subject.cotangent(arrays), *arrays))

    def work(args: tuple) -> list:
        return [step(*args) for _ in range(25)]

    results = _in_threads([functools.partial(work, args) for args in examples])
    for got, (cotangent, *arrays) in zip(results, examples, strict=True):
        assert_close(got, [subject.expected(cotangent, arrays)] * len(got))


def _shared_function(subject: Subject, dtype: str) -> tuple[Function, Function, list]:
    """Two ways to differentiate one new jitted function, whose forward pass JAX then caches."""
    arrays = subject.cast(dtype, dtype)
    cotangent = jax.tree.map(lambda c: np.full_like(c, 1 / 3), subject.cotangent(arrays))
    of_first, first = of_floats(subject.op, arrays, subject.varied[:1])
    loss = jax.jit(lambda x: total(of_first(x), cotangent))

    def eager() -> jax.Array:
        value, pullback = jax.vjp(loss, *first)
        return pullback(jnp.ones_like(value))[0]

    return eager, lambda: jax.jit(jax.grad(loss))(*first), [cotangent, arrays]


def _history(subject: Subject) -> None:
    """A gradient has the same bits, whatever was traced before it."""
    alone = _shared_function(subject, "bfloat16")[1]()
    eager, jitted, _ = _shared_function(subject, "bfloat16")
    eager()
    assert_equal(jitted(), alone)


def _threads_on_one_function(subject: Subject) -> None:
    *ways, example = _shared_function(subject, "float32")
    expected = subject.expected(*example)[1][subject.floats.index(subject.varied[0])]
    assert_close(_in_threads(ways), [expected] * len(ways))


CHECKS: dict[str, Check] = {
    "determinism/repeats": in_turn(_repeats, _history),
    "determinism/threads": in_turn(_threads, _threads_on_one_function),
}
