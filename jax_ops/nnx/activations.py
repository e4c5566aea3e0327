"""The activation layer for Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.activations.api import check_formula, check_name, scale_bias_activation
from jax_ops._src.core import checks, layers
from jax_ops._src.core.dispatch import Implementation


@layers.shows_signature
class ScaleBiasActivation(nnx.Module):
    """`jax_ops.scale_bias_activation` as a layer, with the parameters `scale` and `bias`.

    Args:
      in_features: The length of the input's last axis.
      activation: A name that `jax_ops.activation` takes.
      alpha: As in `jax_ops.activation`.
      dtype: The dtype of the result. By default, the promotion of the input and the parameters.
      param_dtype: The dtype of the parameters.
      scale_init: The initialiser of `scale`. By default ones.
      bias_init: The initialiser of `bias`. By default zeros.
      implementation: As for `jax_ops.scale_bias_activation`.
      rngs: The source of the random keys.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jax_ops.nnx import ScaleBiasActivation
      >>> print(ScaleBiasActivation(2, "relu", rngs=nnx.Rngs(0))(jnp.array([-1.0, 2])))
      [0. 2.]
    """

    def __init__(
        self,
        in_features: int,
        activation: str,
        *,
        alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, 1)
        check_formula(activation, alpha, "activation")
        self.activation = check_name(activation, "activation")
        self.alpha = alpha
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.implementation = implementation
        self.scale = nnx.Param(scale_init(rngs.params(), (in_features,), param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (in_features,), param_dtype))

    def __call__(self, x: ArrayLike) -> jax.Array:
        scale, bias = self.scale[...], self.bias[...]
        x = layers.prepare(x, self.in_features, self.dtype, scale, bias)
        return scale_bias_activation(
            x, scale, bias, self.activation, alpha=self.alpha, implementation=self.implementation
        )
