"""The im2col workloads, and their peers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ops
from benchmarks.harness.workload import (
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Pair,
    Workload,
)


@dataclasses.dataclass(frozen=True)
class Row:
    """Patches in float32."""

    name: str
    batch: int
    channels: int
    image: tuple[int, ...]
    size: int
    stride: int
    padding: int
    target: Pair | None = None
    axis: int = -1

    @property
    def shape(self) -> tuple[int, ...]:
        if self.axis == 1:
            return self.batch, self.channels, *self.image
        return self.batch, *self.image, self.channels

    @property
    def description(self) -> str:
        window = f"k {self.size}, stride {self.stride}, padding {self.padding}"
        return f"{self.batch}, {self.channels}, {'x'.join(map(str, self.image))}, {window}"

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding}


ROWS = [
    Row("im2col/3x3", 64, 64, (56, 56), 3, 1, 1, (0.19, 0.38)),
    Row("im2col/stem", 64, 3, (224, 224), 7, 2, 3, (0.22, 0.45)),
]
# Drawn at random, with each size from 0.6 to 1.4 times that of a row above.
NEARBY = [
    Row("im2col/3x3~0", 82, 80, (52, 45), 3, 1, 1),
    Row("im2col/stem~1", 65, 3, (275, 189), 7, 2, 3),
    Row("im2col/3x3~7", 80, 64, (34, 66), 3, 1, 1, axis=1),
    Row("im2col/stem~8", 59, 4, (254, 135), 7, 2, 3, axis=1),
]


def workloads() -> Iterator[Workload]:
    for row in ROWS:
        yield _workload(row)
        yield _workload(dataclasses.replace(row, name=f"{row.name}-planar", axis=1))


def nearby() -> Iterator[Workload]:
    return map(_workload, NEARBY)


def _workload(row: Row) -> Workload:
    op = functools.partial(
        jax_ops.im2col, kernel_size=row.size, channel_axis=row.axis, **row.options
    )
    columns = jax.eval_shape(op, jax.ShapeDtypeStruct(row.shape, "float32"))
    once = 4 * (math.prod(row.shape) + columns.size) / COPY_BYTES_PER_MS

    def unfold(x: Any) -> Any:
        from torch.nn import functional

        return functional.unfold(x, row.size, **row.options).view(columns.shape)

    def by_lax(x: jax.Array) -> jax.Array:
        edges = [(row.padding,) * 2] * 2
        window = (row.size,) * 2, (row.stride,) * 2, edges
        return lax.conv_general_dilated_patches(x, *window, precision=lax.Precision.HIGHEST)

    planar = row.axis == 1  # Torch and lax order a patch as this layout does.
    return Workload(
        name=row.name,
        description=row.description + ", planar" * planar,
        arrays=lambda key: [jax.random.normal(key, row.shape)],
        differentiate=(0,),
        contenders={
            OURS: op,
            REFERENCE: functools.partial(op, implementation="xla"),
            "jnp": functools.partial(_stacked_slices, row, columns.shape),
            "jnp, by axis": functools.partial(_slices_by_axis, row, columns.shape),
            **({"lax": by_lax} if planar else {}),
        },
        torch_contenders={"Torch": unfold} if planar else {},
        floor=(once, 2 * once),
        target=row.target,
    )


def _stacked_slices(row: Row, shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    first = 2 if row.axis == 1 else 1
    x = jnp.pad(x, [(row.padding * (first <= axis < first + 2),) * 2 for axis in range(4)])
    height, width = (n * row.stride - row.stride + 1 for n in shape[first : first + 2])
    slices = []
    for i, j in itertools.product(range(row.size), repeat=2):
        rows = lax.slice_in_dim(x, i, i + height, row.stride, first)
        slices.append(lax.slice_in_dim(rows, j, j + width, row.stride, first + 1))
    return jnp.stack(slices, 2 if row.axis == 1 else 3).reshape(shape)


def _slices_by_axis(row: Row, shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    """Cuts the rows and then the columns, which for a large window takes far fewer slices."""
    first = 2 if row.axis == 1 else 1
    x = jnp.pad(x, [(row.padding * (first <= axis < first + 2),) * 2 for axis in range(4)])
    cuts = ((2, 2), (4, 3)) if row.axis == 1 else ((1, 3), (2, 4))
    for count, (axis, tap_axis) in zip(shape[first : first + 2], cuts, strict=True):
        length = (count - 1) * row.stride + 1
        slices = [lax.slice_in_dim(x, i, i + length, row.stride, axis) for i in range(row.size)]
        x = jnp.stack(slices, tap_axis)
    return x.reshape(shape)
