"""The static options of the family's ops, and the operands and results of cross entropy."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import checks
from jax_ops._core.tiling import MAX_CLASSES

_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The classes lie along the axes from `start` up to `stop`."""

    start: int
    stop: int
    log: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.start, self.stop))


class Operands(NamedTuple):
    """The arrays of cross entropy. An op takes those that are not None."""

    logits: jax.Array
    labels: jax.Array
    weights: jax.Array | None = None  # One for each row.
    class_weights: jax.Array | None = None
    limit: jax.Array | None = None  # Classes from this one on are masked.
    unmasked: jax.Array | None = None  # For a shard: each row's unmasked classes in all shards.
    scale: jax.Array | None = None  # Asks for the gradient of `scale * sum(loss)` as a last result.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, array in self._asdict().items() if array is not None)

    @property
    def arrays(self) -> tuple[jax.Array, ...]:
        return tuple(array for array in self if array is not None)

    @property
    def indexed(self) -> bool:
        return jnp.issubdtype(self.labels.dtype, jnp.integer)

    @property
    def real(self) -> np.dtype:
        return checks.compute_dtype(*self.arrays)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The options of cross entropy.

    Attributes:
      operands: The fields of `Operands` that the op takes.
      results: Which of these it gives, in this order. For each row: `loss`; `log_sum` and `mass`,
        the sum of the weighted targets of the unmasked classes; `top`, the largest logit, so that
        logsumexp is `top + log_sum`; and `prediction`. Then the logits' `gradient`.
      shard: The classes are one shard of more. Then a label may lie in another, and a weight of 0
        only says that a row without cotangents has gradient 0, whatever it holds.
    """

    axis: int
    ignore_index: int | None
    smoothing: float
    z_loss: float
    softcap: float | None
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ("loss",)
    shard: bool = False

    def unpack(self, arrays: Iterable[jax.Array]) -> Operands:
        return Operands(**dict(zip(self.operands, arrays, strict=True)))


STATS = ("loss", "log_sum", "mass", "top", "prediction")


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked static arguments of `cross_entropy`."""

    loss: Loss
    reduction: str
    num_classes: int | None
    axis_name: Hashable
    implementation: Any

    @classmethod
    def of(
        cls,
        axis: int,
        *,
        ignore_index: int | None,
        label_smoothing: float,
        z_loss: float,
        softcap: float | None,
        reduction: str,
        num_classes: int | None,
        axis_name: Hashable,
        return_stats: bool,
        implementation: str | None,
    ) -> "Request":
        most = float(_FLOAT32.max)
        if ignore_index is not None:  # Wider labels saturate to the two values left out here.
            limit = checks.INT32_MAX
            ignore_index = checks.integer("ignore_index", ignore_index, -limit, limit - 1)
        if softcap is not None:
            tiny = float(_FLOAT32.tiny)
            softcap = checks.number("softcap", softcap, tiny, 1 / tiny)
        loss = Loss(
            axis,
            ignore_index,
            checks.number("label_smoothing", label_smoothing, 0, 1),
            checks.number("z_loss", z_loss, -most, most),
            softcap,
            results=STATS if checks.flag("return_stats", return_stats) else STATS[:1],
        )
        return cls(
            loss,
            checks.choice("reduction", reduction, ("none", "sum", "mean")),
            None if num_classes is None else checks.integer("num_classes", num_classes, 1),
            tuple(axis_name) if isinstance(axis_name, list) else axis_name,
            checks.implementation(implementation),
        )


def check_classes(name: str, shape: Sequence[int], classes: int) -> None:
    if isinstance(classes, int) and not 1 <= classes <= MAX_CLASSES:
        raise ValueError(
            f"{name} must have between 1 and {MAX_CLASSES} classes, got {classes} in shape {shape}"
        )


def check_weights(
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    examples: tuple[int, ...],
    classes: int,
    real: np.dtype,
) -> tuple[jax.Array | None, jax.Array | None]:
    """`weights` in the shape of the examples, and `class_weights`, both at least as wide as `real`.

    Their gradients are sums that nearly cancel in a mean, so each is rounded once, by this cast.
    """

    def widened(array: jax.Array) -> jax.Array:
        return array.astype(real) if array.dtype.itemsize < real.itemsize else array

    if weights is not None:
        weights = checks.array("weights", weights)
        if weights.dtype == bool or jax.typeof(weights).weak_type:  # A mask, or a Python number.
            weights = weights.astype("float32")
        weights = checks.floating("weights", weights)
        checks.broadcastable("weights", weights, "the examples", examples)
        weights = jnp.broadcast_to(widened(weights), examples)
    if class_weights is not None:
        class_weights = widened(checks.floating("class_weights", class_weights))
        if class_weights.shape != (classes,):
            raise ValueError(
                f"class_weights must have shape ({classes},), got {class_weights.shape}"
            )
    return weights, class_weights
