"""A network in Equinox, whose layers take one example with its channels first."""

from types import ModuleType
from typing import Any

import equinox as eqx
import jax
from flax import nnx

from benchmarks.models.networks import CLASSES


def _normed(channels: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
    key = jax.random.key(0)  # The benchmark draws the parameters itself.
    conv = eqx.nn.Conv2d(channels, outputs, size, stride, size // 2, use_bias=False, key=key)
    return [conv, eqx.nn.GroupNorm(32, outputs)]


class Bottleneck(eqx.Module):
    path: eqx.nn.Sequential
    shortcut: eqx.nn.Sequential

    def __init__(self, channels: int, width: int, stride: int) -> None:
        relu = eqx.nn.Lambda(jax.nn.relu)
        first, second = _normed(channels, width, 1), _normed(width, width, 3, stride)
        self.path = eqx.nn.Sequential([*first, relu, *second, relu, *_normed(width, 4 * width, 1)])
        same = channels == 4 * width
        self.shortcut = eqx.nn.Sequential([] if same else _normed(channels, 4 * width, 1, stride))

    def __call__(self, x: jax.Array, *, key: Any = None) -> jax.Array:
        return jax.nn.relu(self.path(x) + self.shortcut(x))


def _resnet50() -> eqx.nn.Sequential:
    path = [*_normed(3, 64, 7, 2), eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks, first in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first, *[1] * (blocks - 1)):
            path, channels = [*path, Bottleneck(channels, width, stride)], 4 * width
    head = eqx.nn.Linear(channels, CLASSES, key=jax.random.key(0))
    return eqx.nn.Sequential([*path, eqx.nn.Lambda(lambda x: x.mean((1, 2))), head])


class GroupNormResNet50(nnx.Module):
    """Wu and He 2018. NNX only holds the float32 parameters, so that all models share one step."""

    def __init__(self, _: ModuleType) -> None:
        arrays, rest = eqx.partition(_resnet50(), eqx.is_array)
        leaves, structure = jax.tree.flatten_with_path(arrays)
        self.parameters = nnx.List(nnx.Dict({path[-1].name: nnx.Param(a)}) for path, a in leaves)
        self.assemble = nnx.static(
            lambda leaves: eqx.combine(jax.tree.unflatten(structure, leaves), rest)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        leaves = [p[...].astype(x.dtype) for entry in self.parameters for p in entry.values()]
        return jax.vmap(self.assemble(leaves))(x)
