"""`accelerate` for functions that change Flax NNX modules."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite import trees
from jax_ops._src.rewrite.api import Parameters, Result, Rewriter, wrapped

TAG = "jax_ops.accelerate"


def _is_module(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _holds_modules(value: Any) -> bool:
    return any(_is_module(leaf) for leaf in jax.tree.leaves(value, _is_module))


def _contents(module: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(nnx.split(module))


def _has_changed(module: Any, before: tuple[list[Any], Any]) -> bool:
    leaves, structure = _contents(module)
    return structure != before[1] or any(map(operator.is_not, leaves, before[0]))


def accelerate(
    function: Callable[Parameters, Result],
    *,
    skip: str | Iterable[str] = (),
    implementation: Implementation = None,
) -> Callable[Parameters, Result]:
    """`jax_ops.accelerate`, which also updates the state of the modules among its arguments.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import jax_ops.nnx
      >>> layer = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
      >>> y = jax_ops.nnx.accelerate(lambda layer, x: layer(x))(layer, jnp.array([[2.0], [6]]))
      >>> print(layer.mean[...])
      [2.]
    """
    rewriter = Rewriter.of(function, skip, implementation)

    # A module's method changes its module, which therefore has to be an argument.
    callee = (function.__func__, function.__self__) if inspect.ismethod(function) else (function,)

    def planner(callee: tuple, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        given = *callee, *args, *kwargs.values()
        modules, put = trees.take([value for value in given if _holds_modules(value)], _is_module)

        def pure(state: Any) -> Any:
            copies = nnx.from_tree(state, ctxtag=TAG, is_inner=True)
            before, rebuilt = [_contents(copy) for copy in copies], iter(put(copies))
            first, *others = (next(rebuilt) if _holds_modules(v) else v for v in given)
            count = len(others) - len(kwargs)
            results = first(*others[:count], **dict(zip(kwargs, others[count:], strict=True)))
            # One that is as it was may belong to an outer trace, where NNX allows no update.
            changed = [c for c, old in zip(copies, before, strict=True) if _has_changed(c, old)]
            made, with_made = trees.take(results, lambda r: _is_module(r) or trees.is_tracer(r))
            return nnx.to_tree((changed, made), ctxtag=TAG), with_made

        with nnx.update_context(TAG):
            (state, with_made), plan = rewriter.run(pure, [nnx.to_tree(modules, ctxtag=TAG)], {})
            return with_made(nnx.from_tree(state, ctxtag=TAG, is_inner=False)[1]), plan

    return wrapped(function, jax.tree_util.Partial(planner, callee))
