"""Checks that a call gives the same again, and while others run."""

from concurrent.futures import ThreadPoolExecutor

import jax

from jax_ops._src.testing.comparison import assert_close, assert_equal
from jax_ops._src.testing.subject import (
    Check,
    NotApplicable,
    Subject,
    default_platform,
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


def _threads(subject: Subject) -> None:
    """Two threads for each batch size, so that they trace, compile and run at once."""
    step, device = jax.jit(with_gradients(subject.op)), jax.default_device.value
    examples = []
    for index, batch in enumerate((3, 21, 3, 21)):
        pairs = zip(subject.resized(index + batch), subject.batched, strict=True)
        arrays = [a[index:] if batched else a for a, batched in pairs]
        examples.append((subject.cotangent(arrays), *arrays))

    def work(args: tuple) -> list:
        # Each thread has its own settings.
        with jax.default_matmul_precision("highest"), jax.default_device(device):
            return [step(*args) for _ in range(25)]

    with ThreadPoolExecutor(len(examples)) as pool:
        results = list(pool.map(work, examples))
    for got, (cotangent, *arrays) in zip(results, examples, strict=True):
        assert_close(got, [subject.expected(cotangent, arrays)] * len(got))


CHECKS: dict[str, Check] = {"determinism/repeats": _repeats, "determinism/threads": _threads}
