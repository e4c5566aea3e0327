"""What a family states about an op, and the calls that transformations derive from it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import jax

Arrays = Sequence[jax.Array]
Axes = tuple[str, ...]
Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Op:
    """An op's maths. Ops are compared by value, so the functions must be module-level ones.

    The kernels see one device's arrays, each with a leading group axis that stands for `vmap`.
    A group axis of length 1 is broadcast in an operand, and summed into in a result.

    Attributes:
      name: Names the op in errors and profiles.
      options: The static options. Its `repr` must tell different options apart.
      ins: A name for each axis of each operand, as in `einsum`. Equal names are equal sizes.
      outs: The same for each result.
      split: The axes that may be sharded. A result without such an axis is a sum over it.
      batch: An axis in `split` that comes first wherever it occurs, for `vmap` to merge into.
      lowering: `(options, *operands) -> results` in plain `jnp`, without the group axis.
      forward: `(options, groups, *operands) -> results` on the kernels. `groups` holds the length
        of each result's group axis.
      backward: `(options, groups, *operands, *cotangents) -> gradients` on the kernels. `groups`
        holds that length for each operand's gradient, or None where the gradient is not wanted.
        Only the wanted gradients are returned.
    """

    name: str
    options: Hashable
    ins: tuple[Axes, ...]
    outs: tuple[Axes, ...]
    split: Axes
    batch: str | None
    lowering: Callable[..., Arrays]
    forward: Callable[..., Arrays]
    backward: Callable[..., Arrays]


def numbered(stem: str, count: int) -> Axes:
    return tuple(f"{stem}{i}" for i in range(count))


def merge(mask: Mask, chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with the entries that `mask` marks replaced by those of `chosen`."""
    chosen = iter(chosen)
    return [next(chosen) if m else other for m, other in zip(mask, others, strict=True)]


def restrict(function: Callable[..., Arrays], args: Arrays, mask: Mask) -> tuple[Callable, tuple]:
    """`function` of the marked arguments alone, and those arguments."""
    return lambda *some: tuple(function(*merge(mask, some, args))), tuple(compress(args, mask))


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """One pass of an op, with the axes that `vmap` has added to it.

    Attributes:
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.
      lowering: The `jnp` twin of the call.
      groups: The axes from `vmap`, outermost first. They lead in the arrays that have them.
      wanted: For a backward pass, the operands whose gradients it gives. None for a forward pass.
    """

    op: Op
    implementation: str | None
    lowering: Callable[..., Arrays]
    ins: tuple[Axes, ...]
    outs: tuple[Axes, ...]
    groups: Axes = ()
    wanted: Mask | None = None

    @classmethod
    def of(cls, op: Op, implementation: str | None) -> "Call":
        return cls(op, implementation, functools.partial(op.lowering, op.options), op.ins, op.outs)

    def __repr__(self) -> str:
        return self.op.name + ("" if self.wanted is None else "_backward")

    @property
    def split(self) -> Axes:
        return self.groups + self.op.split

    def batched(self, mapped: Mask) -> "Call":
        axis = (f"vmap{len(self.groups)}",)
        return dataclasses.replace(
            self,
            lowering=jax.vmap(self.lowering, tuple(0 if m else None for m in mapped)),
            ins=tuple(axis * m + axes for m, axes in zip(mapped, self.ins, strict=True)),
            outs=tuple(axis + axes for axes in self.outs),
            groups=axis + self.groups,
        )

    def transposed(self, wanted: Mask) -> "Call":
        def pullback(*args: jax.Array) -> Arrays:
            function, varied = restrict(self.lowering, args[: len(wanted)], wanted)
            return jax.vjp(function, *varied)[1](args[len(wanted) :])

        outs = tuple(compress(self.ins, wanted))
        return dataclasses.replace(
            self, lowering=pullback, ins=self.ins + self.outs, outs=outs, wanted=wanted
        )

    def kernel(self, groups: Sequence[int], *args: jax.Array) -> Arrays:
        if self.wanted is None:
            return self.op.forward(self.op.options, tuple(groups), *args)
        lengths = merge(self.wanted, groups, [None] * len(self.wanted))
        return self.op.backward(self.op.options, tuple(lengths), *args)
