"""Counting sorts and exact sums of runs, from which `greedy_splits` scores every split at once."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.hinge.reference import take

_IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def positions(array: jax.Array) -> jax.Array:
    return jnp.arange(array.shape[0], dtype=jnp.int32)


def histogram(keys: jax.Array, size: int) -> jax.Array:
    return jnp.zeros_like(keys, shape=size).at[keys].add(1, **_IN_BOUNDS)


def scatter(values: jax.Array, places: jax.Array) -> jax.Array:
    """The int32 `values` moved to `places`, which is a permutation."""
    return jnp.zeros_like(places).at[places].set(values, unique_indices=True, **_IN_BOUNDS)


def ranks(values: jax.Array) -> jax.Array:
    """For each value, how many distinct ones are smaller."""
    ordered, order = lax.sort_key_val(values, positions(values), is_stable=False)
    steps = (ordered != jnp.roll(ordered, 1)) & (positions(values) > 0)
    return scatter(lax.cumsum(steps.astype(jnp.int32)), order)


class Counter(abc.ABC):
    """Integer arithmetic on lists. Both subclasses give the same results."""

    @abc.abstractmethod
    def cumsum(self, terms: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def count(self, keys: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """For each key, how many equal ones come before it, and the keys' `histogram`."""

    def sort_by(self, keys: jax.Array, values: jax.Array, size: int) -> jax.Array:
        """`values` in the stable order of their `keys`, which are in `[0, size)`."""
        earlier, counts = self.count(keys, size)
        return scatter(values, take(self.cumsum(counts) - counts, keys) + earlier)

    def run_sums(self, terms: jax.Array, wide: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """A function that gives `terms[start:end].sum()` for arrays of bounds, as float32.

        A sum is a difference of two running totals. In floats that would cancel, so the totals are
        uint32, which wrap around harmlessly. `wide` adds a second word, for sums from `2**32` up.
        """
        terms = jnp.pad(terms.astype(jnp.uint32), (1, 0))
        low = self.cumsum(terms)
        high = self.cumsum((low < terms).astype(jnp.uint32)) if wide else None

        def sums(start: jax.Array, end: jax.Array) -> jax.Array:
            before, after = take(low, start), take(low, end)
            total = (after - before).astype(jnp.float32)
            if high is None:
                return total
            wraps = take(high, end) - take(high, start) - (after < before).astype(jnp.uint32)
            return total + wraps.astype(jnp.float32) * 2.0**32

        return sums


class Serial(Counter):
    """For a CPU, where XLA compiles so small a loop as a whole. Its sort is 20 times slower."""

    def cumsum(self, terms: jax.Array) -> jax.Array:
        start = jnp.zeros_like(terms, shape=())
        # Four steps a turn halve the time. With 16, the loop is no longer small to XLA.
        unroll = 4 if isinstance(terms.shape[0], int) else 1
        return lax.scan(lambda total, term: (total + term,) * 2, start, terms, unroll=unroll)[1]

    def count(self, keys: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        def step(counts: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            # A read before the update would make XLA copy all the counts in each step.
            counts = counts.at[key].add(1, **_IN_BOUNDS)
            return counts, take(counts, key) - 1

        counts, earlier = lax.scan(step, jnp.zeros_like(keys, shape=size), keys)
        return earlier, counts


class Parallel(Counter):
    """For an accelerator, where each step of a loop would launch a kernel."""

    def cumsum(self, terms: jax.Array) -> jax.Array:
        return lax.cumsum(terms)

    def count(self, keys: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        counts = histogram(keys, size)
        ordered, order = lax.sort_key_val(keys, positions(keys))
        earlier = positions(keys) - take(self.cumsum(counts) - counts, ordered)
        return scatter(earlier, order), counts
