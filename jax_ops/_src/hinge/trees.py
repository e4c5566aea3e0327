"""The shape of a tree or fern, and what the functions of its arrays and its input share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_ops._src.core import checks, sharding

MAX_DEPTH = 24
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Tree:
    fern: bool
    depth: int

    @classmethod
    def of_depth(cls, kind: str, depth: int) -> "Tree":
        fern = checks.choice("kind", kind, ("tree", "fern")) == "fern"
        return cls(fern, checks.integer("depth", depth, 1, MAX_DEPTH))

    @classmethod
    def of_nodes(cls, kind: str, name: str, nodes: int) -> "Tree":
        """From the length of the last axis of the argument `name`."""
        fern = cls.of_depth(kind, 1).fern
        tree = cls(fern, nodes if fern else nodes.bit_length())
        if tree.nodes != nodes or not 1 <= tree.depth <= MAX_DEPTH:
            raise ValueError(
                f"the last axis of {name} must hold {'depth' if fern else '2**depth - 1'} nodes "
                f"for kind={kind!r}, with a depth from 1 to {MAX_DEPTH}, got {nodes} nodes"
            )
        return tree

    @property
    def leaves(self) -> int:
        return 2**self.depth

    @property
    def nodes(self) -> int:
        return self.depth if self.fern else self.leaves - 1


def check_nodes(
    thresholds: ArrayLike, ordinals: ArrayLike, kind: str, layout: tuple[str, ...] | None
) -> tuple[jax.Array, jax.Array, Tree]:
    """`layout` names the axes before that of the nodes. None allows any."""
    thresholds = checks.floating("thresholds", thresholds)
    ordinals = checks.indices("ordinals", ordinals)
    if thresholds.ndim == 0 or (layout is not None and thresholds.ndim != len(layout) + 1):
        needed = ", ".join(layout or ("...",))
        raise ValueError(f"thresholds must have shape ({needed}, nodes), got {thresholds.shape}")
    if ordinals.shape != thresholds.shape:
        raise ValueError(
            f"ordinals must have the shape of thresholds, {thresholds.shape}, got {ordinals.shape}"
        )
    return thresholds, ordinals, Tree.of_nodes(kind, "thresholds", thresholds.shape[-1])


def check_features(x: ArrayLike, channel_axis: int) -> tuple[jax.Array, bool]:
    """The input of a forest, and whether its channels come last."""
    x, last = checks.floating("x", x), checks.channels_last(channel_axis)
    if x.ndim < (1 if last else 2):
        needed = "(C,) or (N, *spatial, C)" if last else "(N, C, *spatial)"
        raise ValueError(f"x must have shape {needed}, got {x.shape}")
    checks.integer("the number of channels of x", x.shape[channel_axis], 1)
    return x, last


def compiled(arrays: int, per_example: bool) -> Callable[[Function], Function]:
    """`jit` for a function of so many arrays, the first of them `x`, and then static arguments.

    On an explicit mesh XLA shards the function, since JAX has no rule for its gathers. Results
    `per_example` are sharded along the batch as `x` is, and others are replicated.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            x, found = args[0], next(filter(None, map(sharding.of, args[:arrays])), None)
            if found is None:
                return function(*args)
            batch = tuple(jax.typeof(x).sharding.spec)[:1] if per_example and x.ndim > 1 else ()
            with jax.sharding.use_abstract_mesh(found.mesh.abstract_mesh):
                return jax.sharding.auto_axes(
                    lambda *operands: function(*operands, *args[arrays:]),
                    axes=found.mesh.explicit_axes,
                    out_sharding=found.update(spec=PartitionSpec(*batch)),
                )(*args[:arrays])

        static = range(arrays, len(inspect.signature(function).parameters))
        return cast(Function, jax.jit(run, static_argnums=static))

    return decorate


def as_rows(x: jax.Array, last: bool) -> jax.Array:
    """The input of a forest as `(examples, C)`. Each pixel is an example."""
    x = x if last else jnp.moveaxis(x, 1, -1)
    rows = x.reshape(-1, x.shape[-1])
    checks.size("the number of examples in x", rows.shape[0])
    return rows


def between(low: jax.Array, high: jax.Array) -> jax.Array:
    """A threshold that sends `low` left and, if it is larger, `high` right."""
    middle = low / 2 + high / 2
    # Between neighbouring floats the middle may round up, which would send both left.
    return jnp.where((low <= middle) & (middle < high), middle, low)
