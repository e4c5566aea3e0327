"""What a rule gives."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite.graph import Node
from jax_ops._src.rewrite.term import Term, Values


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    """A call that can take the place of a part of the program.

    Attributes:
      subject: The node that stands for this work. `explain` has one entry for each.
      call: The call as text.
      inputs: All that `build` reads. The first is the data.
      build: Gives the array of the rule's root and those of `also`, each in its node's shape.
      also: Nodes on the way whose other readers can have the op's results.
      part: What chains.py has to know of a convolution or a batch norm.
    """

    subject: Node
    call: str
    inputs: Sequence[Node]
    build: Callable[[Values, Implementation], Sequence[jax.Array]]
    also: Sequence[Node] = ()
    part: Any = None


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Work of the rule's kind that has to stay as it is."""

    subject: Node
    reason: str


Found = Iterator[Replacement | Refusal]
# Lists the ways to compute a term, the best first. The first one that suits the program is taken.
Rule = Callable[[Term], Found]


def call(name: str, **options: Any) -> str:
    """A call as text. Options that are None are left out, and `...` stands for an array."""
    texts = {
        key: "..." if value is ... else repr(value).replace("'", '"')
        for key, value in options.items()
        if value is not None
    }
    return f"{name}({', '.join(f'{key}={text}' for key, text in texts.items())})"
