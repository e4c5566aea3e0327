"""Sums and means of rows' losses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._core import sharding
from jax_ops._core.op import Mask, merge
from jax_ops.losses import lowering
from jax_ops.losses.options import Request


class CrossEntropyStats(NamedTuple):
    """By-products of cross entropy. They have no gradient."""

    logsumexp: jax.Array
    """Of each example's logits."""
    prediction: jax.Array
    """Each example's first largest class."""
    total_weight: jax.Array
    """The divisor of the mean."""


@dataclasses.dataclass(frozen=True)
class Reduction:
    """What labels and weights say about the total, before any logit is read."""

    request: Request
    total_weight: jax.Array
    bad: Any  # Which rows count and have a label out of range, or False.

    @classmethod
    def of(
        cls,
        request: Request,
        labels: jax.Array,
        weights: jax.Array | None,
        class_weights: jax.Array | None,
        classes: int,
        real: np.dtype,
    ) -> "Reduction":
        """`labels` has one entry for each row: an index, or else a float that is not read."""
        names = request.axis_name
        first = 0 if names is None else lax.axis_index(names) * classes
        ignored, bad = lowering.judge(request.loss, labels, all_classes(request, classes))
        shares = jnp.ones_like(labels, real) if weights is None else weights.astype(real)
        if class_weights is not None and jnp.issubdtype(labels.dtype, jnp.integer):
            index = jnp.maximum(labels, -1) - first
            table = sharding.like(class_weights.astype(real), None)
            # `checkify` reports an index out of range, even one that is to be filled.
            inside = jnp.clip(index, 0, classes - 1)
            looked_up = table.at[inside].get(out_sharding=sharding.of(index))
            looked_up = jnp.where(inside == index, looked_up, 0)
            shares *= looked_up if names is None else lax.psum(looked_up, names)
        total = jnp.where(ignored, 0, shares).sum()
        return cls(request, total, bad if weights is None else bad & (weights != 0))

    @property
    def scale(self) -> jax.Array:
        if self.request.reduction != "mean":
            return jnp.ones_like(self.total_weight)
        empty = self.total_weight == 0
        return jnp.where(empty, 0, 1 / jnp.where(empty, 1, self.total_weight))

    def finish(self, total: jax.Array | None, rows: dict[str, jax.Array]) -> Any:
        """The result of `cross_entropy`, given `scaled_sum` of the rows if they are summed."""
        loss = rows["loss"]
        if total is not None:
            loss = total + lowering.nan_where(jnp.any(self.bad), total.dtype)
        if "prediction" not in rows:
            return self._replicated(loss)
        stats = rows["top"] + rows["log_sum"], rows["prediction"], self.total_weight
        return jax.tree.map(self._replicated, (loss, CrossEntropyStats(*lax.stop_gradient(stats))))

    def _replicated(self, result: jax.Array) -> jax.Array:
        """Shows in the type that all shards of the classes hold the same result.

        One that varies by its type counts once for each device in a gradient.
        """
        varying = jax.typeof(result).mat.varying
        names = tuple(name for name in jax.tree.leaves(self.request.axis_name) if name in varying)
        if not names:
            return result
        return lax.psum(jnp.where(lax.axis_index(names) == 0, result, 0), names)


def all_classes(request: Request, classes: int) -> int:
    """The classes on all devices, given those on this one."""
    return classes if request.axis_name is None else classes * lax.psum(1, request.axis_name)


def scaled_sum(losses: jax.Array, bad: Any, scale: jax.Array) -> jax.Array:
    """Leaves out the NaN of a bad label, which would reach every weight through the divisor."""
    return jnp.where(scale == 0, 0, jnp.where(bad, 0, losses).sum()) * scale


@functools.partial(jax.checkpoint, prevent_cse=False)
def _dot(gradient: jax.Array, tangent: jax.Array, real: jax.Array) -> jax.Array:
    """The checkpoint keeps the gradient in its own dtype until the backward pass."""
    return jnp.sum(gradient.astype(real.dtype) * tangent.astype(real.dtype))


def _moving(tangents: Sequence[Any]) -> Mask:
    return tuple(not isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents))


def _jvp(
    function: Callable[..., Any],
    args: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple:
    """`jax.jvp` in the arguments whose tangents are not symbolic zeros."""
    (leaves, tree), moving = jax.tree.flatten(args), _moving(tangents)

    def of_moving(*some: jax.Array) -> Any:
        return function(*jax.tree.unflatten(tree, merge(moving, some, leaves)))

    at, along = (tuple(compress(s, moving)) for s in (leaves, jax.tree.leaves(tangents)))
    return jax.jvp(of_moving, at, along, has_aux=has_aux)


def _sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one step for a policy of `jax.checkpoint`, which can keep only its results.

    In a loop, the policy would keep what it likes from every iteration.
    """
    sealed = jax.custom_jvp(function)
    sealed.defjvp(functools.partial(_jvp, function), symbolic_zeros=True)
    return sealed


def in_one_pass(
    value: Callable[..., tuple[jax.Array, Any]],
    value_and_gradients: Callable[..., tuple[tuple[jax.Array, Any], Sequence[Any]]],
    count: int,
) -> Callable[..., tuple[jax.Array, Any]]:
    """`value`, which gives a scalar and by-products, with gradients made in the forward pass.

    The backward pass only scales them, and XLA removes a scaling by the constant 1.

    Args:
      value_and_gradients: `(wanted, *args)` gives `value(*args)` and the gradients of the first
        `count` arguments. Derivatives in any other argument go through `value`.
    """

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple:
        wanted = tuple(t is not None and not isinstance(t, SymbolicZero) for t in tangents[:count])
        if sum(_moving(tangents)) > sum(wanted):
            total, change, rest = _jvp(value, args, tangents, has_aux=True)
        else:
            both = _sealed(functools.partial(value_and_gradients, wanted))
            (total, rest), gradients = both(*args)
            zero = jnp.zeros((), total.dtype)
            change = sum(
                _dot(*pair, zero)
                for pair in compress(zip(gradients, tangents, strict=False), wanted)
            )
        still = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), rest)
        return (total, rest), (change, still)

    function = jax.custom_jvp(value)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
