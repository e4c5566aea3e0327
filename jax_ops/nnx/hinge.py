"""Hinge layers for Flax NNX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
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


class Ordinals(nnx.Variable):
    """The feature that each node tests: saved with the model, and never trained."""


class _HingeLayer(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int,
        *,
        kind: str,
        extra: Sequence[int],
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        thresholds_init: nnx.Initializer,
        weights_init: nnx.Initializer,
        ordinals: str,
        deterministic: bool | None,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        shapes = Shapes.of(in_features, out_features, depth, kind, extra, *self._window())
        key, tested = rngs.params(), shapes.ordinals(rngs.params(), ordinals)
        self.thresholds = nnx.Param(
            shapes.first_thresholds(key, tested, param_dtype, thresholds_init)
        )
        self.ordinals = Ordinals(tested)
        self.weights = nnx.Param(weights_init(rngs.params(), shapes.weights, param_dtype))
        self.in_features = in_features
        self.out_features = out_features
        self.depth = depth
        self.kind = kind
        self.dtype = dtype
        self.param_dtype = param_dtype
        # `train()` and `eval()` would overwrite an attribute that is called `deterministic`.
        self.deterministic_gradients = deterministic
        self.implementation = implementation

    def _window(self) -> tuple[Sequence[int] | None, int]:
        return None, 1

    def _arguments(
        self, x: ArrayLike, *others: jax.Array
    ) -> tuple[tuple[jax.Array, ...], dict[str, Any]]:
        thresholds, weights = self.thresholds[...], self.weights[...]
        x = layers.prepare(x, self.in_features, self.dtype, thresholds, weights, *others)
        return (x, thresholds, self.ordinals[...], weights), {
            "kind": self.kind,
            "deterministic": self.deterministic_gradients,
            "implementation": self.implementation,
        }


@layers.shows_signature
class HingeForest(_HingeLayer):
    """`jax_ops.hinge_forest` as a layer: `(..., in_features)` to `(..., out_features, *extra)`.

    Its entries are the parameters `thresholds` and `weights`, and the state `ordinals`.
    `mix_features` adds the parameter `mix`.

    Args:
      in_features: The length of the input's last axis.
      out_features: The number of trees.
      depth: The number of decisions on a path.
      kind: `"tree"` or `"fern"`.
      extra: The shape of the value in a leaf.
      mix_features: If given, so many weighted sums of the trees take their place in the result.
      dtype: The dtype of the result. By default, the promotion of the input and the parameters.
      param_dtype: The dtype of the parameters.
      thresholds_init: The initialiser of `thresholds`. By default they are drawn as in
        `jax_ops.hinge.init`. The values of any other initialiser are taken as they are.
      weights_init: The initialiser of `weights`. By default standard normal.
      mix_init: The initialiser of `mix`. By default LeCun normal, as in `nnx.Linear`.
      ordinals: `"random"` or `"sequential"`.
      deterministic: Whether gradients must be bitwise reproducible. None follows `XLA_FLAGS`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.
      rngs: The source of the random keys.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_ops.nnx import HingeForest
      >>> HingeForest(64, 20, depth=5, extra=(10,), rngs=nnx.Rngs(0))(jnp.ones((8, 64))).shape
      (8, 20, 10)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int,
        *,
        kind: str = "tree",
        extra: Sequence[int] = (),
        mix_features: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        thresholds_init: nnx.Initializer = uniform_thresholds,
        weights_init: nnx.Initializer = standard_normal,
        mix_init: nnx.Initializer = lecun_normal,
        ordinals: str = "random",
        deterministic: bool | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            depth,
            kind=kind,
            extra=extra,
            dtype=dtype,
            param_dtype=param_dtype,
            thresholds_init=thresholds_init,
            weights_init=weights_init,
            ordinals=ordinals,
            deterministic=deterministic,
            implementation=implementation,
            rngs=rngs,
        )
        self.mix_features = mix_features
        if mix_features is not None:
            shape = out_features, checks.integer("mix_features", mix_features, 1)
            self.mix = nnx.Param(mix_init(rngs.params(), shape, param_dtype))

    def __call__(self, x: ArrayLike) -> jax.Array:
        mixing: dict[str, Any] = {} if self.mix_features is None else {"mix": self.mix[...]}
        arrays, options = self._arguments(x, *mixing.values())
        return hinge_forest(*arrays, **options | mixing)

    def init_medians(self, x: ArrayLike) -> None:
        """Sets `thresholds` to `jax_ops.hinge.median_thresholds` of the inputs `x`."""
        (x, thresholds, ordinals, _), _ = self._arguments(x)
        self.thresholds[...] = layer_medians(x, thresholds, ordinals, self.kind)

    def init_greedy(self, x: ArrayLike, labels: ArrayLike, *, rngs: nnx.Rngs) -> None:
        """Sets `thresholds` and `ordinals` to `jax_ops.hinge.greedy_splits`. Trees only.

        Args:
          x: Inputs of the layer.
          labels: Integer classes or floating targets, in the shape of `x` without its last axis.
          rngs: The source of the random key.
        """
        (x, thresholds, _, _), _ = self._arguments(x)
        grown = layer_splits(rngs.params(), x, labels, thresholds, self.kind)
        self.thresholds[...], self.ordinals[...] = grown


@layers.shows_signature
class HingeConv(_HingeLayer):
    """`jax_ops.hinge_conv` as a layer, with channels last and any number of batch axes.

    Its entries, and the arguments that are not listed here, are those of `HingeForest` without
    a mix.

    Args:
      in_features: The channels of the input.
      out_features: The channels of the result.
      kernel_size: The window's size along each of 1 to 3 axes. An int is a 1-D window.
      depth: The number of decisions on a path.
      strides: An int, or one for each axis. So is `kernel_dilation`.
      padding: An int, an int or `(low, high)` pair for each axis, `"SAME"` or `"VALID"`.
      feature_group_count: The number of groups, which divides both channel counts.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        depth: int,
        *,
        kind: str = "tree",
        strides: Sizes = 1,
        padding: Padding = "SAME",
        kernel_dilation: Sizes = 1,
        feature_group_count: int = 1,
        extra: Sequence[int] = (),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        thresholds_init: nnx.Initializer = uniform_thresholds,
        weights_init: nnx.Initializer = standard_normal,
        ordinals: str = "random",
        deterministic: bool | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel_size = kernel_size
        self.strides = strides
        self.padding = padding
        self.kernel_dilation = kernel_dilation
        self.feature_group_count = feature_group_count
        super().__init__(
            in_features,
            out_features,
            depth,
            kind=kind,
            extra=extra,
            dtype=dtype,
            param_dtype=param_dtype,
            thresholds_init=thresholds_init,
            weights_init=weights_init,
            ordinals=ordinals,
            deterministic=deterministic,
            implementation=implementation,
            rngs=rngs,
        )

    def _window(self) -> tuple[Sequence[int] | None, int]:
        return layers.check_window(self), self.feature_group_count

    def __call__(self, x: ArrayLike) -> jax.Array:
        (x, thresholds, ordinals, weights), options = self._arguments(x)
        window = layers.window_of(self.kernel_size)

        def function(x: jax.Array) -> jax.Array:
            sliding = layers.window_options(self, x)
            return hinge_conv(x, thresholds, ordinals, weights, window, **sliding, **options)

        return layers.over_batch_axes(function, x, self.kernel_size)
