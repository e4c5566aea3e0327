"""The depthwise convolution workloads, and their peers. All are bfloat16, with channels last."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ops
from benchmarks.workload import COPY_BYTES_PER_MS, OURS, REFERENCE, Workload

MULTIPLY_ADDS_PER_MS = 29.6e9  # In float32, without tensor cores.


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    batch: int
    image: tuple[int, ...]
    channels: int
    size: int
    target: float  # For both passes.
    upsampling: int = 0  # The stride of a transposed convolution.

    @property
    def padding(self) -> int:
        return (self.size - 1) // 2


ROWS = [
    Row("conv/mobilenet-dw3", 64, (56, 56), 144, 3, 0.14),
    Row("conv/convnext-dw7", 64, (56, 56), 96, 7, 0.20),
    Row("conv/mamba-dw4", 8, (4096,), 2048, 4, 0.28),
    Row("conv/conformer-dw31", 32, (1000,), 512, 31, 0.14),
    Row("conv/mednext-dw3", 2, (64, 64, 64), 32, 3, 0.15),
    Row("conv/bilinear-up", 16, (128, 128), 64, 4, 0.22, upsampling=2),
]


def workloads() -> Iterator[Workload]:
    return map(_workload, ROWS)


def _by_lax(row: Row, x: jax.Array, kernel: jax.Array) -> jax.Array:
    rank, padding = len(row.image), row.padding
    if row.upsampling:
        kernel, padding = lax.rev(kernel, range(rank)), row.size - 1 - padding
    axes = "DHW"[-rank:]
    return lax.conv_general_dilated(
        x,
        kernel,
        (1,) * rank,
        [(padding, padding)] * rank,
        lhs_dilation=(row.upsampling or 1,) * rank,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=row.channels,
    )


def _slices(row: Row, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A sum of shifted copies, which XLA fuses into one loop."""
    rank = len(row.image)
    padded = jnp.pad(x, [(0, 0), *[(row.padding,) * 2] * rank, (0, 0)]).astype("float32")
    lengths = [n - row.size + 1 for n in padded.shape[1:-1]]
    terms = (
        padded[:, *(slice(i, i + n) for i, n in zip(tap, lengths, strict=True))]
        * kernel[tap].astype("float32")
        for tap in itertools.product(range(row.size), repeat=rank)
    )
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _in_torch(row: Row, x: Any, kernel: Any) -> Any:
    """With channels last in memory, cuDNN's best layout, for which one axis has to become two."""
    import torch

    rank = len(row.image)
    x, kernel = x.movedim(-1, 1), kernel.movedim((-1, -2), (0, 1))
    padding = (row.padding,) * rank
    if rank == 1:
        x, kernel, padding = x.unsqueeze(2), kernel.unsqueeze(2), (0, row.padding)
    function = getattr(torch, f"conv{'_transpose' * bool(row.upsampling)}{max(rank, 2)}d")
    y = function(x, kernel, stride=row.upsampling or 1, padding=padding, groups=row.channels)
    return (y.squeeze(2) if rank == 1 else y).movedim(1, -1)


def _workload(row: Row) -> Workload:
    shapes = (row.batch, *row.image, row.channels), (*(row.size,) * len(row.image), 1, row.channels)
    op: Callable[..., jax.Array] = jax_ops.conv_transpose if row.upsampling else jax_ops.conv
    op = functools.partial(op, stride=row.upsampling or 1, padding=row.padding, groups=row.channels)

    def arrays(key: jax.Array) -> list[jax.Array]:
        pairs = zip(jax.random.split(key), shapes, strict=True)
        return [jax.random.normal(key, shape).astype("bfloat16") for key, shape in pairs]

    x, kernel = jax.eval_shape(arrays, jax.random.key(0))
    y = jax.eval_shape(op, x, kernel)
    sums = (x if row.upsampling else y).size * math.prod(kernel.shape[:-1]) / MULTIPLY_ADDS_PER_MS
    # A backward pass can read the cotangent once for both gradients.
    moved = 2 * (x.size + y.size), 2 * (3 * x.size + 2 * y.size)
    contenders = {
        OURS: op,
        f"{OURS} cuda": functools.partial(op, implementation="cuda"),
        REFERENCE: functools.partial(op, implementation="xla"),
        "lax": functools.partial(_by_lax, row),
    }
    if not row.upsampling:
        contenders["jnp, slices"] = functools.partial(_slices, row)
    kind = f"transposed, stride {row.upsampling}" if row.upsampling else "stride 1"
    return Workload(
        name=row.name,
        description=f"{row.batch}, {row.channels}, {'x'.join(map(str, row.image))}, "
        f"k {row.size}, depthwise, {kind}",
        arrays=arrays,
        differentiate=(0, 1),
        contenders=contenders,
        torch_contenders={"Torch": functools.partial(_in_torch, row)},
        floor=(
            max(moved[0] / COPY_BYTES_PER_MS, sums),
            max(moved[1] / COPY_BYTES_PER_MS, 3 * sums),
        ),
        target=(row.target, row.target),
    )
