"""The parts of the report's Markdown tables."""

from collections.abc import Sequence

from tabulate import tabulate

from benchmarks.results import BEHIND, LEVEL, TIE, Row

Line = dict[str, str]
NOT_RECORDED = "No run of these is recorded yet."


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
