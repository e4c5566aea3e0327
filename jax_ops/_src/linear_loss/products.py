"""The matrix products of the fused loss.

Unlike with `jnp.einsum`, an operand may be wider than the multiplication, and its gradient is not
rounded on the way. So a product in bfloat16 can add to the gradient of a float32 kernel.
"""

import dataclasses
import functools
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_ops._src.core import sharding

product_p = Primitive("jax_ops_product")


@dataclasses.dataclass(frozen=True)
class Product:
    """`einsum(f"{left},{right}->{out}")`, with axes named in lower case.

    Attributes:
      operands: The dtype that both operands are multiplied in.
      result: The dtype of the result.
    """

    left: str
    right: str
    out: str
    operands: np.dtype
    result: np.dtype
    precision: Any

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return product_p.bind(*sharding.vary_like((a, b), (a, b)), product=self)


def _run(a: jax.Array, b: jax.Array, *, product: Product) -> jax.Array:
    # On an explicit mesh, a sum over a sharded `vmap` axis must state its result's sharding.
    pairs = ((product.left, sharding.of(a)), (product.right, sharding.of(b)))
    over: dict[str, Any] = {}
    target = None
    for axes, own in pairs:
        if own is not None and any(own.spec):
            over |= {axis: names for axis, names in zip(axes, own.spec, strict=True) if names}
            target = own.update(spec=PartitionSpec(*map(over.get, product.out)))
    return jnp.einsum(
        f"{product.left},{product.right}->{product.out}",
        a.astype(product.operands),
        b.astype(product.operands),
        precision=product.precision,
        preferred_element_type=max(product.operands, product.result, key=lambda t: t.itemsize),
        out_sharding=target,
    ).astype(product.result)


def _result_type(*types: Any, product: Product) -> Any:
    return jax.make_jaxpr(functools.partial(_run, product=product))(*types).out_avals[0]


def _transpose(cotangent: Any, a: Any, b: Any, *, product: Product) -> list[jax.Array | None]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        to_a = dataclasses.replace(product, left=product.out, out=product.left, result=a.aval.dtype)
        return [to_a(cotangent, b), None]
    to_b = dataclasses.replace(product, right=product.out, out=product.right, result=b.aval.dtype)
    return [None, to_b(a, cotangent)]


def _batch(
    args: Sequence[jax.Array], dims: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int]:
    taken = product.left + product.right
    new = next(letter for letter in string.ascii_uppercase if letter not in taken)
    left, right = (
        axes if dim is None else axes[:dim] + new + axes[dim:]
        for axes, dim in zip((product.left, product.right), dims, strict=True)
    )
    return dataclasses.replace(product, left=left, right=right, out=new + product.out)(*args), 0


product_p.def_impl(_run)
product_p.def_abstract_eval(_result_type)
mlir.register_lowering(product_p, mlir.lower_fun(_run, multiple_results=False))
ad.defjvp(
    product_p,
    lambda d_a, a, b, product: product(d_a, b),
    lambda d_b, a, b, product: product(a, d_b),
)
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
