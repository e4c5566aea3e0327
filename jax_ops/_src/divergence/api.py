"""The public divergence."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.divergence.op import JensenShannon, KullbackLeibler
from jax_ops._src.row_loss import arguments
from jax_ops._src.row_loss.loss import Loss
from jax_ops._src.row_loss.op import Source
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.row_loss.reduction import Settings, reduced
from jax_ops._src.row_loss.stored import Stored

LEAST_BETA = 1e-30


def divergence(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    weights: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: str = "mean",
    scale: ArrayLike = 1.0,
    num_classes: int | None = None,
    axis_name: Hashable = None,
    overwrite_logits: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """How far `q = softmax(logits)` is from `p = softmax(teacher_logits)`, for distillation.

        KL(a, b) = sum(a * log(a / b))
        "kl"          KL(p, q)
        "reverse_kl"  KL(q, p)
        "js"          beta * KL(p, m) + (1 - beta) * KL(q, m), with m = beta * p + (1 - beta) * q

    It is never negative. The teacher is a constant, and its gradient is 0. A class that both sides
    mask adds 0. Where `b` alone masks one, `KL(a, b)` is `+inf` and that row passes no gradient. An
    example of weight 0 gives 0 and no gradient, whatever it holds. The other keywords are those of
    `cross_entropy`.

    Args:
      logits: `(..., classes)`.
      teacher_logits: The same shape, or with `num_classes` padded to another width. With the same
        shape and dtype, neither is copied.
      kind: `"kl"`, `"reverse_kl"` or `"js"` for Jensen-Shannon.
      beta: A Python number strictly between 0 and 1.
      softcap: The student's.
      temperature: Divides both sides' logits. The result has no factor of `temperature**2`.

    Returns:
      The loss, in float32 or float64.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> loss = jax_ops.divergence(jnp.zeros(2), jnp.array([0, -jnp.inf]))
      >>> print(f"{jnp.exp(loss):.3f}")
      2.000
    """
    logits = arguments.logits("logits", logits)
    teacher_logits = checks.floating("teacher_logits", teacher_logits)
    if teacher_logits.ndim != logits.ndim or teacher_logits.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"teacher_logits must have the rows of logits, {logits.shape}, got "
            f"{teacher_logits.shape}"
        )
    teacher_logits = padded_alike(
        "teacher_logits", teacher_logits, logits.ndim - 1, logits.shape[-1], num_classes, axis_name
    )
    return of_source(
        Stored(names=checks.axis_names(axis_name)),
        Operands(logits=logits, teacher_logits=lax.stop_gradient(teacher_logits)),
        logits.shape[:-1],
        kind=kind,
        beta=beta,
        weights=weights,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        temperature=temperature,
        reduction=reduction,
        scale=scale,
        num_classes=num_classes,
        overwrite_logits=overwrite_logits,
        implementation=implementation,
    )


def padded_alike(
    name: str, teacher: jax.Array, axis: int, classes: int, num_classes: Any, axis_name: Hashable
) -> jax.Array:
    """A teacher's array with the student's number of `classes`, by a change of padding alone."""
    width = teacher.shape[axis]
    if width == classes:
        return teacher
    if num_classes is None or axis_name is not None:
        unless = "unless num_classes is given" if axis_name is None else "with axis_name"
        raise ValueError(
            f"{name} must have the student's {classes} classes {unless}, got shape {teacher.shape}"
        )
    if checks.exceeds(arguments.num_classes(num_classes), width):
        raise ValueError(
            f"{name} must have at least num_classes, {num_classes}, got shape {teacher.shape}"
        )
    if (own := sharding.of(teacher)) is not None:  # The new width may not divide among the devices.
        spec = (None if a == axis else names for a, names in enumerate(own.spec))
        teacher = jax.reshard(teacher, own.update(spec=jax.P(*spec)))
    added = [(0, classes - width if a == axis else 0, 0) for a in range(teacher.ndim)]
    return lax.pad(teacher, jnp.zeros((), teacher.dtype), added)


def of_source(
    source: Source,
    given: Operands,
    examples: tuple[int, ...],
    *,
    kind: str,
    beta: float,
    weights: ArrayLike | None,
    reduction: str,
    num_classes: int | None,
    overwrite_logits: bool = True,
    implementation: Implementation,
    **scalars: ArrayLike | None,
) -> jax.Array:
    """`divergence`, given whatever makes the two sides' logits."""
    kind, beta = (
        checks.choice("kind", kind, ("kl", "reverse_kl", "js")),
        checks.number("beta", beta),
    )
    common: dict[str, Any] = {
        "axis": len(examples),
        "implementation": checks.implementation(implementation),
        "overwrite": checks.flag("overwrite_logits", overwrite_logits),
    }
    loss: Loss = KullbackLeibler(reverse=kind == "reverse_kl", **common)
    if kind == "js":
        if not LEAST_BETA <= beta < 1:
            raise ValueError(f"beta must be at least {LEAST_BETA} and less than 1, got {beta}")
        loss = JensenShannon(beta=beta, **common)
    weights = arguments.weights(weights, examples, given.real)
    given = given._replace(weights=weights, **arguments.scalars(examples, **scalars))
    num_classes, reduction = arguments.num_classes(num_classes), arguments.reduction(reduction)
    return reduced(Settings(loss, source, num_classes, reduction), given)[0]
