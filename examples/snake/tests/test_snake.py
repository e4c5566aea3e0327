"""Snake keeps the conventions of jax_ops. Install the package first."""

import functools

import jax
import numpy as np
import pytest
from snake import BAND_ROWS, snake

from jax_ops.testing import CHECKS, check_op

jax.config.update("jax_num_cpu_devices", 4)  # Without a GPU, the meshes are made of these.
jax.config.update("jax_disable_most_optimizations", True)  # Each program runs once, on tiny arrays.

HAS_GPU = jax.default_backend() == "gpu"
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU"))
# The default runs the same code as one of the others, so one implementation takes every check, and
# the rest take a few of each convention.
THOROUGH = "cuda" if HAS_GPU else None
FEW = (
    *("transforms/jit", "transforms/scan", "transforms/jvp", "transforms/hessian"),
    *("sharding/batch_auto", "operands/slice", "dtypes/bfloat16", "dtypes/float64"),
    *("empty", "modes/strict_promotion", "determinism/threads"),
)


def example(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 6), np.float32), rng.uniform(0.5, 2, 6).astype("float32")


def oracle(
    x: np.ndarray, alpha: np.ndarray, *, cotangent: np.ndarray, epsilon: float = 1e-9
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The result and both gradients, derived by hand, in float64."""
    x, alpha, cotangent = (np.asarray(a, np.float64) for a in (x, alpha, cotangent))
    sine, slope = np.sin(alpha * x), np.sin(2 * alpha * x) / (alpha + epsilon)
    d_alpha = cotangent * (x * slope - (sine / (alpha + epsilon)) ** 2)
    return x + sine**2 / (alpha + epsilon), (cotangent * (1 + alpha * slope), d_alpha.sum(0))


@pytest.mark.parametrize("implementation", [None, "xla", CUDA])
def test_conventions(implementation: str | None) -> None:
    assert check_op(
        snake,
        *example(8),
        batched=[True, False],
        implementation=implementation,
        oracle=oracle,
        checks=CHECKS if implementation == THOROUGH else FEW,
    )


def test_several_bands_of_rows_and_an_option() -> None:
    assert check_op(
        functools.partial(snake, epsilon=0.25),
        *example(3 * BAND_ROWS + 5),
        batched=[True, False],
        implementation=THOROUGH,
        oracle=functools.partial(oracle, epsilon=0.25),
        checks=["transforms/jit", "transforms/grad_of_vmap"],
    )
