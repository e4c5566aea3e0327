"""Each activation as a function of its own."""

from collections.abc import Callable
from typing import Protocol

import jax
from jax.typing import ArrayLike

from jax_ops._src.activations.api import activation
from jax_ops._src.activations.formulas import ALPHAS
from jax_ops._src.core.dispatch import Implementation


class Function(Protocol):
    def __call__(self, x: ArrayLike, *, implementation: Implementation = None) -> jax.Array: ...


class FunctionWithAlpha(Protocol):
    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, implementation: Implementation = None
    ) -> jax.Array: ...


def _function(name: str, formula: str) -> Function:
    def function(x: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
        return activation(x, name, implementation=implementation)

    _publish(function, name, formula)
    return function


def _with_alpha(name: str, formula: str) -> FunctionWithAlpha:
    def function(
        x: ArrayLike, *, alpha: float | None = None, implementation: Implementation = None
    ) -> jax.Array:
        return activation(x, name, alpha=alpha, implementation=implementation)

    _publish(function, name, f"{formula}, where `alpha` is {ALPHAS[name]:g} by default")
    return function


def _publish(function: Callable[..., jax.Array], name: str, formula: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "jax_ops.activations"  # Where pickle finds it in any release.
    function.__doc__ = f"{formula}. See `jax_ops.activation`."


linear = _function("linear", "`x`")
logistic = sigmoid = _function("logistic", "`1 / (1 + exp(-x))`")
loggy = _function("loggy", "`2 * logistic(x) - 1`")
tanh = _function("tanh", "`tanh(x)`")
relu = _function("relu", "`max(x, 0)`, with slope 0 at the kink")
relu6 = _function("relu6", "`clip(x, 0, 6)`, with slope 0 at the kinks")
hardtan = _function("hardtan", "`clip(x, -1, 1)`, with slope 0 at the kinks")
leaky = revleaky = _with_alpha("leaky", "`x` if `x > 0`, else `alpha * x`")
relie = _function("relie", "`x` if `x > 0`, else `0.01 * x`")
ramp = _function("ramp", "`1.1 * x` if `x > 0`, else `0.1 * x`")
lhtan = _function("lhtan", "`x` on (0, 1), continued with slope 0.001 on both sides")
plse = _function("plse", "`x / 8 + 0.5` on [-4, 4], continued with slope 0.01 on both sides")
stair = _function("stair", "`floor(x / 2)`, plus `x - floor(x)` where `floor(x)` is odd")
elu = _with_alpha("elu", "`x` if `x >= 0`, else `alpha * expm1(x)`")
selu = _function("selu", "`1.0507 * (x if x >= 0 else 1.6732 * expm1(x))`")
gelu = _function("gelu", "`0.5 * x * (1 + tanh(0.797885 * x + 0.035677 * x**3))`")
swish = silu = _function("swish", "`x * logistic(x)`")
mish = _function("mish", "`x * tanh(softplus(x))`")
hard_mish = _function("hard_mish", "`x * clip(x / 2 + 1, 0, 1)`, with slope 0 at -2")
hard_swish = _function("hard_swish", "`x * clip(x / 6 + 0.5, 0, 1)`, with slope 0 at -3 and 1 at 3")
gelu_exact = _function("gelu_exact", "`0.5 * x * erfc(-x / sqrt(2))`")
maximum = _function("maximum", "`max(x, 0)`, with the slope 1/2 that `jnp.maximum` has at the kink")
leaky_relu = _with_alpha("leaky_relu", "As in `jax.nn`, `x` if `x >= 0`, else `alpha * x`")
