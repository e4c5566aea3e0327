"""The convolution workloads, transposed and not, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

import jax_ops
from benchmarks.im2col import Row
from benchmarks.workload import (
    BF16_FLOPS_PER_MS,
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Workload,
)

ROWS = [
    Row("deconv/dcgan", 128, 256, 128, (16, 16), 4, 2, 1, (0.07, 0.26)),
    Row("deconv/to-rgb", 128, 64, 3, (64, 64), 4, 2, 1, (0.13, 0.40)),
    Row("deconv/fcn8", 8, 21, 21, (64, 64), 16, 8, 4, (0.15, 0.50)),
    Row("deconv/vocoder", 16, 256, 128, (2048,), 16, 8, 4, (0.09, 0.40)),
    Row("deconv/unet3d", 2, 64, 32, (48, 48, 48), 2, 2, 0, (0.13, 0.29)),
    Row("conv/3x3", 64, 128, 128, (56, 56), 3, 1, 1),
    Row("conv/stem", 64, 3, 64, (224, 224), 7, 2, 3),
    Row("conv/patchify", 128, 3, 768, (224, 224), 16, 16, 0),
]
# Drawn at random, with each size from 0.6 to 1.4 times that of a row above.
NEARBY = [
    Row("deconv/dcgan~2", 126, 272, 168, (16, 13), 4, 2, 1),
    Row("deconv/to-rgb~3", 154, 72, 2, (85, 89), 4, 2, 1),
    Row("deconv/fcn8~4", 10, 28, 18, (76, 84), 16, 8, 4),
    Row("deconv/vocoder~5", 18, 248, 88, (1940,), 16, 8, 4),
    Row("deconv/unet3d~6", 2, 88, 40, (47, 62, 39), 2, 2, 0),
    Row("deconv/dcgan~9", 127, 328, 104, (14, 21), 4, 2, 1),
    Row("deconv/to-rgb~10", 96, 64, 2, (88, 80), 4, 2, 1),
    Row("deconv/fcn8~11", 8, 14, 18, (64, 86), 16, 8, 4),
]


def workloads() -> Iterator[Workload]:
    return map(_workload, ROWS)


def nearby() -> Iterator[Workload]:
    for workload in map(_workload, NEARBY):
        # Each convolution takes seconds to compile, and the named rows show what "cuda" costs.
        kept = {name: f for name, f in workload.contenders.items() if name != f"{OURS} cuda"}
        yield dataclasses.replace(workload, contenders=kept)


def _workload(row: Row) -> Workload:
    transposed, rank = row.name.startswith("deconv"), len(row.image)
    channels = (row.outputs, row.channels) if transposed else (row.channels, row.outputs)
    shapes: Any = row.shape, (*(row.size,) * rank, *channels)
    op: Callable[..., jax.Array] = jax_ops.conv_transpose if transposed else jax_ops.conv
    op = functools.partial(op, **row.options)

    def arrays(key: jax.Array) -> list[jax.Array]:
        pairs = zip(jax.random.split(key), shapes, strict=True)
        return [jax.random.normal(key, shape).astype("bfloat16") for key, shape in pairs]

    def by_lax(x: jax.Array, kernel: jax.Array) -> jax.Array:
        strides, axes = (row.stride,) * rank, "DHW"[-rank:]
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        if transposed:
            edges = [(row.size - 1 - row.padding,) * 2] * rank
            return lax.conv_transpose(x, kernel, strides, edges, None, layout, True)
        edges = [(row.padding,) * 2] * rank
        return lax.conv_general_dilated(x, kernel, strides, edges, dimension_numbers=layout)

    x, kernel = jax.eval_shape(arrays, jax.random.key(0))
    y = jax.eval_shape(op, x, kernel)
    positions = math.prod((x if transposed else y).shape[:-1])
    once = max(
        2 * positions * kernel.size / BF16_FLOPS_PER_MS,
        2 * (x.size + kernel.size + y.size) / COPY_BYTES_PER_MS,
    )
    return Workload(
        name=row.name,
        description=row.description,
        arrays=arrays,
        differentiate=(0, 1),
        contenders={
            OURS: op,
            f"{OURS} cuda": functools.partial(op, implementation="cuda"),
            REFERENCE: functools.partial(op, implementation="xla"),
            "lax": by_lax,
        },
        torch_contenders={"Torch": _Torch(row, transposed)},
        floor=(once, 3 * once),
        target=row.target,
    )


@dataclasses.dataclass(frozen=True)
class _Torch:
    """With channels last in memory, which is cuDNN's best layout. Torch has none for one axis."""

    row: Row
    transposed: bool

    def arrange(self, tensor: Any) -> Any:
        if tensor.shape[:-2] != (self.row.size,) * len(self.row.image):
            return tensor
        return tensor.movedim(-1, 0).contiguous().movedim(0, -1)

    def __call__(self, x: Any, kernel: Any) -> Any:
        import torch

        rank, options = len(self.row.image), self.row.options
        x, kernel = x.movedim(-1, 1), kernel.movedim((-1, -2), (0, 1))
        if rank == 1:
            x, kernel = x.unsqueeze(2), kernel.unsqueeze(2)
            options = {"stride": (1, self.row.stride), "padding": (0, self.row.padding)}
        name = f"conv{'_transpose' * self.transposed}{max(rank, 2)}d"
        y = getattr(torch, name)(x, kernel, **options)
        return (y.squeeze(2) if rank == 1 else y).movedim(1, -1)
