"""Lets a loss add to the gradient of its first and last class, without a pass over the others.

A plain slice would give a second gradient as large as the logits, which XLA then adds to the op's.
This primitive hands the array on beside its slices, so that its transpose can update in place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

ends_p = Primitive("jax_ops_ends")
ends_p.multiple_results = True


def with_ends(x: jax.Array, axis: int) -> list[jax.Array]:
    """`x`, and its first and its last element along `axis`, which stays with length 1."""
    return ends_p.bind(x, axis=axis)


@jax.custom_jvp
def tangent_only(x: jax.Array) -> jax.Array:
    """Zeros with the derivative of `x`. Unlike `x - stop_gradient(x)`, it never reads `x`."""
    return jnp.zeros_like(x)


def _places(x: Any, axis: int) -> tuple[Any, Any]:
    return 0, x.shape[axis] - 1


def _evaluate(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [x, *(lax.index_in_dim(x, place, axis) for place in _places(x, axis))]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, axis: int) -> tuple:
    return with_ends(primals[0], axis), with_ends(ad.instantiate_zeros(tangents[0]), axis)


def _transpose(cotangents: Sequence[Any], _: Any, *, axis: int) -> list[jax.Array]:
    whole = ad.instantiate_zeros(cotangents[0])
    for place, end in zip(_places(whole, axis), cotangents[1:], strict=True):
        if not isinstance(end, ad.Zero):
            # If the slice is fused into the update, XLA goes over the whole array.
            end = lax.optimization_barrier(end + lax.index_in_dim(whole, place, axis))
            whole = lax.dynamic_update_slice_in_dim(whole, end, place, axis)
    return [whole]


def _batch(args: Sequence[jax.Array], dims: Sequence[int], *, axis: int) -> tuple:
    return with_ends(args[0], axis + (dims[0] <= axis)), [dims[0]] * 3


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))
ends_p.def_impl(_evaluate)
ends_p.def_abstract_eval(
    lambda x, *, axis: jax.make_jaxpr(functools.partial(_evaluate, axis=axis))(x).out_avals
)
mlir.register_lowering(ends_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[ends_p] = _jvp
ad.primitive_transposes[ends_p] = _transpose
batching.primitive_batchers[ends_p] = _batch
