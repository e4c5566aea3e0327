"""A scalar loss whose gradients are made in its forward pass."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_ops._src.core.op import Mask, merge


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
