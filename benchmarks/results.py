"""Reads recorded results, and judges each row against its fastest peer."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.measure import LONG_MS
from benchmarks.tables import TABLES
from benchmarks.workload import FLAX, OURS, REFERENCE, Pair, Target

FOLDER = Path(__file__).parent / "results" / "h100"
TIE = 1.03  # Repeats of a run differ by about as much.
LOSS_TOLERANCE = 0.02  # Between the two sides of a model, which round bfloat16 differently.
VERDICTS = AHEAD, LEVEL, BEHIND = "ahead", "level", "behind"


def judge(ours: float, theirs: float) -> str:
    """Where one time stands against another."""
    return AHEAD if theirs > TIE * ours else BEHIND if ours > TIE * theirs else LEVEL


def on_device(figures: Mapping[str, float]) -> float:
    """A call's time on the device.

    That is the sum of its kernels' durations, unless they overlap, as when cuDNN gives each group
    a stream. It is never more than the queued time.
    """
    return min(figures["ms"], figures.get("device_ms", math.inf))


def pair(values: Iterable[float], form: str = ".3g") -> str:
    return " / ".join(format(value, form) for value in values)


@dataclasses.dataclass(frozen=True)
class Row:
    """A workload's results. `contenders` holds the figures of each contender and pass."""

    name: str
    description: str
    floor: Pair
    target: Target | None
    contenders: Mapping[str, Mapping[str, Mapping[str, float]]]

    @classmethod
    def of(cls, name: str, saved: Mapping[str, Any]) -> "Row":
        return cls(name, **saved)

    @property
    def peers(self) -> list[str]:
        return [who for who in self.contenders if who != REFERENCE and not who.startswith(OURS)]

    def queued_ms(self, who: str, which: str) -> float:
        return self.contenders[who][which]["ms"]

    def ms(self, who: str, which: str) -> float:
        """The time to compare: that on the device if every quick contender has one."""
        figures, every = self.contenders[who][which], [c[which] for c in self.contenders.values()]
        profiled = self.peers and all("device_ms" in f or f["ms"] >= LONG_MS for f in every)
        return on_device(figures) if profiled else figures["ms"]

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


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of one whole run, and the card, versions, date and commit of that run."""

    setting: Mapping[str, str]
    rows: list[Row]


@dataclasses.dataclass(frozen=True)
class Model:
    """A whole model's results. `sides` holds the figures with Flax's layers and with ours."""

    description: str
    target: float
    sides: Mapping[str, Mapping[str, Any]]

    @property
    def speedup(self) -> float:
        return self.sides[FLAX]["ms"] / self.sides[OURS]["ms"]

    @property
    def agrees(self) -> bool:
        """Whether both sides gave the same loss in each of their first steps."""
        pairs = zip(self.sides[FLAX]["losses"], self.sides[OURS]["losses"], strict=True)
        return all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs)


def models(saved: Mapping[str, Any]) -> dict[str, Model]:
    """Those of which both sides were timed."""
    return {name: Model(**model) for name, model in saved.items() if len(model["sides"]) == 2}


def read(path: Path) -> Any:
    """The contents of a JSON file, which are empty if it is absent."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def save(contents: Mapping[str, Any], path: Path) -> None:
    """Never leaves half a file, even if the process is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def load(folder: Path = FOLDER) -> dict[str, Table]:
    """The tables that a folder has, by name."""
    tables = {}
    for name in TABLES:
        if saved := read(path := folder / f"{name}.json"):
            if not saved["whole"]:
                raise ValueError(f"{path} is from a partial run, but a table needs a whole one")
            rows = [Row.of(*item) for item in saved["rows"].items()]
            tables[name] = Table(saved["setting"], rows)
    return tables
