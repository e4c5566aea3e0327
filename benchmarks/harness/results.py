"""Files of results, and a row's standing against its fastest peer.

A file maps the name of each row or model to what was measured, with the card, versions, date and
commit of its own run. The recorded results are such files too, one for each table.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness.measure import LONG_MS
from benchmarks.harness.workload import OURS, REFERENCE, Workload

FOLDER = Path(__file__).parents[1] / "results" / "h100"
TIE = 1.03  # Repeats of a run differ by about as much.
VERDICTS = AHEAD, LEVEL, BEHIND = "ahead", "level", "behind"


def judge(ours: float, theirs: float) -> str:
    """Where one time stands against another."""
    return AHEAD if theirs > TIE * ours else BEHIND if ours > TIE * theirs else LEVEL


def on_device(figures: Mapping[str, float]) -> float:
    """A call's time on the device, but no more than its queued time.

    The profiler slows the host, so that streams which otherwise run side by side may take turns.
    """
    return min(figures["ms"], figures.get("device_ms", math.inf))


def pair(values: Iterable[float], form: str = ".3g") -> str:
    return " / ".join(format(value, form) for value in values)


@dataclasses.dataclass(frozen=True)
class Row:
    """A workload's results. `contenders` holds the figures of each contender and pass."""

    workload: Workload
    setting: Mapping[str, str]
    contenders: Mapping[str, Mapping[str, Mapping[str, float]]]

    @classmethod
    def find(cls, workload: Workload, saved: Mapping[str, Any]) -> "Row | None":
        """The workload's row in a file, unless other work was timed under its name."""
        entry = saved.get(workload.name)
        if entry is None or entry["description"] != workload.description:
            return None
        return cls(workload, entry["setting"], entry["contenders"])

    @property
    def entry(self) -> dict[str, Any]:
        """What a file holds under the row's name."""
        described = {"description": self.workload.description}
        return described | {"setting": self.setting, "contenders": self.contenders}

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def peers(self) -> list[str]:
        return [who for who in self.contenders if who != REFERENCE and not who.startswith(OURS)]

    def is_profiled(self, which: str) -> bool:
        """Whether every quick contender has a time on the device."""
        every = (own[which] for own in self.contenders.values())
        return all("device_ms" in figures or figures["ms"] >= LONG_MS for figures in every)

    def queued_ms(self, who: str, which: str) -> float:
        return self.contenders[who][which]["ms"]

    def ms(self, who: str, which: str) -> float:
        """The time to compare."""
        if self.workload.on_device and self.is_profiled(which):
            return on_device(self.contenders[who][which])
        return self.queued_ms(who, which)

    def fastest_peer(self, which: str) -> str:
        return min(self.peers, key=lambda who: self.ms(who, which))

    def peer_ms(self, which: str) -> float:
        return self.ms(self.fastest_peer(which), which)

    def best_of(self, family: str, which: str) -> float | None:
        """The least time of the peers whose names start so, such as Torch in each layout."""
        times = (self.ms(who, which) for who in self.peers if who.startswith(family))
        return min(times, default=None)

    def speedup(self, which: str) -> float:
        return self.peer_ms(which) / self.ms(OURS, which)

    def verdict(self, which: str) -> str | None:
        """One of `VERDICTS`, or None for a row without a peer."""
        return judge(self.ms(OURS, which), self.peer_ms(which)) if self.peers else None


def read(path: Path) -> dict[str, Any]:
    """The contents of a file, which are empty if it is absent."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def save(contents: Mapping[str, Any], path: Path) -> None:
    """Never leaves half a file, even if the process is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def recorded(folder: Path = FOLDER) -> dict[str, Any]:
    """The contents of all of a folder's files."""
    return {name: entry for path in folder.glob("*.json") for name, entry in read(path).items()}
