"""Layers of published architectures, in a half to tune `conv`'s rule on and a held-out half.

No measured time enters the choice:

1. A layer is left out if an earlier architecture or a named row has it, or if the floor of its
   two passes is under `LEAST_FLOOR_MS`, where a call's dispatch would hide it.
2. Each architecture keeps `QUOTA` layers: one of each kind, then a second of each, and so on, in
   the order of a checksum of their descriptions.
3. All that are kept are sorted by kind, and dealt to the two halves in turn.

A layer's name ends in its place among the distinct layers of its architecture.
"""

import collections
import functools
import zlib
from collections.abc import Iterator

from benchmarks.harness.workload import Workload
from benchmarks.ops.conv import architectures, rows
from benchmarks.ops.conv.layer import Layer

LEAST_FLOOR_MS = 0.06
QUOTA = 6


def _kind(layer: Layer) -> tuple[int, ...]:
    windowed = max(layer.size) > 1
    strided, dilated = windowed and max(layer.stride) > 1, max(layer.dilation) > 1
    grouped = layer.groups > 1
    return layer.depthwise, grouped, layer.thin, layer.transposed, dilated, windowed, strided


def _thinned(layers: dict[str, Layer]) -> list[str]:
    found: collections.Counter[tuple[int, ...]] = collections.Counter()
    turns = {}
    for name in sorted(layers, key=lambda name: zlib.crc32(layers[name].description.encode())):
        turns[name] = found[_kind(layers[name])]
        found[_kind(layers[name])] += 1
    return sorted(turns, key=turns.__getitem__)[:QUOTA]


@functools.cache
def halves() -> tuple[dict[str, Layer], dict[str, Layer]]:
    """The tuning half and the held-out half, by name."""
    seen = set(rows.NAMED.values())
    kept: dict[str, Layer] = {}
    for model in architectures.ARCHITECTURES:
        layers = {
            f"{model}/{place}": layer
            for place, layer in enumerate(architectures.layers(model))
            if layer not in seen and layer.floor[1] >= LEAST_FLOOR_MS
        }
        seen.update(layers.values())
        chosen = _thinned(layers)
        kept |= {name: layer for name, layer in layers.items() if name in chosen}
    dealt = sorted(kept, key=lambda name: (_kind(kept[name]), kept[name].rank))[::2]
    return (
        {name: layer for name, layer in kept.items() if name in dealt},
        {name: layer for name, layer in kept.items() if name not in dealt},
    )


def tuning() -> Iterator[Workload]:
    return rows.each(halves()[0])


def held_out() -> Iterator[Workload]:
    return rows.each(halves()[1])
