"""Greedy non-maximum suppression in plain `jnp`.

The sorted boxes go through in tiles. A tile is tested against the boxes that are kept so far, a
tile of them at a time, and then against itself. So no array holds more pairs than two tiles have.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._src.boxes import overlap
from jax_ops._src.boxes.options import Options
from jax_ops._src.core import sharding

TILE = 128
SHORT_TILE = 32  # Where few boxes are wanted, the first few usually hold them.


def _settle(alive: jax.Array, rivals: jax.Array) -> jax.Array:
    """Which boxes of a tile are kept, if `i` suppresses `j` where `rivals[i, j]`.

    Round n has the first n boxes right, and a few rounds usually have all.
    """

    def improve(state: tuple) -> tuple:
        return alive & ~(rivals & state[0][:, None]).any(0), state[0]

    return lax.while_loop(lambda state: (state[0] != state[1]).any(), improve, (alive, ~alive))[0]


def _of_image(
    max_output: Any,
    boxes: jax.Array,
    scores: jax.Array,
    threshold: jax.Array,
    classes: jax.Array | None = None,
) -> jax.Array:
    (total,) = scores.shape
    if total == 0 or max_output == 0:
        return jnp.full_like(scores, -1, jnp.int32, shape=(max_output,))
    tile = min(TILE, total) if isinstance(total, int) else TILE
    most = jax.core.min_dim(max_output, total)
    tile = min(tile, max(most, SHORT_TILE)) if isinstance(most, int) else tile
    # Both lists of indices end in -1, for a whole tile past any place that is read.
    falling, order = lax.sort_key_val(-scores, lax.iota(jnp.int32, total))
    order = jnp.pad(jnp.where(falling < jnp.inf, order, -1), (0, 2 * tile), constant_values=-1)
    none = jnp.full_like(order, -1, shape=(most + tile,))

    def suppresses(rows: jax.Array, columns: jax.Array) -> jax.Array:
        pairs = overlap.exceeds(boxes[rows][:, None], boxes[columns][None], threshold)
        if classes is not None:
            pairs &= (classes[rows][:, None] == classes[columns][None]).all(-1)
        return pairs & (rows >= 0)[:, None]

    def unfinished(state: tuple) -> jax.Array:
        first, count, _ = state
        return (count < most) & (order[first] >= 0)

    def take_tile(state: tuple) -> tuple:
        first, count, kept = state
        own = lax.dynamic_slice_in_dim(order, first, tile)

        def drop(i: jax.Array, alive: jax.Array) -> jax.Array:
            return alive & ~suppresses(lax.dynamic_slice_in_dim(kept, i * tile, tile), own).any(0)

        alive = lax.fori_loop(jnp.zeros_like(count), (count + tile - 1) // tile, drop, own >= 0)
        alive = _settle(alive, jnp.triu(suppresses(own, own), 1))
        _, in_front = lax.sort_key_val(~alive, jnp.where(alive, own, -1))
        kept = lax.dynamic_update_slice_in_dim(kept, in_front, count, 0)
        return first + tile, count + alive.sum(dtype=jnp.int32), kept

    zero = jnp.zeros_like(order, shape=())
    kept = lax.while_loop(unfinished, take_tile, (zero, zero, none))[2]
    return jnp.pad(kept[:most], (0, max_output - most), constant_values=-1)


def nms(options: Options, *args: jax.Array) -> tuple[jax.Array]:
    function: Any = functools.partial(_of_image, options.max_output)
    for _ in args[1].shape[:-1]:
        function = jax.vmap(function)
    return (function(*sharding.vary_like(args, args)),)
