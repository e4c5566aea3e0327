"""Making the parameters of hinge trees, and repairing their thresholds."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks, layers, sharding, windows
from jax_ops._src.core.op import Arrays
from jax_ops._src.hinge.greedy import greedy_splits
from jax_ops._src.hinge.statistics import median_thresholds
from jax_ops._src.hinge.trees import Tree, check_nodes


def uniform_thresholds(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """The default initialiser of thresholds: uniform on (-3, 3)."""
    return jax.random.uniform(key, shape, dtype, -3, 3)


standard_normal = jax.nn.initializers.normal(1.0)
lecun_normal = jax.nn.initializers.lecun_normal()  # For `mix`, as for a dense layer's kernel.


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes of a forest's or a convolution's parameters."""

    thresholds: tuple[int, ...]
    weights: tuple[int, ...]
    features: int  # How many values the ordinals choose from.
    fern: bool

    @classmethod
    def of(
        cls,
        in_features: int,
        out_features: int,
        depth: int,
        kind: str,
        extra: int | Sequence[int],
        kernel_size: Sequence[int] | None = None,
        groups: int = 1,
        names: layers.Counts = layers.NNX,
    ) -> "Shapes":
        tree = Tree.of_depth(kind, depth)
        if kernel_size is None and groups != 1:
            raise ValueError(f"{names.groups} must be 1 without a kernel_size, got {groups}")
        features, outputs, groups = names.check(in_features, out_features, groups, least=0)
        trees: tuple[int, ...] = (outputs,)
        if kernel_size is not None:
            if not isinstance(kernel_size, Sequence):
                raise TypeError(
                    f"kernel_size must be a tuple with one size an axis, got {kernel_size!r}"
                )
            if not 1 <= len(kernel_size) <= windows.MAX_RANK:
                raise ValueError(f"kernel_size must have 1 to 3 axes, got {kernel_size!r}")
            trees += (features // groups,)
            features = math.prod(windows.per_axis("kernel_size", kernel_size, len(kernel_size)))
            checks.integer("the product of kernel_size", features, 1)
        sizes = extra if isinstance(extra, Sequence) else (extra,)
        leaf = tuple(checks.integer("extra", size, 0) for size in sizes)
        return cls((*trees, tree.nodes), (*trees, tree.leaves, *leaf), features, tree.fern)

    def ordinals(self, key: jax.Array, order: str) -> jax.Array:
        if checks.choice("ordinals", order, ("random", "sequential")) == "random":
            return jax.random.randint(key, self.thresholds, 0, self.features, jnp.int32)
        nodes = jnp.arange(math.prod(self.thresholds), dtype=jnp.int32)
        return (nodes % self.features).reshape(self.thresholds)

    def first_thresholds(
        self,
        key: jax.Array,
        ordinals: jax.Array,
        dtype: DTypeLike,
        initializer: Callable[..., jax.Array] = uniform_thresholds,
    ) -> jax.Array:
        """The default ones leave no leaf dead. Those of another initialiser stay as they are."""
        drawn = initializer(key, self.thresholds, dtype)
        return (
            drawn if self.fern or initializer is not uniform_thresholds else _fix(drawn, ordinals)
        )


def layer_medians(x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, kind: str) -> jax.Array:
    """What takes the place of a layer's `thresholds` in `init_medians`."""
    return _stored_like(median_thresholds(x, ordinals, kind=kind), thresholds)


def layer_splits(
    key: jax.Array, x: jax.Array, labels: ArrayLike, thresholds: jax.Array, kind: str
) -> tuple[jax.Array, jax.Array]:
    """What takes the place of a layer's `thresholds` and ordinals in `init_greedy`."""
    tree = Tree.of_nodes(kind, "thresholds", thresholds.shape[-1])
    if tree.fern:
        raise ValueError(f"kind must be 'tree' for init_greedy, got {kind!r}. Use init_medians")
    grown, ordinals = greedy_splits(key, x, labels, len(thresholds), tree.depth)
    return _stored_like(grown, thresholds), ordinals


def _stored_like(new: jax.Array, old: jax.Array) -> jax.Array:
    largest = min(float(jnp.finfo(array.dtype).max) for array in (new, old))
    return sharding.like(new.clip(-largest, largest).astype(old.dtype), old)


def init(
    key: jax.Array,
    in_features: int,
    out_features: int,
    depth: int,
    *,
    kernel_size: Sequence[int] | None = None,
    kind: str = "tree",
    groups: int = 1,
    extra: Sequence[int] = (),
    ordinals: str = "random",
    dtype: DTypeLike = jnp.float32,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draws `(thresholds, ordinals, weights)` for `hinge_forest` or `hinge_conv`.

    Thresholds are uniform on (-3, 3), which suits standardised inputs. Those of trees then pass
    through `fix_thresholds`, so that every leaf can be reached, unless a deep tree in a half type
    runs out of numbers between two thresholds. Weights are standard normal.

    Args:
      key: A random key.
      in_features: The channels of the input.
      out_features: The channels of the result.
      depth: The number of decisions on a path.
      kernel_size: A tuple with the window's size along each axis, or None for a forest.
      kind: `"tree"` or `"fern"`.
      groups: The groups of a convolution.
      extra: The shape of the value in a leaf.
      ordinals: `"random"`, or `"sequential"` to count through the nodes of all the trees, modulo
        the number of features.
      dtype: The dtype of thresholds and weights. Ordinals are int32.

    Example:
      >>> import jax, jax_ops
      >>> [a.shape for a in jax_ops.hinge.init(jax.random.key(0), 64, 5, depth=3, extra=(10,))]
      [(5, 7), (5, 7), (5, 8, 10)]
    """
    names = layers.Counts(groups="groups")
    shapes = Shapes.of(in_features, out_features, depth, kind, extra, kernel_size, groups, names)
    dtype = checks.float_dtype("dtype", dtype)
    keys = jax.random.split(key, 3)
    tested = shapes.ordinals(keys[1], ordinals)
    return (
        shapes.first_thresholds(keys[0], tested, dtype),
        tested,
        standard_normal(keys[2], shapes.weights, dtype),
    )


def fix_thresholds(thresholds: ArrayLike, ordinals: ArrayLike) -> jax.Array:
    """Moves thresholds so that every leaf of a tree can be reached. Ferns are not supported.

    The ancestors of a node that test the same feature confine it to an interval. A threshold that
    is not strictly inside moves to the interval's middle, or beyond its one finite end by that
    end's magnitude, and at least by 1. All other thresholds stay. An interval that holds no number
    of the dtype cannot be split.

    Args:
      thresholds: `(..., 2**depth - 1)`, of a forest or a convolution.
      ordinals: Integers in the same shape.

    Example:
      The left child only sees values up to 0, so it cannot split them at 2.

      >>> import jax.numpy as jnp, jax_ops
      >>> print(jax_ops.hinge.fix_thresholds(jnp.array([0.0, 2.0, 2.0]), jnp.array([0, 0, 0])))
      [ 0. -1.  2.]
    """
    thresholds, ordinals, _ = check_nodes(thresholds, ordinals, "tree", None)
    return _fix(thresholds, ordinals)


def _last_tests(ordinals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where a node's path last tested its feature: that ancestor, and the side that it took.

    The side is -1 for left and 1 for right, or 0 if there is no such ancestor.
    """
    # Counted from 1, a node's ancestors are its number without its last bits.
    numbers = lax.broadcasted_iota(jnp.int32, ordinals.shape, ordinals.ndim - 1) + 1

    def climb(_: jax.Array, state: Arrays) -> Arrays:
        below, ancestor, side = state
        above = jnp.maximum(below // 2 - 1, 0)
        found = (side == 0) & (below > 1) & (_at(ordinals, above) == ordinals)
        ancestor, side = (
            jnp.where(found, above, ancestor),
            jnp.where(found, below % 2 * 2 - 1, side),
        )
        return below // 2, ancestor, side

    none = jnp.zeros_like(ordinals)
    start: Arrays = numbers + none, none, none
    _, ancestor, side = lax.fori_loop(1, ordinals.shape[-1].bit_length(), climb, start)
    return ancestor, side


def _at(array: jax.Array, nodes: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, nodes, -1, mode="promise_in_bounds")


@jax.jit
def _fix(thresholds: jax.Array, ordinals: jax.Array) -> jax.Array:
    """Each round settles one more level. As a loop, it compiles quickly at any depth."""
    ancestor, side = _last_tests(ordinals)
    largest = jnp.finfo(thresholds.dtype).max

    def settle(state: Arrays, _: None) -> tuple[Arrays, None]:
        bound, low, high = (_at(array, ancestor) for array in state)
        low = jnp.select([side > 0, side < 0], [jnp.fmax(low, bound), low], -jnp.inf)
        high = jnp.select([side < 0, side > 0], [jnp.fmin(high, bound), high], jnp.inf)
        # Without its infinite ends, whose sums would be NaN.
        ends = jnp.isfinite(low), jnp.isfinite(high)
        a, b = jnp.where(ends[0], low, 0), jnp.where(ends[1], high, 0)
        inside = jnp.select(
            [ends[0] & ends[1], *ends],
            [a / 2 + b / 2, a + jnp.maximum(abs(a), 1), b - jnp.maximum(abs(b), 1)],
        )
        outside = (thresholds <= low) | (thresholds >= high)
        return (jnp.where(outside, inside.clip(-largest, largest), thresholds), low, high), None

    # The first round sets the roots whatever it starts from, and so on down.
    start: Arrays = (jnp.zeros_like(jnp.where(side == 0, thresholds, 0)),) * 3
    return lax.scan(settle, start, length=thresholds.shape[-1].bit_length())[0][0]
