"""Times the ops beside their peers: all tables, or the tables and rows that are named."""

import argparse
import functools
import sys
from collections.abc import Sequence

from benchmarks.harness import run, schedule
from benchmarks.ops import tables


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = ", ".join(tables.TABLES)
    parser.add_argument("tables", nargs="*", help=known)
    parser.add_argument("--rows", nargs="+", default=[], help="such as 'xent/*' hinge/2d")
    parser.add_argument("--headline", action="store_true", help="the rows that the README shows")
    parser.add_argument("--no-torch", action="store_true", help="leave out the peers in Torch")
    parser.add_argument("--no-peers", action="store_true", help="time only jax_ops")
    parser.add_argument(
        "--together",
        action="store_true",
        help="compile all tables at once, in one process, as with --rows and --headline",
    )
    parser.add_argument("--limit", type=float, help="the seconds after which a process is given up")
    run.add_options(parser)
    schedule.add_options(parser)
    options = parser.parse_args(arguments)

    if unknown := [name for name in options.tables if name not in tables.TABLES]:
        parser.error(f"there is no table {unknown[0]!r}; there are {known}. For rows, use --rows")
    rows = [*options.rows, *(tables.HEADLINE if options.headline else ())]
    names = options.tables or ([] if rows else list(tables.TABLES))
    groups = {name: tables.TABLES[name] for name in names}
    if rows or options.together:
        try:
            tables.select(names, rows)
        except ValueError as error:
            parser.error(str(error))
        groups = {"the rows": functools.partial(tables.select, names, rows)}
    run.require_kernels()

    if failed := run.Run(
        options.output,
        options.commit or run.commit(),
        peers=not options.no_peers,
        torch=not options.no_torch,
        kernels=options.kernels,
        limit=options.limit,
        workers=options.workers,
        compile_limit=options.compile_limit,
    ).groups(groups):
        sys.exit(f"Something failed in {', '.join(failed)}. The rest is in {options.output}.")
