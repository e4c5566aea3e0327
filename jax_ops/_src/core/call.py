"""A call: an op under a list of transformations, from which its axes and its reference follow."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Literal, NamedTuple

import jax
from jax import lax

from jax_ops._src.core import sharding
from jax_ops._src.core.op import Arrays, Axes, Mask, Op, merge, restrict

Function = Callable[..., Arrays]
Kind = Literal["vmap", "tangent", "pullback"]


class Step(NamedTuple):
    """A transformation of the operands that `mask` marks.

    A tangent takes the residuals and those operands' tangents. A pullback takes the residuals and
    the cotangents of the results that `read` marks. `vmap` puts its axis in front.
    """

    kind: Kind
    mask: Mask
    read: Mask


def with_axis(args: Arrays, mapped: Sequence[bool], needed: Sequence[bool]) -> list[jax.Array]:
    """Copies the arrays that need it along the leading axis of the `mapped` ones."""
    size = next(compress(args, mapped)).shape[:1]
    triples = zip(args, mapped, needed, strict=True)
    return [lax.broadcast(array, size) if n and not m else array for array, m, n in triples]


def _mapped(function: Function, mapped: Sequence[bool], args: Arrays) -> Arrays:
    try:
        return jax.vmap(function, tuple(0 if m else None for m in mapped))(*args)
    except NotImplementedError:  # On a mesh, `lax` maps some gradients only over both operands.
        return jax.vmap(function)(*with_axis(args, mapped, [True] * len(args)))


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """
    Attributes:
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.
      saves: Whether the op makes its `Residuals`, and its derivatives start from them.
      steps: The innermost comes first.
    """

    op: Op
    implementation: str | None
    saves: bool = False
    steps: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        return "_".join([self.op.name, *(step.kind for step in self.derivatives)])

    def then(self, kind: Kind, mask: Sequence[bool], read: Mask = ()) -> "Call":
        step = Step(kind, tuple(mask), read or (True,) * self.differentiable)
        return dataclasses.replace(self, steps=(*self.steps, step))

    @property
    def parent(self) -> "Call":
        return dataclasses.replace(self, steps=self.steps[:-1])

    @property
    def derivatives(self) -> list[Step]:
        return [step for step in self.steps if step.kind != "vmap"]

    @property
    def is_backward(self) -> bool:
        """Whether it is the op's backward pass, which may have a kernel."""
        return [step.kind for step in self.derivatives] == ["pullback"]

    @property
    def has_kernel(self) -> bool:
        if not self.derivatives:
            return self.op.forward is not None
        return self.is_backward and self.op.backward is not None

    @property
    def vmap_axes(self) -> Axes:
        """Outermost first. They lead in the arrays that have them."""
        return tuple(f"vmap{i}" for i, step in enumerate(self.steps) if step.kind == "vmap")[::-1]

    @property
    def independent(self) -> Axes:
        return self.vmap_axes + self.op.independent

    @property
    def differentiable(self) -> int:
        """How many of the first results have a gradient."""
        return len(self.outs) if self.derivatives else len(self.op.outs) - self.op.auxiliary

    @property
    def kept(self) -> Mask:
        """Which of its operands and results are the residuals of a derivative of this call."""
        if self.saves and self.op.residuals and not self.derivatives:
            return self.op.residuals.kept + (True,) * len(self.op.residuals.extra)
        return (True,) * len(self.ins) + (False,) * len(self.outs)

    @property
    def ins(self) -> tuple[Axes, ...]:
        return self._axes[0]

    @property
    def outs(self) -> tuple[Axes, ...]:
        return self._axes[1]

    @functools.cached_property
    def _axes(self) -> tuple[tuple[Axes, ...], tuple[Axes, ...]]:
        if not self.steps:
            extra = self.op.residuals.extra if self.saves and self.op.residuals else ()
            return self.op.ins, self.op.outs + extra
        parent, (kind, mask, read) = self.parent, self.steps[-1]
        if kind == "vmap":
            axis = self.vmap_axes[:1]
            ins = tuple(axis * m + axes for m, axes in zip(mask, parent.ins, strict=True))
            return ins, tuple(axis + axes for axes in parent.outs)
        residuals = tuple(compress(parent.ins + parent.outs, parent.kept))
        varied, results = tuple(compress(parent.ins, mask)), tuple(compress(parent.outs, read))
        return (residuals + varied, results) if kind == "tangent" else (residuals + results, varied)

    def reference(self, *args: jax.Array) -> Arrays:
        def plain(*operands: jax.Array) -> Arrays:
            return sharding.vary_like(self.op.reference(self.op.options, *operands), operands)

        return self.transformed(plain, *args)

    def transformed(self, function: Function, *args: jax.Array) -> Arrays:
        """The call's results, from a `function` that gives the op's."""
        if not self.steps:
            return tuple(function(*args)[: len(self.outs)])
        parent, (kind, mask, read) = self.parent, self.steps[-1]
        inner = functools.partial(parent.transformed, function)
        if kind == "vmap":
            return _mapped(inner, mask, args)
        if not all(parent.kept[: len(mask)]):
            return parent._from_residuals(self.steps[-1], *args)
        some, at = restrict(lambda *a: list(compress(inner(*a), read)), args[: len(mask)], mask)
        given = args[sum(parent.kept) :]
        return jax.jvp(some, at, given)[1] if kind == "tangent" else jax.vjp(some, *at)[1](given)

    def _from_residuals(self, step: Step, *args: jax.Array) -> Arrays:
        """A first derivative of a call that has not kept all operands."""
        residuals, options, count = self.op.residuals, self.op.options, sum(self.kept)
        assert residuals and residuals.tangent and residuals.pullback
        if not self.steps:
            if step.kind == "tangent":
                found = residuals.tangent(options, *args[:count], *merge(step.mask, args[count:]))
            else:
                gradients = residuals.pullback(
                    options, *args[:count], *merge(step.read, args[count:])
                )
                found = list(compress(gradients, step.mask))
            return sharding.vary_like(found, args)
        ins, outs = (
            [self.vmap_axes[0] in axes for axes in side] for side in self.then(*step)._axes
        )
        inner = functools.partial(self.parent._from_residuals, step)
        found = _mapped(inner, ins, args)
        return tuple(array if m else array.sum(0) for array, m in zip(found, outs, strict=True))

    def kernel(self, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
        if not self.is_backward:
            assert self.op.forward is not None
            return self.op.forward(self.op.options, tuple(vmap_sizes), *args)
        assert self.op.backward is not None
        ((_, wanted, read),) = self.derivatives
        count, lengths = len(args) - sum(read), tuple(merge(wanted, vmap_sizes))
        return self.op.backward(self.op.options, lengths, *args[:count], *merge(read, args[count:]))
