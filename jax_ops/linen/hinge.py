"""Hinge layers for Flax Linen."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks, layers
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import Padding, Sizes
from jax_ops._src.hinge.parameters import (
    Shapes,
    layer_medians,
    layer_splits,
    lecun_normal,
    standard_normal,
    uniform_thresholds,
)
from jax_ops.hinge import hinge_conv, hinge_forest


class _HingeLayer(nn.Module, kw_only=True):
    kind: str = "tree"
    extra: Sequence[int] = ()
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    thresholds_init: nn.initializers.Initializer = uniform_thresholds
    weights_init: nn.initializers.Initializer = standard_normal
    ordinals: str = "random"
    deterministic: bool | None = None
    implementation: Implementation = None

    def _arguments(
        self,
        x: ArrayLike,
        features: int,
        depth: int,
        window: Sequence[int] | None = None,
        groups: int = 1,
        mix: tuple[int, nn.initializers.Initializer] | None = None,
    ) -> tuple[tuple[jax.Array, ...], dict[str, Any]]:
        in_features = layers.features_of(x)
        shapes = Shapes.of(
            in_features, features, depth, self.kind, self.extra, window, groups, layers.LINEN
        )
        ordinals = self.variable(
            "constants", "ordinals", lambda: shapes.ordinals(self.make_rng("params"), self.ordinals)
        )
        thresholds = self.param(
            "thresholds",
            lambda key: shapes.first_thresholds(
                key, ordinals.value, self.param_dtype, self.thresholds_init
            ),
        )
        weights = self.param("weights", self.weights_init, shapes.weights, self.param_dtype)
        mixing = {}
        if mix is not None:
            shape = features, checks.integer("mix_features", mix[0], 1)
            mixing["mix"] = self.param("mix", mix[1], shape, self.param_dtype)
        x = layers.prepare(x, in_features, self.dtype, thresholds, weights, *mixing.values())
        return (x, thresholds, ordinals.value, weights), {
            "kind": self.kind,
            "deterministic": self.deterministic,
            "implementation": self.implementation,
            **mixing,
        }


class HingeForest(_HingeLayer):
    """`jax_ops.hinge_forest` as a layer, with the arguments of `jax_ops.nnx.HingeForest`.

    `thresholds`, `weights` and any `mix` are in the collection `"params"`, and `ordinals` in
    `"constants"`. Pass both to `apply`.

    Example:
      >>> import jax
      >>> from jax_ops.linen import HingeForest
      >>> layer, x = HingeForest(20, depth=5), jax.numpy.ones((8, 64))
      >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
      (8, 20)
    """

    features: int
    depth: int
    mix_features: int | None = None
    mix_init: nn.initializers.Initializer = lecun_normal

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        mix = None if self.mix_features is None else (self.mix_features, self.mix_init)
        arrays, options = self._arguments(x, self.features, self.depth, mix=mix)
        return hinge_forest(*arrays, **options)

    def init_medians(self, x: ArrayLike) -> None:
        """Sets `thresholds` to `jax_ops.hinge.median_thresholds` of the inputs `x`.

        Call it as `layer.init(key, x, method="init_medians")`, or in a parent module under
        `if self.is_initializing()`.
        """
        x, thresholds = self._start(x)
        ordinals: jax.Array = self.get_variable("constants", "ordinals")
        self.put_variable("params", "thresholds", layer_medians(x, thresholds, ordinals, self.kind))

    def init_greedy(self, x: ArrayLike, labels: ArrayLike) -> None:
        """Sets `thresholds` and `ordinals` to `jax_ops.hinge.greedy_splits`. Trees only.

        It is called as `init_medians` is, and takes its key from the stream `"params"`.

        Args:
          x: Inputs of the layer.
          labels: Integer classes or floating targets, in the shape of `x` without its last axis.
        """
        x, thresholds = self._start(x)
        key = self.make_rng("params")
        thresholds, ordinals = layer_splits(key, x, labels, thresholds, self.kind)
        self.put_variable("params", "thresholds", thresholds)
        self.put_variable("constants", "ordinals", ordinals)

    def _start(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The input as the trees see it, and their thresholds."""
        x = checks.array("x", x)
        # Only a call makes the variables, and one without examples costs nothing.
        dtype = self(jnp.zeros((0, layers.features_of(x)), x.dtype)).dtype
        return x.astype(dtype), self.get_variable("params", "thresholds")


class HingeConv(_HingeLayer):
    """`jax_ops.hinge_conv` as a layer, with the arguments of `jax_ops.nnx.HingeConv`.

    Its variables are those of `HingeForest` without a mix.
    """

    features: int
    kernel_size: Sizes
    depth: int
    strides: Sizes = 1
    padding: Padding = "SAME"
    kernel_dilation: Sizes = 1
    feature_group_count: int = 1

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        window = layers.check_window(self)
        (x, thresholds, ordinals, weights), options = self._arguments(
            x, self.features, self.depth, window, self.feature_group_count
        )

        def function(x: jax.Array) -> jax.Array:
            sliding = layers.window_options(self, x)
            return hinge_conv(x, thresholds, ordinals, weights, window, **sliding, **options)

        return layers.over_batch_axes(function, x, self.kernel_size)
