"""The op under test: its examples, its two passes, and what they should give."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.testing.comparison import assert_close, is_floating, measure

Function = Callable[..., Any]
Examples = Sequence[np.ndarray]


class NotApplicable(Exception):
    """The check has nothing to say about this op."""


def require(condition: Any, message: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def default_platform() -> str:
    """That of new arrays, which `jax.default_device` may have chosen."""
    return next(iter(jnp.zeros(()).devices())).platform


def floats(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the differentiable arguments."""
    return tuple(i for i, a in enumerate(args) if is_floating(a))


def of_floats(
    function: Function, args: Sequence[Any], positions: Sequence[int] = ()
) -> tuple[Function, tuple]:
    """`function` of its floating arguments alone, or of those at `positions`, and the arguments."""
    positions = positions or floats(args)

    def restricted(*some: Any) -> Any:
        given = dict(zip(positions, some, strict=True))
        return function(*(given.get(i, a) for i, a in enumerate(args)))

    return restricted, tuple(args[i] for i in positions)


def with_gradients(function: Function) -> Function:
    """`(cotangent, *args) -> (result, gradients of the floating arguments)`."""

    def floating(tree: Any) -> list:
        return list(filter(is_floating, jax.tree.leaves(tree)))

    def with_the_whole(*args: Any) -> tuple:
        result = function(*args)
        return floating(result), result

    def both(cotangent: Any, *args: Any) -> tuple:
        restricted, some = of_floats(with_the_whole, args)
        _, pullback, result = jax.vjp(restricted, *some, has_aux=True)
        return result, pullback(floating(cotangent))

    return both


def total(result: Any, cotangent: Any) -> jax.Array:
    """The scalar whose gradients are the pullback of `cotangent`."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(cotangent), strict=True)
    return functools.reduce(jnp.add, [(r * c).sum() for r, c in pairs if is_floating(r)])


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def looped(step: Function, axes: Sequence[int | None], *, summed: bool) -> Function:
    """`vmap` of a `(cotangent, *arrays) -> (result, gradients)` as a loop in NumPy.

    With `summed` it is inside `grad`: each example has a cotangent, and a gradient has its array's
    shape. Otherwise it is outside: they share the cotangent, and each has its own gradients.
    """

    def loop(cotangent: Any, *arrays: np.ndarray) -> tuple:
        pairs = list(zip(arrays, axes, strict=True))
        count = next(a.shape[axis] for a, axis in pairs if axis is not None)
        each = [
            step(
                jax.tree.map(functools.partial(np.take, indices=i, axis=0), cotangent)
                if summed
                else cotangent,
                *(a if axis is None else a.take(i, axis) for a, axis in pairs),
            )
            for i in range(count)
        ]
        result, gradients = stack(each)
        if not summed:
            return result, gradients
        own = zip(gradients, (axes[i] for i in floats(arrays)), strict=True)
        return result, [g.sum(0) if axis is None else np.moveaxis(g, 0, axis) for g, axis in own]

    return loop


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """The arguments of `check_op`."""

    function: Function
    arrays: tuple[np.ndarray, ...]
    batched: tuple[bool, ...]
    implementation: str | None
    oracle: Function | None
    no_gradient: tuple[int, ...]
    rounds_products: bool

    def op(self, *arrays: Any) -> Any:
        return self.function(*arrays, implementation=self.implementation)

    def reference(self, *arrays: Any) -> Any:
        return self.function(*arrays, implementation="xla")

    @property
    def floats(self) -> tuple[int, ...]:
        return floats(self.arrays)

    @property
    def varied(self) -> tuple[int, ...]:
        """The positions of the arrays that have a true gradient."""
        return tuple(i for i in self.floats if i not in self.no_gradient)

    @property
    def batch(self) -> int:
        return len(self.arrays[self.batched.index(True)])

    @property
    def batch_axes(self) -> tuple[int | None, ...]:
        return tuple(0 if batched else None for batched in self.batched)

    def resized(self, batch: int) -> list[np.ndarray]:
        """The arrays, cut or repeated to this length of the batch."""
        pairs = zip(self.arrays, self.batched, strict=True)
        return [a[np.arange(batch) % len(a)] if batched else a for a, batched in pairs]

    def cast(self, first: str, others: str) -> list[np.ndarray]:
        """The arrays, with a dtype for the first floating one and one for the other such."""
        dtypes = dict.fromkeys(self.floats, others) | {self.floats[0]: first}
        return [a.astype(jnp.dtype(dtypes.get(i, a.dtype))) for i, a in enumerate(self.arrays)]

    def stacked(self, axes: Sequence[int | None], count: int = 3) -> list[np.ndarray]:
        """Arguments for a `vmap` with these axes, which differ along them."""

        def variant(array: np.ndarray, batched: bool, index: int) -> np.ndarray:
            array = np.roll(array, index, 0) if array.ndim else array
            scaled = is_floating(array) and not batched
            return np.asarray(array * (1 - index / 8), array.dtype) if scaled else array

        return [
            a if axis is None else np.stack([variant(a, b, i + 1) for i in range(count)], axis)
            for a, b, axis in zip(self.arrays, self.batched, axes, strict=True)
        ]

    @functools.cached_property
    def batched_results(self) -> Any:
        """For each result, whether it has the batch."""
        one, two = (jax.eval_shape(self.reference, *self.resized(n)) for n in (1, 2))
        return jax.tree.map(lambda a, b: a.shape != b.shape, one, two)

    def cotangent(self, arrays: Examples, *leading: int) -> Any:
        """A random one for the result of `arrays`, with more axes in front."""
        rng = np.random.default_rng(99)
        return jax.tree.map(
            lambda r: np.asarray(rng.standard_normal((*leading, *r.shape))).astype(r.dtype),
            jax.eval_shape(self.reference, *arrays),
        )

    @functools.cached_property
    def _reference_step(self) -> Function:
        return jax.jit(with_gradients(self.reference))

    def truth(self, cotangent: Any, *arrays: np.ndarray) -> tuple:
        """The right result and gradients."""
        if self.oracle is not None:
            return self.oracle(*arrays, cotangent=cotangent)
        return jax.device_get(self._reference_step(cotangent, *arrays))

    def expected(self, cotangent: Any, arrays: Examples, truth: Function | None = None) -> Any:
        """`truth`, or a function that is built from it, with the size of each element's terms."""
        dtypes = [arrays[i].dtype for i in self.floats]
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
        rounded = narrowest if self.rounds_products else None
        return measure(truth or self.truth, cotangent, *arrays, rounded=rounded)

    def verify(self, step: Function, arrays: Examples | None = None) -> None:
        """Compares a `(cotangent, *arrays) -> (result, gradients)` with the truth."""
        arrays = self.arrays if arrays is None else arrays
        cotangent = self.cotangent(arrays)
        assert_close(step(cotangent, *arrays), self.expected(cotangent, arrays))


Check = Callable[[Subject], None]


def in_turn(*parts: Check) -> Check:
    """One check of several parts. The names of checks are public, so a new part joins its kin."""

    def check(subject: Subject) -> None:
        for part in parts:
            part(subject)

    return check
