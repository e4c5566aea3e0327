"""The entry point through which every op runs."""

import functools
import hashlib
from collections.abc import Callable
from typing import Literal

import jax

from jax_ops._src.core import checks, primitive
from jax_ops._src.core.call import Call
from jax_ops._src.core.op import Arrays, Op

Implementation = Literal["cuda", "xla"] | None


def run(op: Op, implementation: str | None, *args: jax.Array) -> Arrays:
    """The results of `op`, under the conventions that all ops share."""
    return _jitted(op, checks.implementation(implementation))(*args)


@functools.lru_cache(maxsize=4096)
def _jitted(op: Op, implementation: str | None) -> Callable[..., Arrays]:
    """A `jit` that is kept, so that eager calls compile once."""
    call = Call(op, implementation)

    def function(*args: jax.Array) -> Arrays:
        return primitive.bind(call, *args)

    # The persistent compilation cache cannot see inside a custom partitioning. Without the options
    # in this name, two programs that differ only in them could share an entry.
    digest = hashlib.sha256(repr((op.options, op.ins, op.outs)).encode()).hexdigest()[:16]
    function.__name__ = f"{op.name}_{digest}"
    return jax.jit(function)
