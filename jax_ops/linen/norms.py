"""Norm layers for Flax Linen."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import canonicalize_dtype
from jax.typing import ArrayLike

from jax_ops._src.core import checks
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.norm import layers


def _features(layer: Any, x: jax.Array) -> int:
    return x.shape[layers.channel_axis(layer, x)]


def _parameters(layer: Any, x: jax.Array) -> tuple[Any, dict[str, Any]]:
    """The dtype of Flax's result, and the parameters, made in the order in which Flax does."""
    shape = (_features(layer, x),)
    own = {
        name: layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        for name in ("scale", "bias")
        if getattr(layer, f"use_{name}")
    }
    return canonicalize_dtype(x, *own.values(), dtype=layer.dtype), own


class _TwoPasses:
    """Where Flax's own code runs, a large mean would cancel its fast variance."""

    def __post_init__(self) -> None:
        self.use_fast_variance = False
        super().__post_init__()  # type: ignore[misc]


class BatchNorm(_TwoPasses, nn.BatchNorm):
    """`flax.linen.BatchNorm` on `jax_ops.batch_norm`, like `jax_ops.nnx.BatchNorm`."""

    activation: str = "linear"
    alpha: float | None = None
    implementation: Implementation = None

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike,
        residual: ArrayLike | None = None,
        *,
        use_running_average: bool | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        x = checks.array("x", x)
        residual, asked = layers.second_argument(residual, use_running_average)
        frozen = nn.merge_param("use_running_average", self.use_running_average, asked)
        if reason := layers.obstacle(self, x, None if frozen else mask):
            theirs = functools.partial(super().__call__, x, asked, mask=mask)
            return layers.on_flax(self, reason, theirs, residual)
        shape = (_features(self, x),)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        variance = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        dtype, own = _parameters(self, x)
        if frozen:
            own["statistics"] = mean.value, variance.value
        elif not self.is_initializing():  # Flax initialises outside the mapped axis.
            own["axis_name"] = self.axis_name
        y, new = layers.over_batch(self, x, dtype, residual, **own)
        if not (frozen or self.is_initializing()):
            mean.value = layers.running(self, mean.value, new.mean)
            variance.value = layers.running(self, variance.value, new.variance)
        return y


class GroupNorm(_TwoPasses, nn.GroupNorm):
    """`flax.linen.GroupNorm` on `jax_ops.group_norm`, like `jax_ops.nnx.GroupNorm`."""

    activation: str = "linear"
    alpha: float | None = None
    implementation: Implementation = None

    @nn.compact
    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        x = checks.array("x", x)
        theirs = functools.partial(super().__call__, x, mask=mask)
        if reason := layers.obstacle(self, x, mask):
            return layers.on_flax(self, reason, theirs, residual)
        channels, count = x.shape[-1], self.group_size or self.num_groups or 0
        if (self.num_groups is None) == (self.group_size is None) or count < 1 or channels % count:
            return theirs()  # It refuses these, in the words that Flax's users know.
        dtype, own = _parameters(self, x)
        groups = self.num_groups or channels // count
        return layers.over_groups(self, x, dtype, residual, groups=groups, **own)


class InstanceNorm(_TwoPasses, nn.InstanceNorm):
    """`flax.linen.InstanceNorm` on `jax_ops.group_norm`, like `jax_ops.nnx.InstanceNorm`."""

    activation: str = "linear"
    alpha: float | None = None
    implementation: Implementation = None

    @nn.compact
    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        x = checks.array("x", x)
        if reason := layers.obstacle(self, x, mask):
            theirs = functools.partial(super().__call__, x, mask=mask)
            return layers.on_flax(self, reason, theirs, residual)
        dtype, own = _parameters(self, x)
        return layers.over_groups(self, x, dtype, residual, groups=_features(self, x), **own)
