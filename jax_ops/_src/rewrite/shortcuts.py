"""Lets a norm hand its input on to a shortcut, as in `x + f(norm(x))`.

The gradient of `x` is then made whole by the norm's backward kernel. XLA would add the shortcut's
part in a pass of its own, since it cannot fuse that sum into the kernel.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from jax_ops._src.core.checks import FLOATS
from jax_ops._src.rewrite.graph import Node, Step, ancestors
from jax_ops._src.rewrite.plan import Plan
from jax_ops._src.rewrite.rule import Replacement
from jax_ops._src.rewrite.rules.norm import Norm
from jax_ops._src.rewrite.schedule import Task


def _is_shortcut(plan: Plan, task: Task, result: Node) -> bool:
    """Whether the task is a sum that depends on a norm's result, and has a derivative by it.

    To `vmap` and `grad`, what a norm hands on depends on its parameters. Such a sum did already.
    """

    def cuts(node: Node) -> bool:
        constant = (
            node.form.op == "stop_gradient" or getattr(node.aval, "dtype", None) not in FLOATS
        )
        return constant or node.step in plan.bodies or node.position < result.position

    is_sum = isinstance(task.work, Step) and [n.form.op for n in task.outputs] == ["add"]
    return is_sum and result in ancestors(task.outputs, cuts)


def with_shortcuts(plan: Plan, tasks: Sequence[Task]) -> list[Task]:
    changed = list(tasks)
    later: dict[Node, list[Task]] = collections.defaultdict(list)  # The readers of each node.
    for place, task in reversed(list(enumerate(tasks))):
        found = task.work
        if isinstance(found, Replacement) and isinstance(found.part, Norm):
            x, result = task.inputs[0], task.outputs[0]
            shortcuts = later[x] and all(_is_shortcut(plan, t, result) for t in later[x])
            if shortcuts and found.part.can_hand_on and x not in plan.graph.outputs:
                build = functools.partial(found.part.build, hands_on=True)
                work = dataclasses.replace(found, build=build, also=[*found.also, x])
                changed[place] = Task(work, task.inputs, [*task.outputs, x])
        for node in task.inputs:
            later[node].append(task)
    return changed
