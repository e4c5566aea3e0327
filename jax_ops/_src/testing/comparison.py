"""Compares arrays element by element, each by its own size or by that of the terms it sums."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Half types compute in float32, whose bound leaves room for sums in any order, and for an
# exponential that is off by a unit in the last place for each unit of its argument.
FLOAT32_ERROR, FLOAT64_ERROR = 1e-5, 1e-12


@dataclasses.dataclass(frozen=True, eq=False)
class Expected:
    """An expected array, with what its error may be measured against.

    Attributes:
      terms: For each element, the size of the terms that it sums.
      rounded: A dtype that those terms pass through, if that is narrower than the arithmetic's.
    """

    value: np.ndarray
    terms: np.ndarray
    rounded: Any = None

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Expected":
        """Moves, picks or scales the elements."""
        return Expected(function(self.value), np.abs(function(self.terms)), self.rounded)

    def __getitem__(self, index: Any) -> "Expected":
        return self.map(lambda array: array[index])


def is_floating(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def widened(tree: Any) -> Any:
    """With its half-precision arrays in float32."""
    return jax.tree.map(
        lambda a: a.astype("float32") if is_floating(a) and a.dtype.itemsize < 4 else a, tree
    )


def magnitude(array: Any) -> np.ndarray:
    """In float64, and 0 where the array is not finite."""
    array = np.asarray(array, np.float64)
    return np.where(np.isfinite(array), np.abs(array), 0)


def measure(function: Callable[..., Any], *args: Any, rounded: Any = None) -> Any:
    """The results of `function` as `Expected`, with terms found by disturbing its arguments.

    Scaling each input by `1 + step * noise` moves a sum by about `step` times the root of its
    terms' squares, even where the terms cancel.
    """
    args, rng = widened(args), np.random.default_rng(0)
    values, structure = jax.tree.flatten(jax.device_get(function(*args)))
    values = [np.asarray(value, np.float64) for value in values]

    def sizes(step: float, draws: int) -> list[np.ndarray]:
        def disturb(a: Any) -> Any:
            if not is_floating(a):
                return a
            noise = rng.standard_normal(a.shape)
            return np.asarray(np.asarray(a) * (1 + step * noise), a.dtype)

        found = [np.zeros(value.shape) for value in values]
        for _ in range(draws):
            with np.errstate(all="ignore"):
                moved = jax.tree.leaves(function(*jax.tree.map(disturb, args)))
                for size, value, other in zip(found, values, moved, strict=True):
                    np.maximum(size, magnitude(np.asarray(other) - value) / step, out=size)
        return found

    # A long step also finds terms that cancel at a stationary point, and the factor covers draws
    # that all come out small. But it crosses jumps, so it counts only as far as a short step or the
    # array's largest element bears it out.
    leaves = [
        Expected(value, np.minimum(4 * long, short.clip(magnitude(value).max(initial=0))), rounded)
        for value, long, short in zip(values, sizes(2**-5, 6), sizes(2**-13, 3), strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)


def _bound(dtype: np.dtype, expected: Expected, rtol: float | None) -> np.ndarray:
    own = magnitude(expected.value)
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.zeros(own.shape)
    if rtol is not None:
        return rtol * own
    limits = jnp.finfo(dtype)
    error = FLOAT64_ERROR if dtype.itemsize == 8 else FLOAT32_ERROR
    if expected.rounded is not None and jnp.dtype(expected.rounded).itemsize < 8:
        error = max(FLOAT32_ERROR, float(jnp.finfo(expected.rounded).eps))
    bound = error * np.maximum(own, expected.terms)
    if dtype.itemsize < 4:
        bound = np.maximum(bound, float(limits.eps) * own + FLOAT32_ERROR * expected.terms)
    # Subnormal numbers are evenly spaced in float16, and the other types may flush them to zero.
    return bound + float(2 * limits.smallest_subnormal if dtype == "float16" else limits.tiny)


def _pairs(got: Any, expected: Any) -> list[tuple[str, np.ndarray, Any]]:
    named, leaves = jax.tree.leaves_with_path(got), jax.tree.leaves(expected)
    if len(named) != len(leaves) or not leaves:
        raise AssertionError(f"got {len(named)} arrays, expected {len(leaves)}, and at least one")
    pairs = zip(named, leaves, strict=True)
    return [(f"array{jax.tree_util.keystr(path)}", np.asarray(a), b) for (path, a), b in pairs]


def assert_close(got: Any, expected: Any, rtol: float | None = None) -> None:
    """Compares two trees of arrays. NaN and infinities have to match.

    A plain expected array is judged by each element's own size, and an `Expected` by its terms too.
    The error that is allowed follows the dtype of `got`, unless `rtol` states it.
    """
    for name, array, wanted in _pairs(got, expected):
        if not isinstance(wanted, Expected):
            wanted = Expected(np.asarray(wanted), np.zeros(()))
        a, b = array.astype(np.float64), np.asarray(wanted.value, np.float64)
        if a.shape != b.shape:
            raise AssertionError(f"{name} has shape {a.shape}, expected {b.shape}")
        bound = _bound(array.dtype, wanted, rtol)
        with np.errstate(all="ignore"):
            error = np.abs(a - b)
            wrong = ~((error <= bound) | (a == b) | (np.isnan(a) & np.isnan(b)))
            if not wrong.any():
                continue
            ratio = np.where(wrong, np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf), 0)
        at = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
        raise AssertionError(
            f"{name}, {array.dtype}{list(a.shape)}, is wrong in {wrong.sum()} of {a.size} "
            f"elements. The worst, at {at}, is {a[at]:.9g}, expected {b[at]:.9g}: its error of "
            f"{error[at]:.3g} is {ratio[at]:.3g} times its bound of {bound[at]:.3g} (terms of "
            f"size {np.broadcast_to(wanted.terms, a.shape)[at]:.3g}, largest element "
            f"{magnitude(b).max():.3g})"
        )


def assert_equal(got: Any, expected: Any) -> None:
    """The same shapes, dtypes and bits."""
    for name, a, b in _pairs(got, expected):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise AssertionError(
                f"{name} is {a.dtype}{list(a.shape)}, expected {b.dtype}{list(b.shape)}"
            )
        if a.tobytes() != np.asarray(b).tobytes():
            assert_close({name: a}, b, rtol=0)
            raise AssertionError(f"{name} has other bits in a zero or a NaN")
