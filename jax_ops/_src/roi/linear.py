"""A linear function with a transpose of its own, for loops that JAX cannot reverse."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._src.core.op import Arrays

Linear = Callable[..., jax.Array]

linear_p = Primitive("jax_ops_linear")


def linear(function: Linear, transpose: Linear, x: jax.Array, *constants: jax.Array) -> jax.Array:
    """`function(x, *constants)`, under any transformation.

    Both functions are linear in their first argument. The constants have no derivative.
    """
    result = jax.make_jaxpr(function)(x, *constants).out_avals[0]
    return linear_p.bind(x, *constants, function=function, transpose=transpose, result=result)


def _run(*args: jax.Array, function: Linear, **_: Any) -> jax.Array:
    return function(*args)


def _jvp(args: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return linear_p.bind(*args, **params), linear_p.bind(tangent, *args[1:], **params)


def _transpose(
    cotangent: Any, _: Any, *constants: jax.Array, function: Linear, transpose: Linear, result: Any
) -> list:
    gradient = linear(transpose, function, ad.instantiate_zeros(cotangent), *constants)
    return [gradient] + [None] * len(constants)


def _batch(
    args: Arrays, dims: Sequence[int | None], *, function: Linear, transpose: Linear, result: Any
) -> tuple[jax.Array, int]:
    def mapped_transpose(*arrays: jax.Array) -> jax.Array:
        gradients = jax.vmap(transpose, (0, *dims[1:]), dims[0] or 0)(*arrays)
        return gradients.sum(0) if dims[0] is None else gradients

    return linear(jax.vmap(function, tuple(dims)), mapped_transpose, *args), 0


linear_p.def_impl(_run)
linear_p.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(linear_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch
