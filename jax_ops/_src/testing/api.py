"""`check_op`, and the names of its checks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.core import checks as argument_checks
from jax_ops._src.testing import arguments, determinism, modes, sharding, transforms
from jax_ops._src.testing.subject import Check, NotApplicable, Subject

_CHECKS: dict[str, Check] = {
    **transforms.CHECKS,
    **sharding.CHECKS,
    **arguments.CHECKS,
    **modes.CHECKS,
    **determinism.CHECKS,
}
CHECKS: tuple[str, ...] = tuple(_CHECKS)
"""The names of the checks of `check_op`, such as `"transforms/scan"`.

The part before the slash is a convention, and is stable. A release may add or rename its checks.
"""


def check_op(
    op: Callable[..., Any],
    *arrays: ArrayLike,
    batched: Sequence[bool],
    implementation: str | None = None,
    oracle: Callable[..., Any] | None = None,
    checks: str | Sequence[str] = CHECKS,
    no_gradient: Sequence[int] = (),
    rounds_products: bool = False,
) -> tuple[str, ...]:
    """Tests an op's results and gradients against the conventions that the library's ops keep.

    | Convention | The op is run |
    | --- | --- |
    | `transforms` | under `jit`, `grad`, `vmap`, `scan`, `remat`, `jvp` and further derivatives |
    | `sharding` | on automatic and explicit meshes, and in `shard_map`; the batch is not gathered |
    | `operands` | on slices at odd offsets, transposes, broadcasts and constants |
    | `dtypes` | in four floating dtypes, mixtures of them, and several index dtypes |
    | `empty` | on an empty batch, and under a `vmap` of length 0 |
    | `modes` | under JAX's modes, such as strict promotion and `debug_nans`; exported; on a CPU |
    | `determinism` | many times and after other calls, for the same bits; from several threads |

    Each element is judged by its own size, or by the size of the terms that it sums, which is
    measured by disturbing the inputs. The error may be 1e-5 of that in float32 arithmetic and 1e-12
    in float64. A half type adds one unit in the last place of the element itself.

    Meshes have up to four of the default platform's devices, and one device cannot show a gather.
    For four CPU devices, call `jax.config.update("jax_num_cpu_devices", 4)` before using JAX.

    Args:
      op: `op(*arrays, implementation=...)` gives an array or a tuple of them. Bind its other
        options with `functools.partial`, including `deterministic=True` if it has that one.
      *arrays: Finite example operands, the data first, and away from the op's kinks. Keep them to
        a few hundred elements, since one check takes a Hessian. Further examples are made by
        rolling them along their first axis, and by scaling floating ones that lack the batch.
      batched: For each array, whether its first axis is the batch. A result may have the batch as
        its first axis, or be reduced over it.
      implementation: The one to test. `"cuda"` may refuse forward mode and second derivatives.
      oracle: `oracle(*arrays, cotangent=...)` gives `(result, gradients)` from NumPy arrays, with a
        gradient for each floating array. By default the op's own reference, `"xla"`, is the truth.
      checks: The conventions, or names from `CHECKS`, to run.
      no_gradient: The positions of floating arrays whose gradient is defined as 0, such as boxes.
      rounds_products: The op rounds values in between to a half type, as a matrix product does
        before a bias is added. Each term may then be off by that type's rounding.

    Returns:
      The names of the checks that ran. One that does not apply is left out, such as that of index
      dtypes for an op without indices.

    Raises:
      AssertionError: At the first check that fails. It names the check and the worst element.

    Example:
      >>> import numpy as np
      >>> import jax_ops
      >>> from jax_ops.testing import check_op
      >>> x = np.random.default_rng(0).standard_normal((4, 10), np.float32)
      >>> check_op(jax_ops.log_softmax, x, batched=[True], checks="empty")
      ('empty/batch', 'empty/vmap')
    """
    examples = tuple(np.asarray(argument_checks.array("arrays", array)) for array in arrays)
    flags = tuple(argument_checks.flag("batched", flag) for flag in batched)
    if len(flags) != len(examples) or not any(flags):
        raise ValueError(
            f"batched must have a flag for each of the {len(examples)} arrays, and at least one "
            f"True, got {batched!r}"
        )
    lengths = {array.shape[:1] for array, flag in zip(examples, flags, strict=True) if flag}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        raise ValueError(
            "arrays must share one positive length of the batch where batched is True, got the "
            f"shapes {[array.shape for array in examples]}"
        )
    implementation = argument_checks.implementation(implementation)
    subject = Subject(
        op, examples, flags, implementation, oracle, tuple(no_gradient), rounds_products
    )
    if not set(no_gradient) < set(subject.floats):
        raise ValueError(
            f"no_gradient must be positions of floating arrays, {subject.floats}, and leave at "
            f"least one, got {no_gradient!r}"
        )

    passed = []
    for name in _chosen(checks):
        try:
            # By default a GPU multiplies float32 matrices with 10 bits.
            with jax.default_matmul_precision("highest"):
                _CHECKS[name](subject)
        except NotApplicable:
            continue
        except Exception as error:
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            raise AssertionError(
                f"{name} failed with implementation={implementation!r}: {kind}{error}"
            ) from error
        passed.append(name)
    return tuple(passed)


def _chosen(checks: str | Sequence[str]) -> list[str]:
    wanted = {checks} if isinstance(checks, str) else set(checks)
    conventions = dict.fromkeys(name.partition("/")[0] for name in CHECKS)
    if not wanted or not wanted <= {*conventions, *CHECKS}:
        raise ValueError(
            f"checks must be some of {', '.join(map(repr, conventions))}, or names from CHECKS, "
            f"got {checks!r}"
        )
    return [name for name in CHECKS if wanted & {name, name.partition("/")[0]}]
