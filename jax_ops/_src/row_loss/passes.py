"""The references' passes over the logits, each of which gives a number or a few for each row.

On a CPU, XLA fuses arithmetic into a sum only if nothing else uses any step of it, a broadcast
constant included, and never a comparison. What it does not fuse it writes to memory, which takes
several times as long as the sum. So each pass stands alone, and its derivative is traced apart.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core.fusion import materialize
from jax_ops._src.row_loss.reference import class_index, per_class
from jax_ops._src.rows.logsumexp import freeze, tempered

LEAST_LOG = -1e4  # Its exponential is 0 in every dtype, and its products stay finite.


@jax.custom_jvp
def valued(value: jax.Array, formula: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `formula`, which is then not computed."""
    return value


valued.defjvp(lambda args, tangents: (valued(*args), tangents[1]))


def floored(x: jax.Array) -> jax.Array:
    """With the lowest number in place of `-inf`."""
    return jnp.maximum(x, jnp.finfo(x.dtype).min)


def masks(x: jax.Array) -> jax.Array:
    """1 for `-inf` and 0 for a finite number, without a comparison."""
    return jnp.minimum(floored(x) - x, 1)


def _is_small(x: jax.Array) -> bool:
    """Then one copy for all passes costs less than keeping them apart, and compiles sooner."""
    return isinstance(x.size, int) and x.size < 1024


def alone(x: jax.Array, function: Callable[[], jax.Array]) -> jax.Array:
    """`function()`, a pass over `x`, without a gradient. It reads what it closes over from memory.

    So every pass sees the same bits of the logits. XLA might otherwise compute them again in each,
    and round each copy its own way.
    """
    if _is_small(x):
        return lax.stop_gradient(function())
    traced = jax.make_jaxpr(function)()

    def run(*arrays: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays)[0]

    def in_a_branch(*arrays: jax.Array) -> jax.Array:
        # On a CPU, XLA may drop a barrier before it fuses. It does not fuse into a conditional.
        # With a constant as the other branch, it would not merge two equal passes.
        return lax.cond(lax.optimization_barrier(True), run, run, *arrays)

    def behind_barriers(*arrays: jax.Array) -> jax.Array:
        return run(*map(lax.optimization_barrier, arrays))

    arrays = lax.stop_gradient(traced.consts)
    return lax.platform_dependent(*arrays, cpu=in_a_branch, default=behind_barriers)


@dataclasses.dataclass(frozen=True)
class Logits:
    """Rows of masked and capped logits.

    Attributes:
      x: They may be narrower than `row_max`, which has the dtype of the arithmetic.
      tracked: The same in that dtype, for derivatives, so that their gradient is rounded once.
    """

    x: jax.Array
    tracked: jax.Array
    axis: int
    row_max: jax.Array
    temperature: jax.Array | None

    @classmethod
    def of(
        cls, x: jax.Array, axis: int, real: Any, temperature: Any, frozen: Any, row_max: Any = None
    ) -> "Logits":
        """The `frozen` rows, which may be a plain False, pass no gradient."""
        held = materialize(x)
        x, wide = held if _is_small(x) else x, held.astype(real)
        tracked = freeze(wide, per_class(frozen, axis) | (wide == -jnp.inf))
        if row_max is None:
            row_max = alone(x, lambda: x.astype(real).max(axis))
        return cls(x, tracked, axis, lax.stop_gradient(row_max), freeze(temperature, frozen))

    def for_derivatives(self) -> "Logits":
        return dataclasses.replace(self, x=self.tracked)

    def shift(self, x: jax.Array) -> jax.Array:
        """Some logits of each row, less its maximum."""
        top = jnp.where(self.row_max == -jnp.inf, 0, self.row_max)
        return x.astype(top.dtype) - jnp.expand_dims(top, self.axis)

    def temper(self, shifted: jax.Array) -> jax.Array:
        if self.temperature is None:
            return shifted
        temperature = per_class(self.temperature, self.axis)
        quotient = lax.stop_gradient(shifted) / lax.stop_gradient(temperature)
        return valued(quotient, tempered(shifted, temperature))

    @property
    def shifted(self) -> jax.Array:
        return self.shift(self.x)

    @property
    def exponents(self) -> jax.Array:
        return self.temper(self.shifted)

    def at(self, indices: jax.Array) -> jax.Array:
        """The logits of these classes, which must exist, without a gradient."""
        found = alone(
            self.x,
            lambda: jnp.take_along_axis(self.x, indices, self.axis, mode="promise_in_bounds"),
        )
        return found.astype(self.row_max.dtype)

    def normaliser(
        self, label: jax.Array | None = None, picked: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """`sum(exp(exponents))` and its logarithm, or 1 and 0 if all classes are masked.

        The largest class's 1 stays out of the sum, where it would round the small terms away. That
        takes a second pass. One is enough if it only matters where the `label`, whose logit is
        `picked`, is the largest.
        """
        axis, real, classes = self.axis, self.row_max.dtype, self.x.shape[self.axis]

        def fraction(powers: jax.Array) -> jax.Array:
            return powers - jnp.floor(powers)

        if label is None or picked is None or not isinstance(classes, int) or classes > 2**24:
            rest = alone(self.x, lambda: fraction(jnp.exp(self.exponents)).sum(axis))
            total = alone(self.x, lambda: jnp.exp(self.exponents).sum(axis))
            rest = jnp.where(total < 2, rest, total - 1)
        else:

            def others() -> jax.Array:
                apart = class_index(self.x, axis).astype(real) - label.astype(real)
                return (jnp.exp(self.exponents) * jnp.minimum(jnp.abs(apart), 1)).sum(axis)

            own = lax.stop_gradient(jnp.expm1(self.temper(self.shift(picked)))).squeeze(axis)
            rest = jnp.maximum(alone(self.x, others) + own, 0)
        total = valued(1 + rest, jnp.exp(self.for_derivatives().exponents).sum(axis))
        return total, valued(jnp.log1p(rest), jnp.log(total))


def summed(terms: Callable[..., jax.Array], *sides: Logits, value: Any = None) -> jax.Array:
    """The sum of `terms(*sides)` over the classes. It takes a pass unless its `value` is given."""
    axis = sides[0].axis
    formula = terms(*(side.for_derivatives() for side in sides)).sum(axis)
    if value is None:
        value = alone(sides[0].x, lambda: terms(*sides).sum(axis))
    return valued(value, formula)
