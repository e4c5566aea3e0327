import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jax_ops._src.testing.comparison import is_floating
from tests import expect, spy
from tests.helpers import normal, with_gradients

NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


@dataclasses.dataclass(frozen=True)
class Case:
    """A call that reaches one of the kernels' paths."""

    name: str
    op: Callable  # (*arrays, implementation) -> one array
    make: Callable  # () -> arrays
    reproducible: bool = True  # Whether the gradients are, as well as the result.
    terms: Callable = expect.homogeneous  # One of tests/expect.py, with its options.
    in_float64: bool = True  # For the reference, unless float32's rounding decides between samples.

    def lower(self, implementation):
        """The program for the result and the gradients, and its arguments."""
        op, arrays = functools.partial(self.op, implementation=implementation), self.make()
        result = jax.eval_shape(op, *arrays)
        arrays = jax.device_put((normal(7, result.shape, result.dtype), *arrays))
        return jax.jit(with_gradients(op)).lower(*arrays), arrays

    def lower_spied(self):
        with spy.installed():
            return self.lower("cuda")

    def expected(self, cotangent, *arrays):
        """From the reference, on the CPU: its loops would wait for a GPU that is shared."""
        step = jax.jit(with_gradients(functools.partial(self.op, implementation="xla")))

        def wide(array):
            if not is_floating(array):
                return array
            return np.asarray(array, "float64" if self.in_float64 else "float32")

        def truth(*arrays, cotangent):
            with jax.default_device("cpu"), jax.enable_x64(self.in_float64):
                return jax.device_get(step(*map(wide, (cotangent, *arrays))))

        cotangent, *arrays = jax.device_get((cotangent, *arrays))
        return self.terms(*arrays, cotangent=cotangent, truth=truth)
