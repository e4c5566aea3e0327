"""Where the examples of a data set go in a forest, and thresholds that spread them evenly."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.hinge import reference
from jax_ops._src.hinge.trees import Tree, as_rows, between, check_features, check_nodes, compiled


def leaf_map(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    *,
    kind: str = "tree",
    channel_axis: int = -1,
) -> jax.Array:
    """The leaf that each example reaches in each tree, for the arguments of `hinge_forest`.

    Returns:
      int32 of shape `(N, *spatial, O)`, or `(N, O, *spatial)` with `channel_axis=1`. A path with a
      NaN margin or a bad ordinal gives -1.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x = jnp.array([[-1.0], [1.0], [jnp.nan]])
      >>> jax_ops.hinge.leaf_map(x, jnp.zeros((1, 1)), jnp.zeros((1, 1), int)).tolist()
      [[0], [1], [-1]]
    """
    x, last = check_features(x, channel_axis)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O",))
    return _leaf_map(x, thresholds, ordinals, tree, last)


def margin_map(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    *,
    kind: str = "tree",
    channel_axis: int = -1,
) -> tuple[jax.Array, jax.Array]:
    """The visited margin of least magnitude, and its node, for the arguments of `hinge_forest`.

    Returns:
      The margins, with their signs and in at least float32, and the int32 nodes. Both have the
      shape of `leaf_map`. The earliest node wins a tie. A path with a NaN margin or a bad ordinal
      gives NaN and -1. The margins are differentiable.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x, thresholds = jnp.array([[3.0, 0.5]]), jnp.array([[1.0, 0.0, 1.0]])
      >>> margins, nodes = jax_ops.hinge.margin_map(x, thresholds, jnp.array([[0, 1, 1]]))
      >>> margins.tolist(), nodes.tolist()
      ([[-0.5]], [[2]])
    """
    x, last = check_features(x, channel_axis)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O",))
    return _margin_map(x, thresholds, ordinals, tree, last, False)


def path_map(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    *,
    kind: str = "tree",
    channel_axis: int = -1,
) -> tuple[jax.Array, jax.Array]:
    """The margin and the node at each level of each path, for the arguments of `hinge_forest`.

    Returns:
      The margins, with their signs and in at least float32, and the int32 nodes. Both have the
      shape of `leaf_map` and a last axis for the levels, from the root down. A path with a NaN
      margin or a bad ordinal gives NaN and -1 at every level. The margins are differentiable.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x, thresholds = jnp.array([3.0, 0.5]), jnp.array([[1.0, 0.0, 1.0]])
      >>> margins, nodes = jax_ops.hinge.path_map(x, thresholds, jnp.array([[0, 1, 1]]))
      >>> margins.tolist(), nodes.tolist()
      ([[2.0, -0.5]], [[0, 2]])
    """
    x, last = check_features(x, channel_axis)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O",))
    return _margin_map(x, thresholds, ordinals, tree, last, True)


def _visited(tree: Tree, leaf: jax.Array) -> list[jax.Array]:
    """The nodes on the way to a leaf, from the root down."""
    nodes = [jnp.zeros_like(leaf)]
    for level in range(tree.depth - 1):
        nodes.append(nodes[-1] + 1 if tree.fern else 2 * nodes[-1] + 1 + (leaf >> level & 1))
    return nodes


@compiled(arrays=3, per_example=True)
def _margin_map(
    x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, tree: Tree, last: bool, whole: bool
) -> tuple[jax.Array, jax.Array]:
    """The margins and nodes of the `whole` path, or else the least margin and its node."""
    real = checks.compute_dtype(x, thresholds)
    nodes = reference.disarm(thresholds.astype(real), ordinals, x.shape[-1 if last else 1])

    def hinges(features: jax.Array) -> tuple[jax.Array, jax.Array]:
        margin = reference.margins(features, 0, *nodes)
        path = reference.walk(tree, margin)

        def at(node: jax.Array) -> tuple[jax.Array, jax.Array]:
            return checks.nan_where(~path.sound, margin(node)), jnp.where(path.sound, node, -1)

        if whole:
            return jax.vmap(at, 1, 1)(jnp.stack(_visited(tree, path.leaf), 1))
        return at(path.node)

    return reference.over_pixels(hinges, x.astype(real), last)


@compiled(arrays=3, per_example=True)
def _leaf_map(
    x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, tree: Tree, last: bool
) -> jax.Array:
    real = checks.compute_dtype(x, thresholds)
    # A NaN threshold would mark a bad ordinal too, but `debug_nans` and `checkify` would object.
    sound = (ordinals >= 0) & (ordinals < x.shape[-1 if last else 1])
    nodes = thresholds.astype(real), jnp.where(sound, ordinals, 0)
    first = jnp.arange(len(ordinals), dtype=jnp.int32) * tree.nodes

    def leaves(features: jax.Array) -> jax.Array:
        path = reference.walk(tree, reference.margins(features, 0, *nodes))
        reached = path.sound
        for node in _visited(tree, path.leaf):
            reached &= reference.take(sound.ravel(), first + node)
        return jnp.where(reached, path.leaf, -1)

    return reference.over_pixels(leaves, x.astype(real), last)


def reachability(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    *,
    kind: str = "tree",
    channel_axis: int = -1,
) -> jax.Array:
    """How many examples reach each leaf, for the arguments of `hinge_forest`.

    Returns:
      int32 counts of shape `(O, 2**depth)`. Each pixel is an example. A path with a NaN margin or
      a bad ordinal is not counted.
    """
    x, last = check_features(x, channel_axis)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O",))
    return _reachability(x, thresholds, ordinals, tree, last)


@compiled(arrays=3, per_example=False)
def _reachability(
    x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, tree: Tree, last: bool
) -> jax.Array:
    leaves = _leaf_map(as_rows(x, last), thresholds, ordinals, tree, True)
    counts = jnp.zeros((len(thresholds), tree.leaves), jnp.int32)
    trees = jnp.arange(len(thresholds), dtype=jnp.int32)[None]
    return counts.at[trees, jnp.maximum(leaves, 0)].add((leaves >= 0).astype(jnp.int32))


def median_thresholds(
    x: ArrayLike, ordinals: ArrayLike, *, kind: str = "tree", channel_axis: int = -1
) -> jax.Array:
    """Thresholds for `hinge_forest` that split the examples at each node in half.

    A node's threshold is the median of its feature over the examples that reach it. Examples at the
    median go left, and those with a NaN feature go no further. A node that no example reaches gets
    0, and one with a bad ordinal NaN.

    Returns:
      The shape of `ordinals`, `(O, nodes)`, in the dtype of `x` but at least float32.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x = jnp.array([[1.0], [2.0], [3.0], [4.0]])
      >>> print(jax_ops.hinge.median_thresholds(x, jnp.zeros((1, 3), int)))
      [[2.5 1.5 3.5]]
    """
    x, last = check_features(x, channel_axis)
    ordinals = checks.indices("ordinals", ordinals)
    if ordinals.ndim != 2:
        raise ValueError(f"ordinals must have shape (O, nodes), got {ordinals.shape}")
    tree = Tree.of_nodes(kind, "ordinals", ordinals.shape[1])
    return _medians(x, ordinals, tree, last)


def _starts(keys: jax.Array, count: int) -> jax.Array:
    """Where each of the first `count` integers starts in the sorted `keys`."""
    wanted = jnp.arange(count, dtype=jnp.int32)
    if isinstance(keys.shape[0], int):  # A binary search needs a static length.
        return jnp.searchsorted(keys, wanted)
    return jnp.sum(keys[None] < wanted[:, None], 1, jnp.int32)


@compiled(arrays=2, per_example=False)
def _medians(x: jax.Array, ordinals: jax.Array, tree: Tree, last: bool) -> jax.Array:
    rows, real = as_rows(x, last), checks.compute_dtype(x)
    empty, ordinals = reference.disarm(jnp.zeros(ordinals.shape, real), ordinals, rows.shape[1])
    if rows.size == 0:
        return empty
    rows, examples = rows.astype(real), rows.shape[0]

    def one_tree(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        empty, ordinals = arrays
        levels = []
        place = jnp.zeros(examples, jnp.int32)  # Each example's node, counted within its level.
        alive = jnp.ones(examples, bool)
        for level in range(tree.depth):
            first, width = (level, 1) if tree.fern else (2**level - 1, 2**level)
            values = (
                rows[jnp.arange(examples, dtype=jnp.int32), ordinals[first + place]]
                + empty[first + place]
            )
            alive &= ~jnp.isnan(values)
            keys, ordered = lax.sort((jnp.where(alive, place, width), values), num_keys=2)
            edges = _starts(keys, width + 1)
            start, count = edges[:-1], jnp.diff(edges)
            middles = (start + (count - 1) // 2, start + count // 2)
            low, high = (ordered[jnp.where(count > 0, index, 0)] for index in middles)
            levels.append(jnp.where(count > 0, between(low, high), empty[first : first + width]))
            if not tree.fern:
                place = 2 * place + (values > levels[-1][place]).astype(jnp.int32)
        return jnp.concatenate(levels)

    return lax.map(one_tree, (empty, ordinals), batch_size=16)
