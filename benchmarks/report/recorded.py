"""The recorded results, by table."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import Row
from benchmarks.harness.workload import Workload
from benchmarks.ops.tables import TABLES


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows that have a record, and the workloads that have none."""

    rows: list[Row]
    untimed: list[Workload] = dataclasses.field(default_factory=list)


Tables = Mapping[str, Table]


def load(folder: Path = results.FOLDER) -> dict[str, Table]:
    saved = results.recorded(folder)
    tables = {name: Table([]) for name in TABLES}
    for name, table in tables.items():
        for workload in TABLES[name]():
            if row := Row.find(workload, saved):
                table.rows.append(row)
            else:
                table.untimed.append(workload)
    return tables


def rows(tables: Tables) -> list[Row]:
    return [row for table in tables.values() for row in table.rows]


def untimed(tables: Tables) -> list[Workload]:
    return [workload for table in tables.values() for workload in table.untimed]
