"""The arrays that the losses take and give, and their axes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.op import Axes, numbered
from jax_ops._src.rows.kernels import TEMPERATURES

CLASS, BLOCK = "class", "block"
_CAPS = 2.0**-126, 2.0**126  # A cap and its reciprocal are both normal numbers.
_ANY = -checks.FLOAT32_MAX, checks.FLOAT32_MAX
SCALAR_RANGES = {
    "temperature": TEMPERATURES,
    "softcap": _CAPS,
    "teacher_softcap": _CAPS,
    "label_smoothing": (0, 1),
    "z_loss": _ANY,
    "scale": _ANY,
}
PRODUCT = ("hidden", "kernel", "bias")

# By name. Each loss says what its own mean, and `d_logits` is the gradient of `logits`. These two
# are shared: `row_max` is the largest logit after the cap, and logsumexp is
# `row_max / temperature + log_sum`. Added up, the second would be lost at large logits.
Results = dict[str, jax.Array]


class Operands(NamedTuple):
    """An op takes those that are not None. Where shardings disagree, the earlier one's stays."""

    logits: Any = None
    teacher_logits: Any = None
    hidden: Any = None  # With `kernel` and `bias`, in place of the logits.
    teacher_hidden: Any = None
    labels: Any = None
    indices: Any = None  # Several *picks* for each row.
    weights: Any = None
    flags: Any = None  # False masks a logit.
    kernel: Any = None
    bias: Any = None
    teacher_kernel: Any = None
    teacher_bias: Any = None
    class_weights: Any = None
    class_flags: Any = None  # False masks a class in every row.
    limit: Any = None  # Classes from this one on are masked.
    temperature: Any = None  # A scalar, or one for each row.
    softcap: Any = None
    teacher_softcap: Any = None
    label_smoothing: Any = None
    z_loss: Any = None
    scale: Any = None  # Gradients that come as results are those of `scale * sum(loss)`.
    # What a block of classes may need to know of its whole rows.
    unmasked: Any = None  # The number of such classes.
    row_max: Any = None
    log_sum: Any = None
    teacher_row_max: Any = None
    teacher_log_sum: Any = None

    @classmethod
    def of(cls, names: Iterable[str], arrays: Iterable[jax.Array]) -> "Operands":
        return cls(**dict(zip(names, arrays, strict=True)))

    @property
    def present(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}

    @property
    def indexed(self) -> bool:
        return self.labels is not None and jnp.issubdtype(self.labels.dtype, jnp.integer)

    @property
    def real(self) -> np.dtype:
        return checks.compute_dtype(*(a for n, a in self.present.items() if n not in SCALAR_RANGES))

    def from_class(self, first: Any) -> "Operands":
        """With classes counted from `first`."""
        moved = {} if self.limit is None else {"limit": jnp.maximum(self.limit, 0) - first}
        for name, array in ("labels", self.labels), ("indices", self.indices):
            if array is not None and jnp.issubdtype(array.dtype, jnp.integer):
                moved[name] = jnp.maximum(array, -1) - first
        return self._replace(**moved)

    def student(self) -> "Operands":
        """Without the teacher."""
        return self._replace(**{name: None for name in self._fields if name.startswith("teacher_")})

    def teacher(self) -> "Operands":
        """With the teacher in the student's place."""
        names = ("logits", *PRODUCT, "softcap")
        return self.student()._replace(**{n: getattr(self, f"teacher_{n}") for n in names})


def axes_of(name: str, given: Operands, axis: int, transposed: bool = False) -> Axes:
    """Those of an operand or a result. `transposed` kernels have their classes first."""
    rows = numbered("row", (given.hidden if given.logits is None else given.logits).ndim - 1)
    depth = "teacher_depth" if name.startswith("teacher_") else "depth"
    name = name.removeprefix("d_").removeprefix("teacher_")
    if name in ("logits", "flags") or (name == "labels" and not given.indexed):
        return (*rows[:axis], CLASS, *rows[axis:])
    if name == "temperature" and given.temperature.ndim:
        return rows
    if name in ("limit", *SCALAR_RANGES):
        return ()
    if name in ("bias", "class_weights", "class_flags"):
        return (CLASS,)
    if name in ("indices", "log_probs", "owned"):
        return (*rows, "pick")
    if name == "kernel":
        return (CLASS, depth) if transposed else (depth, CLASS)
    return (*rows, depth) if name == "hidden" else rows
