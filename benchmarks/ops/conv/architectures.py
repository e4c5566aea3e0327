"""The convolutions of published architectures, from their configurations, in training batches.

A stage has two blocks here at most, since later ones repeat the second. Layers that act on pooled
features, such as squeeze-and-excitation, are left out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.ops.conv.layer import Layer, Shape, Sizes


@dataclasses.dataclass
class Network:
    """Follows the shape of an array through a network, and lists the convolutions on the way."""

    batch: int
    image: Shape
    channels: int
    layers: list[Layer] = dataclasses.field(default_factory=list)

    def branch(self, outputs: int, *window: Any, **options: Any) -> Layer:
        """A layer beside the main path, with the last arguments of `Layer.of`."""
        layer = Layer.of(self.batch, self.image, self.channels, outputs, *window, **options)
        self.layers.append(layer)
        return layer

    def conv(self, outputs: int, *window: Any, **options: Any) -> None:
        self.image, self.channels = self.branch(outputs, *window, **options).result_image, outputs

    def depthwise(self, *window: Any, **options: Any) -> None:
        self.conv(self.channels, *window, groups=self.channels, **options)

    def bottleneck(self, inner: int, outputs: int, size: int, stride: Sizes, **more: int) -> None:
        if inner != self.channels:
            self.conv(inner, 1)
        self.conv(inner, size, stride, **more)
        self.conv(outputs, 1)

    def stage(self, inner: int, outputs: int, stride: Sizes, **more: int) -> None:
        """Residual bottlenecks, the first with a projection as its shortcut."""
        self.branch(outputs, 1, stride)
        self.bottleneck(inner, outputs, 3, stride, **more)
        self.bottleneck(inner, outputs, 3, 1, **more)


def _resnet(net: Network, width: int = 64, groups: int = 1, stages: int = 4) -> None:
    net.conv(64, 7, 2)
    net.image = tuple(-(-n // 2) for n in net.image)  # Max pooling.
    for i in range(stages):
        net.stage(width << i, 256 << i, 2 if i else 1, groups=groups)


def _resnext(net: Network) -> None:
    _resnet(net, 128, 32)


def _regnet(net: Network) -> None:
    net.conv(32, 3, 2)
    for width in (96, 192, 432, 1008):
        net.stage(width, width, 2, groups=width // 48)


def _inverted(net: Network, stages: Sequence[tuple[int, int, int, int]]) -> None:
    """Each stage is its channels, window, stride and number of blocks."""
    net.conv(32, 3, 2)
    net.bottleneck(32, 16, 3, 1, groups=32)
    for outputs, size, stride, blocks in stages:
        for step in (stride, 1)[:blocks]:
            net.bottleneck(6 * net.channels, outputs, size, step, groups=6 * net.channels)
    net.conv(1280, 1)


def _mobilenet(net: Network) -> None:
    early = (24, 3, 2, 2), (32, 3, 2, 3), (64, 3, 2, 4)
    _inverted(net, (*early, (96, 3, 1, 3), (160, 3, 2, 3), (320, 3, 1, 1)))


def _efficientnet(net: Network) -> None:
    early = (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3)
    _inverted(net, (*early, (112, 5, 1, 3), (192, 5, 2, 4), (320, 3, 1, 1)))


def _convnext(net: Network) -> None:
    for width, patch in ((96, 4), (192, 2), (384, 2), (768, 2)):
        net.conv(width, patch, patch, 0)
        net.depthwise(7)


def _deeplab(net: Network) -> None:
    """With an output stride of 8, and the grid (1, 2, 4) in the last stage."""
    _resnet(net, stages=2)
    net.stage(256, 1024, 1, dilation=2)
    for rate in (4, 8, 16):
        net.bottleneck(512, 2048, 3, 1, dilation=rate)
    for rate in (12, 24, 36):
        net.branch(256, 3, dilation=rate)
    net.conv(256, 1)
    net.conv(21, 1)


def _autoencoder(net: Network) -> None:
    def level(width: int) -> None:
        if width != net.channels:
            net.branch(width, 1)
        net.conv(width, 3)
        net.conv(width, 3)

    net.conv(128, 3)
    for width in (128, 256, 512):
        level(width)
        net.image = tuple(n + 1 for n in net.image)  # It pads one end itself.
        net.conv(width, 3, 2, 0)
    level(512)
    net.branch(8, 3)
    net.channels = 4
    net.conv(512, 3)
    for width in (512, 256, 128):
        net.image = tuple(2 * n for n in net.image)
        net.conv(net.channels, 3)
        level(width)
    net.conv(3, 3)


def _hifigan(net: Network) -> None:
    net.conv(512, 7)
    for rate in (8, 8, 2, 2):
        net.conv(net.channels // 2, 2 * rate, rate, rate // 2, transposed=True)
        for size in (3, 7, 11):
            for dilation in (1, 3, 5):
                net.conv(net.channels, size, dilation=dilation)
    net.conv(1, 7)


def _hifigan_critics(net: Network) -> None:
    """The discriminator of the finest scale, and that of the period 5."""
    (samples,) = net.image
    net.conv(128, 15)
    for outputs, stride in ((128, 2), (256, 2), (512, 4), (1024, 4), (1024, 1)):
        net.conv(outputs, 41, stride, groups=4 if outputs == 128 else 16)
    net.conv(1024, 5)
    net.conv(1, 3)
    net.image, net.channels = (-(-samples // 5), 5), 1
    for outputs in (32, 128, 512, 1024):
        net.conv(outputs, (5, 1), (3, 1))
    net.conv(1024, (5, 1))
    net.conv(1, (3, 1))


def _wav2vec(net: Network) -> None:
    for size, stride in ((10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2):
        net.conv(512, size, stride, 0)
    net.channels = 768
    net.conv(768, 128, 1, 64, groups=16)


def _tasnet(net: Network) -> None:
    net.conv(512, 16, 8, 0)
    net.conv(128, 1)
    for i in range(8):
        net.bottleneck(512, 128, 3, 1, dilation=2**i, groups=512)
    net.branch(2 * 512, 1)  # A mask for each of two speakers.
    net.channels = 512
    net.conv(1, 16, 8, 0, transposed=True)


def _x3d(net: Network) -> None:
    net.conv(24, (1, 3, 3), (1, 2, 2))
    net.depthwise((5, 1, 1))
    for width in (24, 48, 96, 192):
        net.stage(width * 9 // 4, width, (1, 2, 2), groups=width * 9 // 4)
    net.conv(432, 1)


def _r2plus1d(net: Network) -> None:
    net.conv(45, (1, 7, 7), (1, 2, 2))
    net.conv(64, (3, 1, 1))
    for width, first in ((64, 1), (128, 2), (256, 2), (512, 2)):
        if first > 1:
            net.branch(width, 1, first)
        for stride in (first, 1):
            # As many parameters as a 3 x 3 x 3 layer would have.
            middle = 27 * net.channels * width // (9 * net.channels + 3 * width)
            net.conv(middle, (1, 3, 3), (1, stride, stride))
            net.conv(width, (3, 1, 1), (stride, 1, 1))


def _nnunet(net: Network) -> None:
    widths = 32, 64, 128, 256, 320, 320
    for i, width in enumerate(widths):
        net.conv(width, 3, 2 if i else 1)
        net.conv(width, 3)
    for width in widths[-2::-1]:
        net.conv(width, 2, 2, 0, transposed=True)
        net.channels *= 2  # The skip connection.
        net.conv(width, 3)
    net.conv(3, 1)


def _mednext(net: Network) -> None:
    def block(outputs: int, stride: int = 1, transposed: bool = False) -> None:
        net.depthwise(3, stride, transposed=transposed)
        net.conv(2 * net.channels, 1)
        net.conv(outputs, 1)

    net.conv(32, 1)
    for _ in range(4):
        block(net.channels)
        block(2 * net.channels, 2)
    block(net.channels)
    for _ in range(4):
        block(net.channels // 2, 2, transposed=True)
        net.image = tuple(n + 1 for n in net.image)  # It pads to twice the size.


# The batch, image and channels of the input, and what follows.
ARCHITECTURES: dict[str, tuple[int, Shape, int, Callable[[Network], None]]] = {
    "resnet50": (128, (224, 224), 3, _resnet),
    "resnext50": (128, (224, 224), 3, _resnext),
    "regnetx-3.2gf": (128, (224, 224), 3, _regnet),
    "mobilenet-v2": (128, (224, 224), 3, _mobilenet),
    "efficientnet-b0": (128, (224, 224), 3, _efficientnet),
    "convnext-t": (128, (224, 224), 3, _convnext),
    "deeplab-v3": (8, (513, 513), 3, _deeplab),
    "sd-vae": (8, (256, 256), 3, _autoencoder),
    "hifigan-v1": (64, (32,), 80, _hifigan),
    "hifigan-critics": (64, (8192,), 1, _hifigan_critics),
    "wav2vec2-base": (8, (250_000,), 1, _wav2vec),
    "conv-tasnet": (16, (32_000,), 1, _tasnet),
    "x3d-m": (16, (16, 224, 224), 3, _x3d),
    "r2plus1d-18": (16, (16, 112, 112), 3, _r2plus1d),
    "nnunet": (2, (128, 128, 128), 4, _nnunet),
    "mednext-s": (2, (128, 128, 128), 1, _mednext),
}


def layers(name: str) -> list[Layer]:
    """The distinct layers of an architecture, from its input to its output."""
    batch, image, channels, build = ARCHITECTURES[name]
    build(net := Network(batch, image, channels))
    return list(dict.fromkeys(net.layers))
