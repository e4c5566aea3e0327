import dataclasses
import functools
from collections.abc import Callable

import jax

from tests import spy
from tests.helpers import normal, with_gradients

NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


@dataclasses.dataclass(frozen=True)
class Case:
    """A call that reaches one of the kernels' paths."""

    name: str
    op: Callable  # (*arrays, implementation) -> one array
    make: Callable  # () -> arrays
    reproducible: bool = True  # Whether the gradients are, as well as the result.
    long_sums: bool = False  # XLA's CPU code would lose more in float32 than the tolerance.

    def lower(self, implementation):
        """The program for the result and the gradients, and its arguments."""
        op, arrays = functools.partial(self.op, implementation=implementation), self.make()
        result = jax.eval_shape(op, *arrays)
        arrays = jax.device_put((normal(7, result.shape, result.dtype), *arrays))
        return jax.jit(with_gradients(op)).lower(*arrays), arrays

    def lower_spied(self):
        with spy.installed():
            return self.lower("cuda")

    def run(self, implementation):
        lowered, arrays = self.lower(implementation)
        return lowered.compile()(*arrays)
