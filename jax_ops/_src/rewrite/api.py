"""The public `accelerate` and `explain`."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import merge
from jax_ops._src.rewrite import interpreter, report
from jax_ops._src.rewrite.plan import Plan
from jax_ops._src.rewrite.rule import Rule
from jax_ops._src.rewrite.rules import RULES

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


class _Leaves:
    """A pytree as its arrays, and all the rest."""

    def __init__(self, tree: Any) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree)
        self.mask = tuple(map(_is_array, self.leaves))
        self.arrays = list(compress(self.leaves, self.mask))

    def rebuilt(self, arrays: Iterable[Any]) -> Any:
        return jax.tree.unflatten(self.structure, merge(self.mask, arrays, self.leaves))


def _has_changed(tree: Any, arrays: Sequence[Any]) -> bool:
    try:
        return list(map(id, _Leaves(tree).arrays)) != list(map(id, arrays))
    except ValueError:  # Equinox's `State` refuses to be read once it has given a new one.
        return False


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """The options of `accelerate`, and what it does with a call."""

    rules: Mapping[str, Rule]
    implementation: Implementation
    dry: bool = False  # The results are not used, so no change to an argument can be missed.

    @classmethod
    def of(cls, function: Any, skip: str | Iterable[str], implementation: Any) -> "Rewriter":
        _check_function(function)
        if not isinstance(skip, Iterable):
            raise TypeError(f"skip must be a rule's name or several, got {skip!r}")
        names = [skip] if isinstance(skip, str) else skip
        skipped = {checks.choice("skip", name, tuple(RULES)) for name in names}
        rules = {name: rule for name, rule in RULES.items() if name not in skipped}
        return cls(rules, checks.implementation(implementation))

    def run(
        self, function: Callable[..., Any], args: Sequence, kwargs: Mapping
    ) -> tuple[Any, Plan]:
        given, results = _Leaves((args, kwargs)), []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            copy = given.rebuilt(arrays)
            before = _Leaves(copy).arrays
            results.append(_Leaves(function(*copy[0], **copy[1])))
            if not self.dry and _has_changed(copy, before):
                raise TypeError(
                    "function changes the arrays in its arguments, and that change would be lost. "
                    "Return the new ones, or for Flax NNX modules use jax_ops.nnx.accelerate."
                )
            return results[0].arrays

        arrays = [jnp.asarray(a) if isinstance(a, np.ndarray) else a for a in given.arrays]
        plan = Plan(jax.make_jaxpr(flat)(*arrays), self.rules)
        if plan.holds_gradient:
            warnings.warn(
                "accelerate was given a function that holds a gradient, in which its rules find "
                "little. It belongs inside the derivative: jax.grad(accelerate(loss)).",
                stacklevel=3,
            )
        return results[0].rebuilt(interpreter.run(plan, self.implementation, *arrays)), plan


# For each result of `accelerate`, a function of the same arguments that also gives the plan.
_PLANNERS: weakref.WeakKeyDictionary[Callable, Callable] = weakref.WeakKeyDictionary()


def wrapped(function: Callable[..., Any], planner: Callable[..., tuple[Any, Plan]]) -> Any:
    """`planner` without its plan, under the name of `function`."""

    @functools.wraps(function, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return planner(args, kwargs)[0]

    _PLANNERS[accelerated] = planner
    return accelerated


def _check_function(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")


def accelerate(
    function: Callable[Parameters, Result],
    *,
    skip: str | Iterable[str] = (),
    implementation: Implementation = None,
) -> Callable[Parameters, Result]:
    """`function`, with this library's ops in the place of the work that they do.

    It finds convolutions, norms, pools, resizes and softmax losses by their arithmetic, in any
    framework. Results and gradients are the function's own, up to rounding. It goes inside the
    derivative and inside `jit`, as in `jax.jit(jax.grad(accelerate(loss)))`.

    Args:
      function: One that `jax.jit` can trace. Its arguments and results are any pytrees, and a leaf
        that is not an array is static.
      skip: The rules to leave out: `"conv"`, `"norm"`, `"pool"`, `"resize"`, `"resize_conv"`,
        `"softmax"`, `"cross_entropy"`, `"linear_cross_entropy"` or `"resized_cross_entropy"`.
      implementation: That of every op that it calls.

    Example:
      >>> import jax, jax.numpy as jnp, jax_ops
      >>> def block(x):
      ...     return jax.nn.relu((x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5))
      >>> print(jax_ops.accelerate(block)(jnp.array([[2.0, 4], [8, 0]])).round(3))
      [[0. 1.]
       [1. 0.]]
    """
    rewriter = Rewriter.of(function, skip, implementation)
    return wrapped(function, functools.partial(rewriter.run, function))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> report.Explanation:
    """What `accelerate` replaces in this call, and what it leaves and why. Nothing is computed.

    Args:
      function: With or without `accelerate`. With it, its `skip` counts.
      *args: The call's. A `jax.ShapeDtypeStruct` may stand for an array.
      **kwargs: The same.

    Returns:
      A sequence of named tuples `(rule, source, call, reason)`, which prints as a table.

    Example:
      >>> import jax, optax
      >>> from jax_ops.diagnostics import explain
      >>> logits = jax.ShapeDtypeStruct((8, 10), "float32")
      >>> labels = jax.ShapeDtypeStruct((8,), "int32")
      >>> explain(optax.softmax_cross_entropy_with_integer_labels, logits, labels)[0].rule
      'cross_entropy'
    """
    _check_function(function)
    known = (planner for accelerated, planner in _PLANNERS.items() if accelerated is function)
    planner = next(known, None) or functools.partial(Rewriter(RULES, None, dry=True).run, function)
    given, plans = _Leaves((args, kwargs)), []
    jax.eval_shape(lambda *arrays: plans.append(planner(*given.rebuilt(arrays))[1]), *given.arrays)
    return report.Explanation(
        report.Entry(verdict.rule, report.source(steps), verdict.call, verdict.reason)
        for steps, verdict in plans[0].report()
    )
