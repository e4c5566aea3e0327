"""The fused loss as an op: its options, and the axes along which devices share it."""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.op import Call, Op, ShardedReduction, numbered
from jax_ops._src.cross_entropy.op import Reduction, Settings
from jax_ops._src.linear_loss import reference
from jax_ops._src.linear_loss.chunks import Inputs
from jax_ops._src.linear_loss.products import Product


@dataclasses.dataclass(frozen=True)
class Options:
    settings: Settings
    transposed: bool
    precision: Any
    chunk: int
    dtype: np.dtype  # That of `hidden @ kernel`.

    def product(self, spec: str, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
        """An `einsum` over rows, depth and classes, in which K is the kernel's two axes."""
        left, right, out = re.split(",|->", spec.replace("K", "cd" if self.transposed else "dc"))
        result = self.dtype if dtype is None else dtype
        return Product(left, right, out, self.dtype, result, self.precision)(a, b)


@functools.partial(jax.jit, static_argnums=0)
def linear_cross_entropy(options: Options, given: Inputs) -> Any:
    settings, classes = options.settings, given.kernel.shape[not options.transposed]
    example = jnp.zeros_like(given.hidden).sum(-1)  # Only its type is used.
    labels, weights = jax.tree.map(
        lambda a: sharding.like(a, example), (given.labels, given.weights)
    )
    real = checks.compute_dtype(*jax.tree.leaves(given))
    reduction = Reduction.of(settings, labels, weights, given.class_weights, classes, real)
    given = given._replace(labels=labels, weights=weights, scale=reduction.scale)

    # On an explicit mesh each device goes through its own rows. The rows come first, to keep their
    # sharding if the kernel is sharded over the same devices.
    rows, kernel = (
        numbered("row", labels.ndim),
        ("depth", "class")[:: -1 if options.transposed else 1],
    )
    axes = Inputs((*rows, "depth"), kernel, ("class",), rows, rows, ("class",), ())
    names = settings.options.results
    op = Op(
        name="linear_cross_entropy",
        options=(options, jax.tree.structure(given)),
        ins=tuple(own for own, array in zip(axes, given, strict=True) if array is not None),
        outs=((), *[rows] * len(names)),
        independent=rows,
        batch=None,
        reference=reference.on_shard,
        sharded_reduction=ShardedReduction("class", reference.on_class_shards),
    )
    call = Call.of(op, settings.implementation)
    total, *results = sharding.on_explicit_mesh(call, call.reference, *jax.tree.leaves(given))
    summed = settings.reduction != "none"
    return reduction.finish(total if summed else None, dict(zip(names, results, strict=True)))
