"""What `explain` gives."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ops._src.rewrite.graph import Step

FRAMEWORKS = ("jax", "jax_ops", "flax", "equinox", "haiku", "optax")


class Entry(NamedTuple):
    """A piece of work that a rule has found."""

    rule: str
    """The rule's name, as `skip` takes it."""
    source: str
    """The file and line that asked for the work."""
    call: str | None
    """The call that took its place, or None."""
    reason: str | None
    """Why it was left as it is, or None."""


class Explanation(tuple[Entry, ...]):
    """Entries in the order of the program. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No rule finds anything in this function."
        rows = [("rule", "source", "call")]
        rows += [(e.rule, e.source, e.call or f"left as it is: {e.reason}") for e in self]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{a:<{first}}  {b:<{second}}  {c}" for a, b, c in rows)


def _is_users(file: str) -> bool:
    modules = (sys.modules[name] for name in FRAMEWORKS if name in sys.modules)
    if file.startswith(tuple(folder + os.sep for module in modules for folder in module.__path__)):
        return False
    return "-packages" in file or not file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def source(steps: Sequence[Step]) -> str:
    """The innermost line outside the frameworks, of a step and the calls around it.

    JAX traces a framework's jitted function once, so its steps remember only its first caller.
    """
    start = 0
    for place, step in enumerate(steps):
        if place and step.equation.primitive.name == "jit":
            file = step.equation.params["jaxpr"].jaxpr.debug_info.func_filename
            start = start if file and _is_users(file) else place
            if start != place:
                break
    for step in steps[start:]:
        traceback: Any = step.equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if _is_users(frame.file_name):
                return f"{frame.file_name}:{frame.line_num}"
    return "unknown"
