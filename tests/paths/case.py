import dataclasses
import functools
from collections.abc import Callable

import jax

from tests.helpers import normal, with_gradients


@dataclasses.dataclass(frozen=True)
class Case:
    """A call that reaches one of the kernels' paths."""

    name: str
    op: Callable  # (*arrays, implementation) -> one array
    make: Callable  # () -> arrays

    def run(self, implementation):
        """The result and the gradients."""
        op, arrays = functools.partial(self.op, implementation=implementation), self.make()
        result = jax.eval_shape(op, *arrays)
        return jax.jit(with_gradients(op))(normal(7, result.shape, result.dtype), *arrays)
