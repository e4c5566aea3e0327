"""`accelerate` for functions that change Flax NNX modules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flax import nnx

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite.api import Parameters, Result, Rewriter, wrapped

TAG = "jax_ops.accelerate"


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

    def pure(tree: Any) -> Any:
        args, kwargs = nnx.from_tree(tree, ctxtag=TAG, is_inner=True)
        results = function(*args, **kwargs)
        return nnx.to_tree(((args, kwargs), results), ctxtag=TAG)

    def planner(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        with nnx.update_context(TAG):
            tree, plan = rewriter.run(pure, [nnx.to_tree((args, kwargs), ctxtag=TAG)], {})
            return nnx.from_tree(tree, ctxtag=TAG, is_inner=False)[1], plan

    return wrapped(function, planner)
