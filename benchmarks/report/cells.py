"""The parts of the report's Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

from benchmarks.harness.results import BEHIND, LEVEL, TIE, Row
from benchmarks.harness.workload import Workload

Line = dict[str, str]
NOT_RECORDED = "No run of these is recorded yet."
NOT_TIMED = "not timed"
CARD = "NVIDIA H100 80GB HBM3"  # That of the floors and the targets.


def table(lines: Sequence[Line]) -> str:
    """A column that only some lines have keeps its place among the others."""
    if not lines:
        return NOT_RECORDED
    columns: list[str] = []
    for line in lines:
        place = 0
        for key in line:
            if key not in columns:
                columns.insert(place, key)
            place = columns.index(key) + 1
    cells = [[line.get(column, "") for column in columns] for line in lines]
    return tabulate(cells, columns, "github", disable_numparse=True)


def card(setting: Mapping[str, str]) -> str:
    """The short name, such as H100."""
    return setting["device"].removeprefix("NVIDIA ").partition(" ")[0]


def other_cards(settings: Iterable[Mapping[str, str]]) -> str:
    """The mark for figures that are not from `CARD`."""
    cards = dict.fromkeys(setting["device"] for setting in settings)
    return f" (on an {' and an '.join(cards)})" if cards.keys() - {CARD} else ""


def label(row: Row) -> str:
    return f"`{row.name}`" + other_cards([row.setting])


def untimed(workload: Workload) -> Line:
    return {"Row": f"`{workload.name}`", "Shape": workload.description, "Speed-up": NOT_TIMED}


def ms(time: float) -> str:
    return f"{time:.3g}"


def factor(times: float) -> str:
    """With three digits, trailing zeros included."""
    return f"{times:#.3g}".removesuffix(".") + "x"


def speedup(row: Row, which: str) -> str:
    if not row.peers:
        return "no peer"
    marks = {LEVEL: " (tie)", BEHIND: " (**behind**)"}
    return factor(row.speedup(which)) + marks.get(row.verdict(which) or "", "")


def shortfall(over: float) -> str:
    """The mark for a time that is `over` times its target."""
    return " (**missed**)" if over > TIE else " (tie)" if over > 1 else ""
