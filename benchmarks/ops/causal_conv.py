"""The causal convolution's workloads, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness.workload import COPY_BYTES_PER_MS, OURS, REFERENCE, Target, Workload

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "linear": lambda z: z,
}


@dataclasses.dataclass(frozen=True)
class Row:
    """
    Attributes:
      sequences: How many are packed into a row. With one there are no ids.
    """

    name: str
    shape: tuple[int, int, int]
    taps: int
    dtype: str = "bfloat16"
    activation: str = "silu"
    sequences: int = 1
    target: Target | None = None

    @property
    def description(self) -> str:
        size = " x ".join(map(str, self.shape))
        packing = f", {self.sequences} sequences a row" * (self.sequences > 1)
        return f"{size}, {self.dtype}, {self.taps} taps, bias, {self.activation}{packing}"

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        (batch, steps, channels), keys = self.shape, jax.random.split(key, 4)
        shapes = self.shape, (self.taps, channels), (channels,)
        x, kernel, bias = map(jax.random.normal, keys, shapes)
        arrays = [a.astype(self.dtype) for a in (x, kernel / math.sqrt(self.taps), bias)]
        if self.sequences == 1:
            return arrays
        starts = jax.random.randint(keys[3], (batch, 1, self.sequences - 1), 1, steps)
        return [*arrays, (jnp.arange(steps)[None, :, None] >= starts).sum(-1, "int32")]


ROWS = [
    Row("conv/causal", (8, 4096, 2048), 4, sequences=8, target=(None, 0.30)),
    Row("conv/causal-float32", (4, 3000, 3072), 4, "float32"),
    Row("conv/causal-3-taps", (16, 2048, 1536), 3, activation="linear"),
    Row("conv/causal-odd", (6, 5000, 1801), 2, activation="gelu", sequences=5),
    Row("conv/causal-long", (8, 4096, 1024), 9),
]


def workloads() -> Iterator[Workload]:
    return map(_workload, ROWS)


def _ours(
    row: Row,
    implementation: Literal["xla"] | None,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    ids: jax.Array | None = None,
) -> jax.Array:
    return jax_ops.causal_conv(
        x, kernel, bias, activation=row.activation, segment_ids=ids, implementation=implementation
    )


def _slices(
    row: Row, x: jax.Array, kernel: jax.Array, bias: jax.Array, ids: jax.Array | None = None
) -> jax.Array:
    """Each copy is shifted before it is widened, so that XLA has no float32 array to store."""
    z = bias.astype("float32")
    for lag in range(row.taps):
        padding, steps = ((0, 0), (lag, 0), (0, 0)), x.shape[1] - lag
        shifted = jnp.pad(x[:, :steps], padding)
        if ids is not None and lag:  # The ids only rise, so equal ones are one sequence.
            shifted = jnp.where(
                (jnp.pad(ids[:, :steps], padding[:2]) == ids)[..., None], shifted, 0
            )
        z = z + shifted.astype("float32") * kernel[-1 - lag].astype("float32")
    return ACTIVATIONS[row.activation](z).astype(x.dtype)


def _workload(row: Row) -> Workload:
    pass_ms = math.prod(row.shape) * jnp.dtype(row.dtype).itemsize / COPY_BYTES_PER_MS
    return Workload(
        name=row.name,
        description=row.description,
        arrays=row.arrays,
        differentiate=(0, 1, 2),
        contenders={
            OURS: functools.partial(_ours, row, None),
            REFERENCE: functools.partial(_ours, row, "xla"),
            "slices": functools.partial(_slices, row),
            "slices, remat": jax.checkpoint(functools.partial(_slices, row)),
        },
        floor=(2 * pass_ms, 5 * pass_ms),
        target=row.target,
    )
