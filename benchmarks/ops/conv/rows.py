"""The convolution rows that have names of their own, and the workload of any layer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping

from benchmarks.harness.workload import OURS, Target, Workload
from benchmarks.ops.conv import peers
from benchmarks.ops.conv.layer import Layer

_conv = Layer.of
_deconv = functools.partial(Layer.of, transposed=True)

STRIDED = {
    "deconv/dcgan": _deconv(128, (16, 16), 256, 128, 4, 2, 1),
    "deconv/to-rgb": _deconv(128, (64, 64), 64, 3, 4, 2, 1),
    "deconv/fcn8": _deconv(8, (64, 64), 21, 21, 16, 8, 4),
    "deconv/vocoder": _deconv(16, (2048,), 256, 128, 16, 8, 4),
    "deconv/unet3d": _deconv(2, (48, 48, 48), 64, 32, 2, 2, 0),
    "conv/3x3": _conv(64, (56, 56), 128, 128, 3),
    "conv/stem": _conv(64, (224, 224), 3, 64, 7, 2),
    "conv/patchify": _conv(128, (224, 224), 3, 768, 16, 16, 0),
}
# Drawn at random, with each size from 0.6 to 1.4 times that of a row above.
NEARBY = {
    "deconv/dcgan~2": _deconv(126, (16, 13), 272, 168, 4, 2, 1),
    "deconv/to-rgb~3": _deconv(154, (85, 89), 72, 2, 4, 2, 1),
    "deconv/fcn8~4": _deconv(10, (76, 84), 28, 18, 16, 8, 4),
    "deconv/vocoder~5": _deconv(18, (1940,), 248, 88, 16, 8, 4),
    "deconv/unet3d~6": _deconv(2, (47, 62, 39), 88, 40, 2, 2, 0),
    "deconv/dcgan~9": _deconv(127, (14, 21), 328, 104, 4, 2, 1),
    "deconv/to-rgb~10": _deconv(96, (88, 80), 64, 2, 4, 2, 1),
    "deconv/fcn8~11": _deconv(8, (64, 86), 14, 18, 16, 8, 4),
}
# A layer of each kind on which `lax` is far from the floor: depthwise, grouped, thin, dilated, 3-D.
KINDS = {
    "conv/mobilenet-dw3": _conv(64, (56, 56), 144, 144, 3, groups=144),
    "conv/convnext-dw7": _conv(64, (56, 56), 96, 96, 7, groups=96),
    "conv/mamba-dw4": _conv(8, (4096,), 2048, 2048, 4, groups=2048),
    "conv/conformer-dw31": _conv(32, (1000,), 512, 512, 31, groups=512),
    "conv/mednext-dw3": _conv(2, (64, 64, 64), 32, 32, 3, groups=32),
    "conv/bilinear-up": _deconv(16, (128, 128), 64, 64, 4, 2, 1, groups=64),
    "conv/resnext": _conv(64, (56, 56), 128, 128, 3, groups=32),
    "conv/hifigan-msd": _conv(16, (8192,), 128, 256, 41, 2, groups=16),
    "conv/vae-in": _conv(8, (512, 512), 3, 128, 3),
    "conv/vae-out": _conv(8, (512, 512), 128, 3, 3),
    "conv/deeplab-dilated": _conv(4, (65, 65), 1024, 256, 3, dilation=12),
    "conv/hifigan-dilated": _conv(16, (8192,), 128, 128, 11, dilation=5),
    "conv/nnunet-body": _conv(2, (96, 96, 96), 32, 32, 3),
}
# Dense layers that fill a part of cuDNN's tiles, and depthwise ones with a channel multiplier.
NARROW = {
    "conv/yolo-64": _conv(16, (304, 304), 32, 64, 3),
    "conv/resnet-64": _conv(64, (56, 56), 64, 64, 3),
    "conv/nnunet-down": _conv(2, (96, 96, 96), 32, 64, 3, 2),
    "conv/eegnet": _conv(256, (64, 256), 8, 16, (63, 1), groups=8),
    "conv/yolo-down": _conv(16, (608, 608), 32, 64, 3, 2),
    "conv/hrnet-48": _conv(32, (96, 72), 48, 48, 3),
    "conv/esrgan": _conv(16, (128, 128), 64, 32, 3),
    "conv/doubled-dw3": _conv(64, (56, 56), 64, 128, 3, groups=64),
    "conv/inception-dw7": _conv(64, (224, 224), 3, 24, 7, 2, groups=3),
    "conv/quadrupled-dw15": _conv(32, (2000,), 128, 512, 15, groups=128),
}
NAMED = STRIDED | KINDS | NARROW
TARGETS: dict[str, Target] = {
    "deconv/dcgan": (0.07, 0.26),
    "deconv/to-rgb": (0.13, 0.40),
    "deconv/fcn8": (0.15, 0.50),
    "deconv/vocoder": (0.09, 0.40),
    "deconv/unet3d": (0.13, 0.29),
    "conv/mobilenet-dw3": (None, 0.14),
    "conv/convnext-dw7": (None, 0.20),
    "conv/mamba-dw4": (None, 0.28),
    "conv/conformer-dw31": (None, 0.14),
    "conv/mednext-dw3": (None, 0.15),
    "conv/bilinear-up": (None, 0.22),
    "conv/resnext": (None, 0.22),
    "conv/hifigan-msd": (None, 0.45),
    "conv/vae-in": (None, 0.70),
    "conv/vae-out": (None, 1.0),
    "conv/deeplab-dilated": (None, 0.65),
    "conv/hifigan-dilated": (None, 0.45),
    "conv/nnunet-body": (None, 1.2),
    "conv/yolo-64": (None, 0.45),
    "conv/resnet-64": (None, 0.11),
    "conv/nnunet-down": (None, 0.40),
    "conv/eegnet": (None, 1.2),
}
MOST_SLICES = 27  # With more taps a sum of slices is slow to compile, and behind `lax` or Torch.


def workload(name: str, layer: Layer, slices: bool = False) -> Workload:
    """`lax` is both a peer and what results are checked against, since compiling takes seconds."""
    contenders: dict[str, Callable] = {OURS: layer.apply}
    contenders["lax"] = functools.partial(peers.on_lax, layer)
    if slices and layer.depthwise and not layer.transposed and math.prod(layer.size) <= MOST_SLICES:
        contenders["jnp, slices"] = functools.partial(peers.slices, layer)
    return Workload(
        name=name,
        description=layer.description,
        arrays=layer.arrays,
        differentiate=(0, 1),
        contenders=contenders,
        reference="lax",
        torch_contenders=peers.in_torch(layer),
        floor=layer.floor,
        target=TARGETS.get(name),
        tolerance=3e-3,  # Products of float32 are rounded to TF32.
        queue_seconds=0.015,
        autotuned=True,
        on_device=True,
    )


def each(layers: Mapping[str, Layer]) -> Iterator[Workload]:
    return (workload(name, layer) for name, layer in layers.items())


def strided() -> Iterator[Workload]:
    return each(STRIDED)


def nearby() -> Iterator[Workload]:
    return each(NEARBY)


def kinds() -> Iterator[Workload]:
    return (workload(name, layer, slices=True) for name, layer in KINDS.items())


def narrow() -> Iterator[Workload]:
    return each(NARROW)


def in_float32() -> Iterator[Workload]:
    return each({f"{n}-f32": dataclasses.replace(row, dtype="float32") for n, row in KINDS.items()})


def planar() -> Iterator[Workload]:
    return each({f"{n}-planar": dataclasses.replace(row, planar=True) for n, row in KINDS.items()})
