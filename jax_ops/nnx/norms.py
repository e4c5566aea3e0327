"""Norm layers for Flax NNX."""

import functools
from typing import Any

import jax
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.layers import forwards_to, shows_signature
from jax_ops._src.norm import layers


def _stands_in(flax_class: type) -> Any:
    """An `__init__` that takes the arguments of Flax's, and those of the activation."""

    @forwards_to(flax_class)
    def __init__(
        self: Any,
        *args: Any,
        activation: str = "linear",
        alpha: float | None = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> None:
        flax_class.__init__(self, *args, **options)  # type: ignore[misc]
        self.activation, self.alpha, self.implementation = activation, alpha, implementation
        self.use_fast_variance = False  # A large mean would cancel it, where Flax's code runs.
        layers.check(self)

    return __init__


def _promoted(layer: Any, x: jax.Array, *state: jax.Array) -> tuple[Any, dict[str, Any]]:
    """The dtype of Flax's result, and the parameters. They are not rounded to that dtype."""
    variables = {"scale": layer.scale, "bias": layer.bias}
    own = {name: variable[...] for name, variable in variables.items() if variable is not None}
    promoted = layer.promote_dtype((x, *state, *own.values()), dtype=layer.dtype)
    return layer.dtype or checks.common_dtype(*promoted), own


@shows_signature
class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on `jax_ops.batch_norm`, with the same arguments, state and results.

    It also takes that op's `activation` and `alpha`, and its call takes a `residual`. What the op
    cannot express, such as a mask, goes to Flax's own code, or under `implementation="cuda"` is an
    error.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_ops.nnx import BatchNorm
      >>> layer = BatchNorm(1, activation="relu", rngs=nnx.Rngs(0))
      >>> print(layer(jnp.array([[2.0], [8]])).round(3).ravel())
      [0. 1.]
    """

    __init__ = _stands_in(nnx.BatchNorm)

    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike,
        residual: ArrayLike | None = None,
        *,
        use_running_average: bool | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        x = checks.array("x", x)
        residual, frozen = layers.second_argument(residual, use_running_average)
        frozen = self.use_running_average if frozen is None else frozen
        reason = "a use_running_average of None" if frozen is None else None  # Flax refuses it.
        if reason := reason or layers.obstacle(self, x, None if frozen else mask):
            theirs = functools.partial(super().__call__, x, frozen, mask=mask)
            return layers.on_flax(self, reason, theirs, residual)
        old = self.mean[...], self.var[...]
        dtype, own = _promoted(self, x, *old)
        own |= {"statistics": old} if frozen else {"axis_name": self.axis_name}
        y, new = layers.over_batch(self, x, dtype, residual, **own)
        if not frozen:
            self.mean[...] = lax.stop_gradient(layers.running(self, old[0], new.mean))
            self.var[...] = lax.stop_gradient(layers.running(self, old[1], new.variance))
        return y


def _over_groups(layer: Any, theirs: Any, groups: int, x: Any, residual: Any, mask: Any) -> Any:
    x = checks.array("x", x)
    if reason := layers.obstacle(layer, x, mask):
        return layers.on_flax(layer, reason, functools.partial(theirs, x, mask=mask), residual)
    dtype, own = _promoted(layer, x)
    return layers.over_groups(layer, x, dtype, residual, groups=groups, **own)


@shows_signature
class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on `jax_ops.group_norm`. See `BatchNorm`."""

    __init__ = _stands_in(nnx.GroupNorm)

    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        return _over_groups(self, super().__call__, self.num_groups, x, residual, mask)


@shows_signature
class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm` on `jax_ops.group_norm`. See `BatchNorm`."""

    __init__ = _stands_in(nnx.InstanceNorm)

    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        return _over_groups(self, super().__call__, self.num_features, x, residual, mask)
