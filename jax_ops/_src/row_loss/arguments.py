"""Checks of the arguments that several losses take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.row_loss.operands import SCALAR_RANGES
from jax_ops._src.rows.kernels import check_classes


def logits(name: str, value: ArrayLike) -> jax.Array:
    """With the classes last."""
    array = checks.floating(name, value)
    if array.ndim == 0:
        raise ValueError(f"{name} must have shape (..., classes), got {array.shape}")
    check_classes(name, array.shape, array.shape[-1])
    return array


def _temperatures(value: ArrayLike, examples: tuple[int, ...]) -> jax.Array:
    array = checks.array("temperature", value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        checks.float_dtype("temperature", array.dtype)
    return checks.broadcastable("temperature", array, "the examples", examples)


def scalars(examples: tuple[int, ...], **options: Any) -> dict[str, Any]:
    """Those that change anything, so that the others cost nothing."""
    checked: dict[str, Any] = {}
    for name, value in options.items():
        if name == "temperature" and isinstance(value, jax.Array | np.ndarray) and value.ndim:
            checked[name] = _temperatures(value, examples)
        elif value is not None or not name.endswith("softcap"):
            value = checks.scalar(name, value, *SCALAR_RANGES[name])
            neutral = 1 if name in ("temperature", "scale") else 0
            if isinstance(value, jax.Array) or value != neutral:
                checked[name] = value
    return checked


def num_classes(value: Any) -> int | None:
    return None if value is None else checks.integer("num_classes", value, 1)


def ignore_index(value: Any) -> int | None:
    """Wider indices saturate to the two values of int32 that are left out here."""
    limit = checks.INT32_MAX
    return None if value is None else checks.integer("ignore_index", value, -limit, limit - 1)


def reduction(value: Any) -> str:
    return checks.choice("reduction", value, ("none", "sum", "mean"))


def widened(array: jax.Array, real: np.dtype) -> jax.Array:
    """A weight's gradient is a sum that nearly cancels in a mean. This cast alone rounds it."""
    return array.astype(real) if array.dtype.itemsize < real.itemsize else array


def weights(value: ArrayLike | None, examples: tuple[int, ...], real: np.dtype) -> jax.Array | None:
    """In the shape of the examples, and at least as wide as `real`."""
    if value is None:
        return None
    array = checks.array("weights", value)
    if array.dtype == bool or jax.typeof(array).weak_type:  # A mask, or a Python number.
        array = array.astype("float32")
    checks.broadcastable("weights", checks.floating("weights", array), "the examples", examples)
    return jnp.broadcast_to(widened(array, real), examples)
