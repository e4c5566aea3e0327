"""What the NNX and Linen norm layers share. This module does not import Flax."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.activations.api import activation, check_formula
from jax_ops._src.core import checks, windows
from jax_ops._src.norm.api import Statistics, batch_norm, group_norm


def check(layer: Any) -> None:
    check_formula(layer.activation, layer.alpha, "activation")
    checks.implementation(layer.implementation)


def second_argument(residual: Any, use_running_average: bool | None) -> tuple[Any, bool | None]:
    """Flax's own batch norm takes `use_running_average` in the place that a residual has here."""
    return (None, residual) if isinstance(residual, bool) else (residual, use_running_average)


def _axes(x: jax.Array, axes: int | Iterable[int]) -> list[int]:
    return sorted({a + x.ndim * (a < 0) for a in (axes if isinstance(axes, Iterable) else [axes])})


def obstacle(layer: Any, x: jax.Array, mask: Any) -> str | None:
    """What the ops cannot express of this call, if anything."""
    is_batch_norm, last = hasattr(layer, "momentum"), [x.ndim - 1]
    features = _axes(x, layer.axis if is_batch_norm else getattr(layer, "feature_axes", -1))
    reduced = getattr(layer, "reduction_axes", None)
    dtype = x.dtype if layer.dtype is None else jnp.dtype(layer.dtype)
    found = {
        "a mask": mask is not None,
        f"an input of shape {x.shape}": not 2 <= x.ndim <= windows.MAX_RANK + 2,
        "other axes": features not in ([1], last)
        or (reduced is not None and _axes(x, reduced) != list(range(1, x.ndim))),
        "complex numbers": jnp.iscomplexobj(x) or dtype.kind == "c",
        "axis_name": layer.axis_name is not None and not is_batch_norm,
        "axis_index_groups": layer.axis_index_groups is not None,
        "force_float32_reductions=False": not getattr(layer, "force_float32_reductions", True),
        "an epsilon that is an array": isinstance(layer.epsilon, jax.Array),
    }
    return next((name for name, present in found.items() if present), None)


def on_flax(layer: Any, reason: str, norm: Callable[[], jax.Array], residual: Any) -> jax.Array:
    """The result of Flax's own layer, with the residual and the activation."""
    if checks.implementation(layer.implementation) == "cuda":
        raise ValueError(
            f'{type(layer).__name__} with implementation="cuda" has no kernel for {reason}. With '
            "implementation=None it runs on Flax's own code."
        )
    y = norm()
    y = y if residual is None else (y + residual).astype(y.dtype)
    if check_formula(layer.activation, layer.alpha, "activation")[0] == "linear":
        return y
    return activation(y, layer.activation, alpha=layer.alpha, implementation="xla")


def channel_axis(layer: Any, x: jax.Array) -> int:
    """For a call that has no obstacle."""
    axes = getattr(layer, "axis", getattr(layer, "feature_axes", -1))
    return -1 if _axes(x, axes) == [x.ndim - 1] else 1


def _arguments(layer: Any, x: jax.Array, dtype: Any, residual: Any) -> dict[str, Any]:
    return {
        "x": x.astype(checks.common_dtype(x, dtype)),  # It is rounded to `dtype` only at the end.
        "activation": layer.activation,
        "alpha": layer.alpha,
        "residual": residual,
        "epsilon": layer.epsilon,
        "channel_axis": channel_axis(layer, x),
        "implementation": layer.implementation,
    }


def over_batch(
    layer: Any, x: jax.Array, dtype: Any, residual: Any, **others: Any
) -> tuple[jax.Array, Statistics]:
    y, statistics = batch_norm(**_arguments(layer, x, dtype, residual), **others)
    return y.astype(dtype), statistics


def over_groups(layer: Any, x: jax.Array, dtype: Any, residual: Any, **others: Any) -> jax.Array:
    return group_norm(**_arguments(layer, x, dtype, residual), **others).astype(dtype)


def running(layer: Any, old: jax.Array, new: jax.Array) -> jax.Array:
    return layer.momentum * old + (1 - layer.momentum) * new
