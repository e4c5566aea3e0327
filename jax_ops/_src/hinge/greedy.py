"""Growing trees from labelled data, as a random forest does.

Shapes are static, so a tree grows a level at a time. For each of a node's candidate features in
turn, all examples are put in the order of their node, and within it of that feature. Running sums
then score the split behind every example. Nothing has an axis for the classes, whose number is not
known while tracing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.op import Arrays
from jax_ops._src.hinge import counting
from jax_ops._src.hinge.counting import Counter, positions
from jax_ops._src.hinge.reference import take
from jax_ops._src.hinge.trees import Tree, as_rows, between, check_features, compiled

AT_ONCE = 2**24  # How many splits an accelerator scores at a time, if one feature has no more.


def greedy_splits(
    key: jax.Array,
    x: ArrayLike,
    labels: ArrayLike,
    out_features: int,
    depth: int,
    *,
    channel_axis: int = -1,
) -> tuple[jax.Array, jax.Array]:
    """Grows `(thresholds, ordinals)` for `hinge_forest` as a random forest does. Trees only.

    Each node draws `floor(sqrt(C))` features, and takes the best split of its examples on any of
    them: by Gini gain for integer labels, and by squared error for floating ones. The threshold
    lies halfway between two neighbouring values. Every tree sees all the examples, but for those
    with a feature or a label that is not finite.

    A node has nothing to split if its examples agree in their labels, or in all the features that
    it drew. It gets a finite threshold well above the data, so that they go left with a wide
    margin.

    Args:
      key: A random key.
      x: `(N, *spatial, C)`. Each pixel is an example.
      labels: `(N, *spatial)`. Each distinct integer is a class, negative ones too.
      out_features: The number of trees.
      depth: The number of decisions on a path.
      channel_axis: -1, or 1 for `(N, C, *spatial)`.

    Returns:
      Two arrays of shape `(out_features, 2**depth - 1)`: thresholds in the dtype of `x` but at
      least float32, and int32 ordinals. Neither has a gradient.

    Example:
      >>> import jax, jax.numpy as jnp, jax_ops
      >>> x, labels = jnp.array([[1.0], [2.0], [3.0], [4.0]]), jnp.array([0, 0, 0, 1])
      >>> print(*jax_ops.hinge.greedy_splits(jax.random.key(0), x, labels, 1, depth=1))
      [[3.5]] [[0]]
    """
    x, last = check_features(x, channel_axis)
    labels = _check_labels(labels, x.shape[:-1] if last else (x.shape[0], *x.shape[2:]))
    checks.size("the number of examples in x", labels.size, most=2**30 - 1)
    tree = Tree.of_depth("tree", depth)
    keys = _split(key, checks.integer("out_features", out_features, 0))
    with jax.disable_jit(False):  # In Python, a loop over the examples would take hours.
        return _forests(lax.stop_gradient(x), lax.stop_gradient(labels), keys, tree, last)


def _check_labels(labels: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    labels = checks.array("labels", labels)
    if labels.dtype not in checks.FLOATS and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must have an integer or a floating dtype, got {labels.dtype}")
    if labels.shape != shape:
        raise ValueError(
            f"labels must have the shape of x without its channels, {shape}, got {labels.shape}"
        )
    return labels


def _split(key: jax.Array, count: int) -> jax.Array:
    try:
        return jax.random.split(key, count)
    except (TypeError, ValueError):
        got = jax.typeof(key) if isinstance(key, jax.Array) else type(key).__name__
        raise TypeError(f"key must be one key from jax.random.key, got {got}") from None


class Data(NamedTuple):
    """The examples. Those that are not `usable` hold zeros."""

    values: jax.Array  # (examples, C)
    ranks: jax.Array  # Of each value within its feature.
    labels: jax.Array  # Floats, or classes that are numbered from 0.
    usable: jax.Array


class Runs(NamedTuple):
    """For each place in a list of the examples by node: that node, and the bounds of its run."""

    node: jax.Array
    start: jax.Array
    end: jax.Array

    @property
    def cut(self) -> jax.Array:
        """Where the right side starts, for the split behind each place."""
        return positions(self.node) + 1

    @property
    def sizes(self) -> Arrays:
        """Those of both sides. An empty one counts as 1, so that it can divide."""
        sizes = self.cut - self.start, jnp.maximum(self.end - self.cut, 1)
        return tuple(size.astype(jnp.float32) for size in sizes)


Score = Callable[[jax.Array], jax.Array]  # From an order of the examples, at least 0 for each cut.


@compiled(arrays=3, per_example=False)
def _forests(
    x: jax.Array, labels: jax.Array, keys: jax.Array, tree: Tree, last: bool
) -> tuple[jax.Array, jax.Array]:
    arrays = keys, as_rows(x, last), labels.ravel()
    # A `vmap` grows one forest after another, since each is sized to fill the device. That also
    # keeps `checkify` out, which fails on any batched scatter.
    grow = jax.custom_batching.sequential_vmap(functools.partial(_forest, tree=tree))
    return grow(*sharding.vary_like(arrays, arrays))


def _forest(keys: jax.Array, rows: jax.Array, labels: jax.Array, tree: Tree) -> Arrays:
    if rows.size == 0:  # One example has nothing to split either.
        rows, labels = jnp.pad(rows, ((0, 1), (0, 0))), jnp.pad(labels, (0, 1))
    usable = jnp.isfinite(rows).all(1) & jnp.isfinite(labels)
    values = jnp.where(usable[:, None], rows, 0).astype(checks.compute_dtype(rows))
    if jnp.issubdtype(labels.dtype, jnp.integer):
        labels = counting.ranks(labels)
    else:
        labels = jnp.where(usable, labels, 0).astype(checks.compute_dtype(labels))
    data = Data(values, jax.vmap(counting.ranks, 1, 1)(values), labels, usable)

    def grow(counter: Counter, trees: int | None = None, features: int | None = None) -> Arrays:
        one = functools.partial(_grow, data=data, tree=tree, counter=counter, at_once=features)
        return lax.map(one, keys, batch_size=trees)

    examples, candidates = rows.shape[0], math.isqrt(rows.shape[1])
    lists = max(AT_ONCE // examples, 1) if isinstance(examples, int) else candidates
    return lax.platform_dependent(
        cpu=lambda: grow(counting.Serial()),
        default=lambda: grow(
            counting.Parallel(), max(lists // candidates, 1), min(lists, candidates)
        ),
    )


def _grow(key: jax.Array, data: Data, tree: Tree, counter: Counter, at_once: int | None) -> Arrays:
    """One tree. Each level is as wide as the last, so that all are turns of one loop."""
    (examples, channels), width = data.values.shape, tree.leaves // 2
    everyone, classes = positions(data.labels), jnp.issubdtype(data.labels.dtype, jnp.integer)
    largest = jnp.finfo(data.values.dtype).max
    beyond = 2 * jnp.minimum(abs(data.values).max(), largest / 2) + 1

    # A node's candidates are a stretch of its level's shuffled cycle, which makes them distinct.
    shuffle_key, first_key = jax.random.split(key)
    features = lax.broadcasted_iota(jnp.int32, (tree.depth, channels), 1)
    cycles = jnp.tile(jax.random.permutation(shuffle_key, features, 1, independent=True), (1, 2))
    firsts = jax.random.randint(first_key, (tree.leaves,), 0, channels, jnp.int32)

    def level(number: jax.Array, state: Arrays) -> Arrays:
        # `node` counts within the level. The examples that are left out wait in node `width`.
        # `cell` is the same for a node's examples of one class, and less than `2 * examples`.
        node, cell, thresholds, ordinals = state
        sizes = counting.histogram(node, width + 1)
        ends = counter.cumsum(sizes)
        listed = counter.cumsum(counting.histogram(ends, examples + 1))[:-1]
        runs = Runs(listed, take(ends - sizes, listed), take(ends, listed))
        least = jax.ops.segment_min(data.labels, node, width + 1)
        most = jax.ops.segment_max(data.labels, node, width + 1)
        if classes:  # A cell takes the number of its first example, so that it can double again.
            cell = take(jax.ops.segment_min(everyone, cell, 2 * examples), cell)
            score = _gini(cell, runs, counter)
        else:
            score = _squared_error(data.labels, take(least, node), take(most, node), runs, counter)

        offset = (1 << number) - 1
        cycle, first = take(cycles, number), lax.dynamic_slice_in_dim(firsts, offset, width + 1)
        own_first = take(first, node)

        def try_candidate(candidate: jax.Array) -> Arrays:
            rank = take(data.ranks, (everyone, take(cycle, own_first + candidate)))
            order = counter.sort_by(rank, everyone, examples)
            order = counter.sort_by(take(node, order), order, width + 1)
            rank = take(rank, order)
            possible = (runs.cut < runs.end) & (rank != jnp.roll(rank, -1))
            # Floats from 0 up have the order of their bits, and integers compare faster.
            return jnp.where(possible, score(order).view(jnp.int32), -1), order

        candidates = jnp.arange(math.isqrt(channels), dtype=jnp.int32)
        scores, orders = lax.map(try_candidate, candidates, batch_size=at_once)
        best, candidate, place = _best(scores, runs.node, width + 1)
        ordinal = take(cycle, first + candidate)
        low, high = (
            take(data.values, (take(orders, (candidate, index)), ordinal))
            for index in (place, jnp.minimum(place + 1, examples - 1))
        )
        threshold = jnp.where((best >= 0) & (least < most), between(low, high), beyond)

        value = take(data.values, (everyone, take(ordinal, node)))
        right = (value > take(threshold, node)).astype(jnp.int32)
        # What lies past this level's end is overwritten by the next levels.
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        return (
            jnp.where(data.usable, 2 * node + right, width),
            2 * cell + right,
            write(thresholds, threshold[:width]),
            write(ordinals, ordinal[:width]),
        )

    left_out = (~data.usable).astype(jnp.int32)
    state = (
        left_out * width,
        2 * data.labels + left_out if classes else left_out,
        jnp.zeros_like(data.values, shape=tree.nodes),
        jnp.zeros_like(left_out, shape=tree.nodes),
    )
    return lax.fori_loop(jnp.int32(0), jnp.int32(tree.depth), level, state)[2:]


def _best(scores: jax.Array, node: jax.Array, nodes: int) -> Arrays:
    """For each node, its highest score, and the first candidate and place that have it."""
    highest = scores.max(0)
    best = jax.ops.segment_max(highest, node, nodes, indices_are_sorted=True)
    last = node.shape[0] - 1
    places = jnp.where(highest == take(best, node), positions(node), last)
    place = jnp.minimum(jax.ops.segment_min(places, node, nodes, indices_are_sorted=True), last)
    return best, lax.argmax(take(scores, (slice(None), place)), 0, jnp.int32), place


def _gini(cell: jax.Array, runs: Runs, counter: Counter) -> Score:
    """The gain grows with `sum(class counts ** 2) / size`, added over the two sides.

    An example that joins `n` of its cell on a side adds `2 * n + 1` to that side's sum.
    """
    examples = cell.shape[0]
    wide = not isinstance(examples, int) or examples**2 >= 2**32

    def score(order: jax.Array) -> jax.Array:
        cells = take(cell, order)
        earlier, counts = counter.count(cells, examples)
        later = take(counts, cells) - 1 - earlier
        left = counter.run_sums(2 * earlier + 1, wide)(runs.start, runs.cut)
        right = counter.run_sums(2 * later + 1, wide)(runs.cut, runs.end)
        return left / runs.sizes[0] + right / runs.sizes[1]

    return score


def _squared_error(
    labels: jax.Array, least: jax.Array, most: jax.Array, runs: Runs, counter: Counter
) -> Score:
    """The gain grows with the gap between the sides' means, times the root of their sizes' product.

    Labels become integers that span their node's range, so neither their offset nor their scale
    costs accuracy, and their sums do not depend on the order of the additions.
    """
    span = most / 2 - least / 2
    terms = ((labels / 2 - least / 2) / jnp.where(span > 0, span, 1) * 2**30).astype(jnp.int32)

    def score(order: jax.Array) -> jax.Array:
        sums, (left, right) = counter.run_sums(take(terms, order), True), runs.sizes
        difference = sums(runs.start, runs.cut) / left - sums(runs.cut, runs.end) / right
        return abs(difference) * jnp.sqrt(left * right)

    return score
