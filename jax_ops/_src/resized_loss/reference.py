"""The loss in plain `jnp`: cross entropy's reference, on a few rows of large logits at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.core import checks, dispatch
from jax_ops._src.resize import geometry
from jax_ops._src.resize.op import describe
from jax_ops._src.resize.options import Resizing
from jax_ops._src.resize.reference import product
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.operands import Operands, Results
from jax_ops._src.row_loss.stored import Stored

# Either pass holds a few arrays of a chunk's size. The backward one also adds up the small logits'
# gradient once for each chunk.
CHUNKS = 32


def resized_cross_entropy(options: Resizing, loss: Loss, given: Operands) -> Results:
    cut = 0  # The longest axis.
    for a, axis in enumerate(options.axes):
        cut = a if checks.exceeds(axis.target, options.axes[cut].target) else cut
    count = options.axes[cut].target
    height = (count + CHUNKS - 1) // CHUNKS
    chunks = -(-count // height) if isinstance(count, int) else CHUNKS
    first, weights = map(jnp.asarray, geometry.cells(options.axes[cut], given.real))
    logits = given.logits.astype(given.real)  # The chunks' gradients add up in this dtype.

    def with_rows(array: jax.Array, rows: int) -> jax.Array:
        """Cut or padded with zeros. A slice of a symbolic size could not be shown to fit."""
        edges = [(0, rows - n if i == 1 + cut else 0, 0) for i, n in enumerate(array.shape)]
        return lax.pad(array, array.dtype.type(0), edges)

    scales = None if given.weights is None else with_rows(given.weights, chunks * height)

    @jax.checkpoint
    def of_chunk(index: jax.Array) -> Results:
        # Past the end it repeats the last row, which has no NaN that the real one lacks.
        rows = jnp.minimum(index * height + jnp.arange(height, dtype="int32"), jnp.int32(count - 1))

        band = geometry.Band(first[rows], weights[rows])
        large = product(band, logits, options.place(cut))
        # As an op, its gradient is a gather.
        axes = (
            dataclasses.replace(axis, source=height, target=height) if a == cut else axis
            for a, axis in enumerate(options.axes)
        )
        (large,) = dispatch.run(
            describe(dataclasses.replace(options, axes=tuple(axes))), "xla", large
        )
        labels = jnp.take(given.labels, rows, 1 + cut, mode="clip")
        chunk = given._replace(logits=large, labels=labels)
        if scales is not None:  # Sliced, as the gradient of `take` would be a scatter.
            own = lax.dynamic_slice_in_dim(scales, index * height, height, 1 + cut)
            chunk = chunk._replace(weights=own)
        return Stored().rows(dataclasses.replace(loss, implementation="xla"), chunk)

    def joined(parts: jax.Array) -> jax.Array:
        parts = jnp.moveaxis(parts, 0, 1 + cut)
        shape = (*parts.shape[: 1 + cut], chunks * height, *parts.shape[3 + cut :])
        return with_rows(parts.reshape(shape), count)

    return jax.tree.map(joined, lax.map(of_chunk, jnp.arange(chunks, dtype="int32")))
