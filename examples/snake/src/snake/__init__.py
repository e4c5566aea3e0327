"""Snake, the periodic activation of vocoders such as BigVGAN, as an op with a CUDA kernel."""

import ctypes
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops import extend

BAND_ROWS = 64  # The rows whose share of alpha's gradient one thread sums.

_library = ctypes.CDLL(str(Path(__file__).with_name("libsnake.so")))
for _name in ("snake_forward", "snake_backward"):
    jax.ffi.register_ffi_target(_name, jax.ffi.pycapsule(getattr(_library, _name)), platform="CUDA")


def _widen(x: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Alpha in the dtype of the arithmetic. Half-precision data stays as it is."""
    if "float64" in (x.dtype, alpha.dtype):
        return x.astype("float64"), alpha.astype("float64")
    return x, alpha.astype("float32")


def _reference(x: jax.Array, alpha: jax.Array, *, epsilon: float) -> jax.Array:
    alpha = _widen(x, alpha)[1][None]
    wide = x.astype(alpha.dtype)
    return (wide + jnp.sin(alpha * wide) ** 2 / (alpha + epsilon)).astype(x.dtype)


# In both kernel calls, every array has one more axis in front, which stands for `vmap`.
def _forward(x: jax.Array, alpha: jax.Array, *, epsilon: float) -> jax.Array:
    data, alpha = _widen(x, alpha)
    call = jax.ffi.ffi_call("snake_forward", jax.ShapeDtypeStruct(data.shape, data.dtype))
    return call(data, alpha, epsilon=np.float64(epsilon)).astype(x.dtype)


def _backward(
    wanted: tuple[bool, ...],
    x: jax.Array,
    alpha: jax.Array,
    cotangent: jax.Array,
    *,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    """Both gradients cost no more than one, so this ignores which are `wanted`."""
    (vmap_size, rows, channels), (x, alpha) = x.shape, _widen(x, alpha)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((vmap_size, rows // BAND_ROWS + 1, channels), alpha.dtype),
    ]
    call = jax.ffi.ffi_call("snake_backward", types)
    d_x, partial_sums = call(x, alpha, cotangent.astype(x.dtype), epsilon=np.float64(epsilon))
    return d_x, partial_sums.sum(1)


_op = extend.Op(
    "snake",
    operands={"x": "row channel", "alpha": "channel"},
    results="row channel",
    reference=_reference,
    forward=_forward,
    backward=_backward,
    independent="row channel",
)


def snake(
    x: ArrayLike,
    alpha: ArrayLike,
    *,
    epsilon: float = 1e-9,
    implementation: Literal["cuda", "xla"] | None = None,
) -> jax.Array:
    """`x + sin(alpha * x)**2 / (alpha + epsilon)`, for `x` of shape `(rows, channels)`."""
    return _op(x, alpha, epsilon=epsilon, implementation=implementation)
