"""Checks of arguments. Each error names the argument, what it got and what it needs."""

import math
import numbers
import operator
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))
_DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
# A value may be quoted. A backslash escapes the next character, in double quotes alone.
_FLAG = re.compile(
    r"""\s*--([\w-]+)(?:="((?:\\.|[^"])*)"?|='([^']*)'?|=(\S*))?""", re.ASCII | re.DOTALL
)


def array(name: str, value: ArrayLike) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    scalar_or_array = isinstance(value, np.ndarray | np.generic | int | float)
    if not (scalar_or_array or hasattr(value, "__jax_array__")):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    try:
        return jnp.asarray(value)
    except TypeError as error:
        raise TypeError(f"{name} must be a numeric array: {error}") from None
    except OverflowError:
        raise ValueError(f"{name} must fit an array's dtype, got {value}") from None


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    if dtype not in FLOATS:
        shown = getattr(dtype, "__name__", dtype)
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {shown}")
    return jnp.dtype(dtype)


def floating(name: str, value: ArrayLike) -> jax.Array:
    result = array(name, value)
    float_dtype(name, result.dtype)
    return result


def indices(name: str, value: ArrayLike) -> jax.Array:
    """Any integer array as int32. Values beyond its range saturate, and so stay out of range."""
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {result.dtype}")
    limits = jnp.iinfo(result.dtype)
    if limits.max > INT32_MAX:
        result = jnp.clip(result, max(limits.min, -INT32_MAX - 1), INT32_MAX)
    return result.astype(jnp.int32)


def compute_dtype(*arrays: jax.Array) -> np.dtype:
    """The dtype that arithmetic on these arrays runs in."""
    return jnp.dtype("float64" if any(a.dtype == "float64" for a in arrays) else "float32")


def common_dtype(*arrays: jax.Array | DTypeLike) -> np.dtype:
    """Their promotion. Ops take mixed dtypes under strict promotion too."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def nan_where(bad: jax.Array, array: jax.Array) -> jax.Array:
    """As one step even under `disable_jit`, where `debug_nans` would trip on the constant."""
    with jax.disable_jit(False):
        return jnp.where(bad, jnp.nan, array)


def exceeds(size: Any, bound: Any) -> bool:
    """Whether `size > bound`, whatever values the symbols of `jax.export` take."""
    try:
        return bool(size > bound)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def size(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> Any:
    """An integer, or a symbolic size of `jax.export`, which has no value to check."""
    return value if jax.export.is_symbolic_dim(value) else integer(name, value, least, most)


def integer(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if not least <= number <= most:
        raise ValueError(f"{name} must be between {least} and {most}, got {number}")
    return number


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """The one of `options` that `value` spells, in any letter case."""
    message = f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}"
    if not isinstance(value, str):
        raise TypeError(message)
    for option in options:
        if option.lower() == value.lower():
            return option
    raise ValueError(message)


def number(name: str, value: Any, least: float = -FLOAT32_MAX, most: float = FLOAT32_MAX) -> float:
    """A static number, by default any that float32 arithmetic can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    if not (least <= number <= most and math.isfinite(number)):
        raise ValueError(f"{name} must be finite and between {least:g} and {most:g}, got {value}")
    return number


def scalar(name: str, value: Any, least: float, most: float) -> float | jax.Array:
    """A number in this range, or a scalar array, which may be traced and is left to `within`."""
    if not isinstance(value, jax.Array | np.ndarray):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number or a scalar array, got {value!r}")
        return number(name, value, least, most)
    if value.dtype not in FLOATS and not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be a real number, got dtype {value.dtype}")
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    return jnp.asarray(value)


def nan_or_zero(flags: Any, dtype: DTypeLike) -> jax.Array:
    """NaN where a flag is set. A constant NaN would stop `debug_nans` even if none is."""
    return jnp.sqrt(jnp.where(flags, -1, 0).astype(dtype))


def within(value: ArrayLike, least: float, most: float, dtype: DTypeLike) -> jax.Array:
    """A result of `scalar` in `dtype`, or NaN if it is out of range."""
    value = jnp.asarray(value).astype(dtype)
    return value + nan_or_zero((value < least) | (value > most), dtype)


def mask(name: str, value: ArrayLike, of: str, shape: tuple[int, ...]) -> jax.Array:
    """Booleans that broadcast to the shape of the argument `of`."""
    flags = array(name, value)
    if flags.dtype != bool:
        raise TypeError(f"{name} must have dtype bool, got {flags.dtype}")
    return broadcastable(name, flags, of, shape)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def axis(name: str, value: Any, of: str, shape: tuple[int, ...]) -> int:
    """An axis of the argument `of`, counted from the front."""
    number = integer(name, value, -INT32_MAX)
    if not -len(shape) <= number < len(shape):
        raise ValueError(f"{of} must have an axis {number}, which {name} names, got {shape}")
    return number % len(shape)


def broadcastable(name: str, value: jax.Array, of: str, shape: tuple[int, ...]) -> jax.Array:
    sizes = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(own not in (1, other) for own, other in sizes):
        raise ValueError(f"{name} must broadcast to the shape of {of}, {shape}, got {value.shape}")
    return value


def axis_names(value: Hashable) -> tuple:
    """The axes that an argument `axis_name` names."""
    if value is None:
        return ()
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    message = f"axis_name must name axes of an enclosing shard_map or vmap, got {value!r}"
    # To a collective, an integer is an axis of the array.
    if any(isinstance(name, int | np.integer) or not isinstance(name, Hashable) for name in names):
        raise TypeError(message)
    try:
        lax.axis_size(names)
    except NameError:
        raise ValueError(message) from None
    return names


def implementation(value: Any) -> Any:
    return None if value is None else choice("implementation", value, ("cuda", "xla"))


def precision(value: Any) -> Any:
    """A pair of `lax.Precision`, or a dot algorithm, from any spelling that `lax` takes.

    None is resolved now, since an op is traced again later, outside `jax.default_matmul_precision`.
    """
    given = jax.default_matmul_precision.value if value is None else value
    if isinstance(given, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return given
    if isinstance(given, str) and given.upper() in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[given.upper()]
    pair = given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
    try:
        return tuple(lax.Precision(p.lower() if isinstance(p, str) else p) for p in pair)
    except (ValueError, TypeError):
        raise ValueError(
            "precision must be a lax.Precision or a pair of them, a lax.DotAlgorithm or "
            f"lax.DotAlgorithmPreset, or the name of one, got {value!r}"
        ) from None


def channels_last(channel_axis: Any) -> bool:
    number = integer("channel_axis", channel_axis, -INT32_MAX)
    if number not in (-1, 1):
        raise ValueError(f"channel_axis must be -1 (last) or 1 (after the batch), got {number}")
    return number == -1


def channel_axis(value: Any, shape: tuple[int, ...]) -> int:
    """That of an argument `x` with any number of spatial axes, counted from the front."""
    return axis("channel_axis", -1 if channels_last(value) else 1, "x", shape)


def _xla_flags() -> dict[str, str]:
    """`XLA_FLAGS` as XLA reads it: up to the first word that is no flag. A later mention wins."""
    text = os.environ.get("XLA_FLAGS", "")
    if text.strip() and not text.lstrip().startswith("-"):
        try:
            text = Path(text).read_text(errors="replace")
        except OSError:  # XLA reports that itself, unless it read the file before it went.
            return {}
    flags, end = {}, 0
    while flag := _FLAG.match(text, end):
        name, *values = flag.groups()
        flags[name], end = (
            next((value for value in values if value is not None), "true"),
            flag.end(),
        )
    return flags


def deterministic(value: Any) -> bool:
    """Resolves None from `XLA_FLAGS`."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if value is not None:
        raise TypeError(f"deterministic must be True, False or None, got {value!r}")
    flags = _xla_flags()
    return any(flags.get(name, "").lower() in ("true", "1") for name in _DETERMINISM_FLAGS)
