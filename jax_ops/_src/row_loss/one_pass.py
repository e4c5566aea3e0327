"""A scalar loss whose gradients are made in its forward pass."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_ops._src.core.op import Arrays, Mask, merge

Value = Callable[[Arrays, Any], tuple[jax.Array, Any]]
ValueAndGradients = Callable[[Mask, Arrays, Any], tuple[tuple[jax.Array, Any], Arrays]]


@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
def _dot(gradient: jax.Array, tangent: jax.Array, real: Any) -> jax.Array:
    """The checkpoint keeps the gradient in its own dtype until the backward pass."""
    return jnp.sum(gradient.astype(real) * tangent.astype(real))


def _moving(tangents: Any) -> Mask:
    return tuple(not isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents))


def _jvp(value: Value, args: Sequence[Any], tangents: Sequence[Any]) -> tuple:
    """`jax.jvp` in the arguments whose tangents are not symbolic zeros."""
    (leaves, tree), moving = jax.tree.flatten(args), _moving(tangents)

    def of_moving(*some: jax.Array) -> Any:
        return value(*jax.tree.unflatten(tree, merge(moving, some, leaves)))

    at, along = (tuple(compress(s, moving)) for s in (leaves, jax.tree.leaves(tangents)))
    return jax.jvp(of_moving, at, along, has_aux=True)


def in_one_pass(value: Value, both: ValueAndGradients) -> Value:
    """`value(arrays, others)`, a scalar and by-products, with gradients made in the forward pass.

    The backward pass only scales them, and XLA removes a scaling by the constant 1. Derivatives in
    `others` go through `value`.

    Args:
      both: `(wanted, arrays, others)` gives `value`'s results and the wanted arrays' gradients.
    """

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple:
        (arrays, others), wanted = args, _moving(tangents[0])
        if any(_moving(tangents[1])):
            total, change, rest = _jvp(value, args, tangents)
        else:
            (total, rest), gradients = both(wanted, arrays, others)
            pairs = zip(gradients, compress(tangents[0], wanted), strict=True)
            change = sum(_dot(*pair, total.dtype) for pair in pairs)
        still = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), rest)
        return (total, rest), (change, still)

    function = jax.custom_jvp(value)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
