"""The static options of region pooling."""

import dataclasses
import enum
import math

import jax
import numpy as np

BYTES = np.dtype(bool), np.dtype("uint8")  # Masks and photographs, which are read as they are.


class Channels(enum.IntEnum):
    """Which channel of the map bin `b` of output channel `k` reads, as in ffi/roi/roi.h."""

    SAME = 0  # k
    BINS_INSIDE = 1  # k * bins + b
    BINS_OUTSIDE = 2  # b * outputs + k


@dataclasses.dataclass(frozen=True)
class Options:
    """The op takes the maps, then the spans and the sources of geometry.py.

    Attributes:
      name: That of the public function, for errors.
      batched: The boxes have an axis of images, and their sources' image index is not read.
      sample_limit: No span has more samples.
    """

    name: str
    bins: tuple[int, int]
    max: bool
    mapping: Channels
    channels_last: bool
    deterministic: bool
    batched: bool = True
    sample_limit: int = 0

    def size(self, features: jax.Array) -> tuple[int, int]:
        """The height and width of a map, whatever axes come before its images."""
        height, width = features.shape[-3:-1] if self.channels_last else features.shape[-2:]
        return height, width

    def channels(self, features: jax.Array) -> int:
        return features.shape[-1 if self.channels_last else -3]

    def result_dtype(self, features: jax.Array) -> np.dtype:
        return np.dtype("float32") if features.dtype in BYTES else features.dtype

    def outputs(self, features: jax.Array) -> int:
        return self.channels(features) // (math.prod(self.bins) if self.mapping else 1)


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static geometry of torchvision's ops."""

    scales: tuple[float, ...]
    ratio: int
    aligned: bool
    canonical: tuple[float, float] = (224, 4)
