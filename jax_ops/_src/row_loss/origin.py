"""A mark on a result that says which call has made it, for `accelerate` to read.

It computes nothing, and `grad` and `vmap` drop it, since the call would no longer be the same.
"""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

origin_p = Primitive("jax_ops_origin")


def mark(result: jax.Array, options: Hashable, operands: Any) -> jax.Array:
    """`result`, as made with these static `options` from this pytree of arrays."""
    arrays, tree = jax.tree.flatten(operands)
    return origin_p.bind(result, *arrays, options=options, tree=tree)


origin_p.def_impl(lambda result, *_, **__: result)
origin_p.def_abstract_eval(lambda result, *_, **__: result)
mlir.register_lowering(origin_p, lambda _, result, *__, **___: [result])
ad.primitive_jvps[origin_p] = lambda args, tangents, **_: (args[0], tangents[0])
batching.primitive_batchers[origin_p] = lambda args, dims, **_: (args[0], dims[0])
