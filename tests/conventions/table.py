"""The ops that the conventions suite covers. A new op needs one entry here."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import pytest

import jax_ops
from tests.helpers import normal
from tests.hinge.data import trees
from tests.oracles import hinge


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    op: Callable  # (*arrays, implementation) -> one array
    make: Callable  # (seed, batch, dtype) -> arrays
    oracle: Callable  # (*arrays, cotangent) -> result, gradients of the floating arrays
    names: tuple[str, ...]  # of the arrays
    batched: tuple[bool, ...]  # which arrays have the batch as their first axis
    kernels: tuple[str, str]  # forward and backward
    takes_deterministic: bool = False

    def arrays(self, seed=0, batch=4, dtype="float32"):
        return self.make(seed, batch, dtype)

    def using(self, implementation, **options):
        return lambda *arrays: self.op(*arrays, implementation=implementation, **options)

    def cotangent(self, arrays, seed=99):
        result = jax.eval_shape(self.using("xla"), *arrays)
        return normal(seed, result.shape, result.dtype)

    def expected(self, cotangent, *arrays):
        return self.oracle(*map(np.asarray, arrays), cotangent=np.asarray(cotangent))


def _hinge(name, op, oracle, shape, count, features, extra, **options):
    def make(seed, batch, dtype):
        parameters = trees(seed, count, 3, features, kind=options["kind"], extra=extra, dtype=dtype)
        return normal(seed + 1000, (batch, *shape), dtype), *parameters

    return Entry(
        name=name,
        op=functools.partial(op, **options),
        make=make,
        oracle=functools.partial(oracle, **options),
        names=("x", "thresholds", "ordinals", "weights"),
        batched=(True, False, False, False),
        kernels=("hinge_forward", "hinge_backward"),
        takes_deterministic=True,
    )


_WINDOW = {"stride": (1, 2), "padding": ((1, 0), (1, 1)), "dilation": (1, 1)}

TABLE = [
    _hinge(
        "hinge_conv",
        functools.partial(jax_ops.hinge_conv, kernel_size=(2, 3)),
        functools.partial(hinge.conv, size=(2, 3)),
        shape=(4, 5, 2),
        count=(4, 2),
        features=6,
        extra=(),
        kind="tree",
        **_WINDOW,
    ),
    _hinge(
        "hinge_forest",
        jax_ops.hinge_forest,
        hinge.forest,
        shape=(6,),
        count=(4,),
        features=6,
        extra=(2,),
        kind="fern",
    ),
]

every_op = pytest.mark.parametrize("entry", TABLE, ids=lambda entry: entry.name)
