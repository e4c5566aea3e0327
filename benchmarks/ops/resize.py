"""The workloads of resizing, alone and in front of a segmentation loss, and their peers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness import torch_peers
from benchmarks.harness.workload import (
    BF16_FLOPS_PER_MS,
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    Pair,
    Workload,
)
from benchmarks.ops import layer

EXPONENTIALS_PER_MS = 3.7e9
# A peer rounds to bfloat16 between the axes, or sums a gradient in it.
ROUNDED_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Resize:
    """In JAX's convention. The rows that Torch runs too are the same in its own."""

    batch: int
    image: tuple[int, ...]
    channels: int
    size: tuple[int, ...]
    method: str = "linear"
    dtype: str = "bfloat16"
    planar: bool = False

    def shape(self, spatial: tuple[int, ...]) -> tuple[int, ...]:
        if self.planar:
            return self.batch, self.channels, *spatial
        return self.batch, *spatial, self.channels

    @property
    def channel_axis(self) -> int:
        return 1 if self.planar else -1

    @property
    def description(self) -> str:
        given, made = (" x ".join(map(str, sizes)) for sizes in (self.shape(self.image), self.size))
        return f"{given} to {made}, {self.dtype}, {self.method}" + ", planar" * self.planar

    def _ms(self, spatial: tuple[int, ...]) -> float:
        return math.prod(self.shape(spatial)) * jnp.dtype(self.dtype).itemsize / COPY_BYTES_PER_MS

    @property
    def floor(self) -> Pair:
        ms = self._ms(self.image) + self._ms(self.size)
        return ms, 2 * ms

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        return [jax.random.normal(key, self.shape(self.image), self.dtype)]

    def ours(self, *arrays: jax.Array, **options: Any) -> jax.Array:
        options |= {"method": self.method, "channel_axis": self.channel_axis}
        return jax_ops.resize(arrays[0], self.size, **options)

    @property
    def peers(self) -> dict[str, Callable[..., jax.Array]]:
        whole = all(m % n == 0 for n, m in zip(self.image, self.size, strict=True))
        found: dict[str, Callable[..., jax.Array]] = {"JAX": self.dense}
        return found | ({"jnp": self.phases} if whole and self.method != "cubic" else {})

    def dense(self, x: jax.Array) -> jax.Array:
        precision = "default" if self.dtype == "bfloat16" else "highest"
        return jax.image.resize(x, self.shape(self.size), self.method, precision=precision)

    def phases(self, x: jax.Array) -> jax.Array:
        """For whole factors: a broadcast, or blends of shifted copies, which XLA can fuse."""
        y = x.astype("float32")
        for axis, (n, m) in enumerate(zip(self.image, self.size, strict=True), 1 + self.planar):
            if self.method == "nearest":
                y = jnp.repeat(y, m // n, axis)
                continue
            padded = jnp.pad(y, [(int(i == axis),) * 2 for i in range(y.ndim)], "edge")
            before, own, after = (
                jnp.expand_dims(jax.lax.slice_in_dim(padded, i, i + n, axis=axis), axis + 1)
                for i in range(3)
            )
            places = (np.arange(m // n) + 0.5) * n / m - 0.5
            offsets = np.reshape(places.astype("float32"), (-1, *[1] * (y.ndim - axis - 1)))
            blend = own + np.abs(offsets) * (jnp.where(offsets < 0, before, after) - own)
            y = blend.reshape(*y.shape[:axis], m, *y.shape[axis + 1 :])
        return y.astype(x.dtype)

    def in_torch(self, *arrays: Any) -> Any:
        """For images with channels last, which is then Torch's `channels_last`."""
        from torch.nn import functional

        mode = {"nearest": "nearest", "linear": "bilinear"}[self.method]
        large = functional.interpolate(arrays[0].movedim(-1, 1), self.size, mode=mode)
        return large.movedim(1, -1).contiguous()


@dataclasses.dataclass(frozen=True)
class Loss(Resize):
    """The mean cross entropy of the resized logits.

    Attributes:
      extras: With class weights, an ignored label and smoothing.
    """

    extras: bool = False

    @property
    def description(self) -> str:
        return super().description + ", class weights, ignored, smoothed" * self.extras

    @property
    def floor(self) -> Pair:
        """Each pass reads the small logits and the labels, and takes every large logit's power."""
        labels = 4 * self.batch * math.prod(self.size) / COPY_BYTES_PER_MS
        small, powers = self._ms(self.image), math.prod(self.shape(self.size)) / EXPONENTIALS_PER_MS
        return max(small + labels, powers), max(2 * small + labels, powers)

    @property
    def options(self) -> dict[str, Any]:
        weights = np.linspace(0.5, 1.5, self.channels, dtype="float32")
        extras = {"class_weights": weights, "ignore_index": 0, "label_smoothing": 0.1}
        return extras if self.extras else {}

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        first, second = jax.random.split(key)
        labels = jax.random.randint(second, (self.batch, *self.size), 0, self.channels, "int32")
        return [*super().arrays(first), labels]

    def ours(self, *arrays: jax.Array, **options: Any) -> jax.Array:
        options |= self.options | {"channel_axis": self.channel_axis}
        return jax_ops.resized_cross_entropy(*arrays, **options)

    @property
    def peers(self) -> dict[str, Callable[..., jax.Array]]:
        return {name: functools.partial(self.behind, f) for name, f in super().peers.items()}

    def behind(
        self, resize: Callable[..., jax.Array], x: jax.Array, labels: jax.Array
    ) -> jax.Array:
        large = jnp.moveaxis(resize(x), self.channel_axis, -1).astype("float32")
        log_p, target = jax.nn.log_softmax(large), jax.nn.one_hot(labels, self.channels)
        if not self.extras:
            return -(target * log_p).sum(-1).mean()
        weights, ignored, smoothing = self.options.values()
        counted = labels != ignored
        smoothed = weights * ((1 - smoothing) * target + smoothing / self.channels)
        total = (counted * jnp.asarray(weights)[labels]).sum()
        return -(counted * (smoothed * log_p).sum(-1)).sum() / total

    def in_torch(self, *arrays: Any) -> Any:
        from torch.nn import functional

        return functional.cross_entropy(super().in_torch(*arrays).movedim(-1, 1).float(), arrays[1])


# Each with its target.
ROWS = {
    "resize/nearest": (Resize(8, (128, 128), 256, (256, 256), "nearest"), 0.26),
    "resize/bilinear": (Resize(16, (128, 128), 128, (256, 256)), 0.28),
    "resize/logits": (Resize(8, (128, 128), 150, (512, 512)), 0.60),
    "xent/segformer": (Loss(8, (128, 128), 150, (512, 512)), 0.70),
}
NEARBY = {
    "resize/rgb": Resize(32, (256, 256), 3, (1024, 1024), dtype="float32"),
    "resize/rgb-shrunk": Resize(64, (720, 960), 3, (224, 224), dtype="float32"),
    "resize/rgb-cubic": Resize(64, (480, 640), 3, (518, 518), "cubic"),
    "resize/odd": Resize(16, (33, 33), 256, (129, 129)),
    "resize/odd-nearest": Resize(16, (50, 84), 256, (100, 167), "nearest"),
    "resize/19-classes": Resize(8, (128, 256), 19, (512, 1024)),
    "resize/halved": Resize(16, (256, 256), 64, (128, 128)),
    "resize/cubic": Resize(16, (128, 128), 64, (256, 256), "cubic"),
    "resize/volume": Resize(2, (48, 48, 48), 64, (96, 96, 96)),
    "resize/signal": Resize(32, (2000,), 256, (8000,)),
    "resize/pyramid": Resize(16, (6, 6), 512, (60, 60)),
    "resize/planar": Resize(16, (128, 128), 64, (256, 256), planar=True),
    "resize/planar-float32": Resize(16, (128, 128), 64, (256, 256), dtype="float32", planar=True),
    "resize/planar-nearest": Resize(16, (128, 128), 64, (256, 256), "nearest", planar=True),
    "xent/segformer-options": Loss(8, (128, 128), 150, (512, 512), extras=True),
    "xent/segformer-planar": Loss(8, (128, 128), 150, (512, 512), planar=True),
    "xent/cityscapes-resized": Loss(8, (128, 256), 19, (1024, 2048)),
    "xent/deeplab": Loss(16, (129, 129), 21, (513, 513), dtype="float32"),
    "xent/volume-resized": Loss(2, (48, 48, 48), 14, (96, 96, 96)),
}


def workload(name: str, row: Resize, target: float | None = None) -> Workload:
    in_torch = {} if target is None else torch_peers.eager_and_compiled(row.in_torch)
    rounded = (*row.peers, *in_torch) if row.dtype == "bfloat16" else ()
    inexact = dict.fromkeys(rounded, ROUNDED_TOLERANCE)
    return layer.workload(
        name, row, row.peers, target, torch_contenders=in_torch, inexact_peers=inexact
    )


def upconv(name: str, row: Resize, target: float) -> Workload:
    """That enlargement and then a 3 x 3 convolution, which `accelerate` makes one op."""
    shape = 3, 3, row.channels, row.channels

    def arrays(key: jax.Array) -> list[jax.Array]:
        first, second = jax.random.split(key)
        kernel = jax.random.normal(second, shape) / math.prod(shape[:3]) ** 0.5
        return [*row.arrays(first), kernel.astype(row.dtype)]

    def written(x: jax.Array, kernel: jax.Array) -> jax.Array:
        large, layouts = (
            jax.image.resize(x, row.shape(row.size), "nearest"),
            ("NHWC", "HWIO", "NHWC"),
        )
        return jax.lax.conv_general_dilated(
            large, kernel, (1, 1), "SAME", dimension_numbers=layouts
        )

    taps = math.prod(2 + n // m for m, n in zip(row.image, row.size, strict=True))
    ms = 2 * math.prod(row.shape(row.image)) * row.channels * taps / BF16_FLOPS_PER_MS
    return Workload(
        name=name,
        description=f"{row.description}, then a 3 x 3 convolution, under `accelerate`",
        arrays=arrays,
        differentiate=(0, 1),
        contenders={
            OURS: jax_ops.accelerate(written),
            REFERENCE: jax_ops.accelerate(written, implementation="xla"),
            "lax": written,
        },
        floor=(ms, 3 * ms),
        target=(None, target),
        on_device=True,
        composite=True,
        inexact_peers={"lax": ROUNDED_TOLERANCE},
        queue_seconds=0.005,
    )


def workloads() -> Iterator[Workload]:
    yield from (workload(name, row, target) for name, (row, target) in ROWS.items())
    yield upconv("upconv/vae", ROWS["resize/nearest"][0], 1.25)


def nearby() -> Iterator[Workload]:
    return (workload(name, row) for name, row in NEARBY.items())
