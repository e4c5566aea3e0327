"""What was measured of a whole model."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from benchmarks.harness import results
from benchmarks.harness.workload import FLAX, OURS

LOSS_TOLERANCE = 0.02  # Between the two sides, which round bfloat16 differently.


@dataclasses.dataclass(frozen=True)
class Sides:
    """The figures of a model with Flax's layers, and on one of the library's sides."""

    flax: Mapping[str, Any]
    ours: Mapping[str, Any]

    @classmethod
    def find(
        cls, name: str, description: str, saved: Mapping[str, Any], side: str = OURS
    ) -> "Sides | None":
        """Those in a file, if it has both."""
        sides = _sides(saved.get(name), description)
        return cls(sides[FLAX], sides[side]) if {FLAX, side} <= sides.keys() else None

    @property
    def both(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        return self.flax, self.ours

    @property
    def speedup(self) -> float:
        """In time on the device."""
        return results.on_device(self.flax) / results.on_device(self.ours)

    @property
    def agree(self) -> bool:
        """Whether both gave the same loss in each of their first steps."""
        pairs = zip(self.flax["losses"], self.ours["losses"], strict=True)
        return all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs)


def _sides(entry: Mapping[str, Any] | None, description: str) -> dict[str, Any]:
    return entry["sides"] if entry and entry["description"] == description else {}


def merged(old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> dict[str, Any]:
    """A model's entry in a file. A side that was not timed again keeps its figures."""
    return {**new, "sides": _sides(old, new["description"]) | new["sides"]}
