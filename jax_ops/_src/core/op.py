"""What an op states about itself."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive

Arrays = Sequence[jax.Array]
Axes = tuple[str, ...]
Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Residuals:
    """What the forward pass keeps for `Op.backward`, which takes it in place of the operands.

    Attributes:
      kept: A flag for each operand, and then for each result. A kept result that has a gradient
        keeps it, so that second derivatives are right.
      extra: The axes of further arrays, which follow the results and are kept too. They have no
        gradient. The reference always gives them, and `forward` when `vmap_sizes` lists them.
      tangent: `(options, *residuals, *tangents) -> the results' tangents` in plain `jnp`, with None
        for a tangent that is zero. Only an op that drops an operand needs it.
      pullback: Its transpose, `(options, *residuals, *cotangents) -> each operand's gradient`.
    """

    kept: Mask
    extra: tuple[Axes, ...] = ()
    tangent: Callable[..., Arrays] | None = None
    pullback: Callable[..., Sequence[Any]] | None = None


@dataclasses.dataclass(frozen=True)
class ShardedReduction:
    """How an op runs when an axis that it reduces is sharded, in the first operand that has it.

    Attributes:
      function: `(options, implementation, mesh axes, *shards) -> results`, made of collectives and
        local ops. JAX differentiates it.
      op: In its place, `(op, mesh axes) -> Op` on shards, whose own functions hold the collectives.
        Each device gives a copy of a result without the axis, and its share of such a gradient.
    """

    axis: str
    function: Callable[..., Arrays] | None = None
    op: Callable[["Op", Axes], "Op"] | None = None


@dataclasses.dataclass(frozen=True)
class Partitioning:
    """For an op whose program XLA may gather or partition wrongly. It then runs on shards.

    Attributes:
      fails: Whether that is so for the program of one of its passes.
      reference: A second one that XLA does partition, for where the op cannot run on shards.
    """

    fails: Callable[[Jaxpr], bool]
    reference: Callable[..., Arrays]


@dataclasses.dataclass(frozen=True)
class Op:
    """An op's maths. Ops are compared by value, so the functions must be module-level ones.

    The kernels see one device's arrays, each with a leading *vmap axis* that stands for all of the
    caller's `vmap`s. With length 1 it is broadcast in an operand, and summed into in a result.

    Attributes:
      name: Names the op in errors and profiles.
      options: The static options. Its `repr` must tell different options apart.
      ins: A name for each axis of each operand, as in `einsum`. Equal names are equal sizes.
      outs: The same for each result.
      independent: The axes that may be sharded. A result without such an axis is a sum over it.
      batch: An axis in `independent` that comes first wherever it occurs, for `vmap` to merge into.
      reference: `(options, *operands) -> results` in plain `jnp`, without the vmap axis.
      forward: `(options, vmap_sizes, *operands) -> results` on the kernels. `vmap_sizes` holds the
        length of each result's vmap axis. Without it the reference runs, where XLA can fuse it.
      backward: `(options, vmap_sizes, *residuals, *cotangents) -> gradients` on the kernels.
        `vmap_sizes` holds that length for each operand's gradient, or None where the gradient is
        not wanted. Only the wanted gradients are returned.
      residuals: What `backward` takes, if that is not just the operands.
      skips_zeros: `backward` and `Residuals.pullback` get None for a cotangent that is a known 0.
      on_kernel: The operands whose gradients `backward` gives, or None for all. The reference gives
        the others.
      auxiliary: How many of the last results have no gradient.
      sharded_reduction: A reduced axis that may be sharded too.
      partitioning: Where XLA cannot be left to partition the reference.
      adjoint: `options -> Op`, if the op is linear in its one operand. That op is then the backward
        pass, and derivatives of any order run on the kernels.
      counts_as: A primitive in the reference, which policies of `jax.checkpoint` see in the op's
        place.
      local: The operands are one device's shards already, as inside a `ShardedReduction`.
      composite: `reference`, `forward` and `backward` are made of other ops, and so run on shards
        and on every platform. The op itself is run with no `implementation`.
      built_in: Its kernels are this library's, and so depend on how that was built.
    """

    name: str
    options: Hashable
    ins: tuple[Axes, ...]
    outs: tuple[Axes, ...]
    independent: Axes
    batch: str | None
    reference: Callable[..., Arrays]
    forward: Callable[..., Arrays] | None = None
    backward: Callable[..., Arrays] | None = None
    residuals: Residuals | None = None
    skips_zeros: bool = False
    on_kernel: Mask | None = None
    auxiliary: int = 0
    sharded_reduction: ShardedReduction | None = None
    partitioning: Partitioning | None = None
    adjoint: Callable[[Any], "Op"] | None = None
    counts_as: Primitive | None = None
    local: bool = False
    composite: bool = False
    built_in: bool = True


def numbered(stem: str, count: int) -> Axes:
    return tuple(f"{stem}{i}" for i in range(count))


def merge(mask: Mask, chosen: Iterable[Any], others: Iterable[Any] | None = None) -> list[Any]:
    """`others`, or else Nones, with the entries that `mask` marks replaced by those of `chosen`."""
    chosen, others = iter(chosen), [None] * len(mask) if others is None else others
    return [next(chosen) if m else other for m, other in zip(mask, others, strict=True)]


def restrict(function: Callable[..., Arrays], args: Arrays, mask: Mask) -> tuple[Callable, tuple]:
    """`function` of the marked arguments alone, and those arguments."""
    return lambda *some: tuple(function(*merge(mask, some, args))), tuple(compress(args, mask))
