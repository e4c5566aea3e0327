"""What a traced value shows of its origin. This chooses among forms that agree up to rounding.

JAX offers no public view of the program that it is tracing, so these read tracers' attributes.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# XLA may give the result of these the buffer, or the value, of their operand.
_VIEWS = {
    "broadcast_in_dim",
    "convert_element_type",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "transpose",
}
# XLA fuses none of these into what reads their result.
_WALLS = {"cond", "ffi_call", "optimization_barrier", "pallas_call", "scan", "while"}


def _origin(value: Any) -> Any:
    """A constant, an argument of the program, or the result of a step that computes something."""
    while isinstance(value, jax.core.Tracer):
        step, held = getattr(value, "parent", None), getattr(value, "val", None)
        if step is not None and step.primitive.name in _VIEWS:
            value = step.in_tracers[0]
        elif isinstance(held, Literal):
            return held.val
        elif isinstance(held, jax.Array):  # Under `vmap`.
            value = held
        elif hasattr(value, "primal"):  # Under `grad`.
            value = value.primal
        else:
            break
    return value


def is_temporary(array: Any) -> bool:
    """Whether the program being traced computes `array`, so that XLA owns its buffer."""
    return getattr(_origin(array), "parent", None) is not None


def can_fuse(array: Any) -> bool:
    """Whether the program being traced computes `array` in a step that XLA may fuse."""
    step = getattr(_origin(array), "parent", None)
    return step is not None and step.primitive.name not in _WALLS


def differs_from_one(scalar: Any) -> bool:
    """Whether it is computed, or another constant. Nothing is known of a program's argument."""
    origin = _origin(scalar)
    if isinstance(origin, jax.core.Tracer):
        return is_temporary(origin)
    return bool(np.any(np.asarray(origin) != 1))
