"""Runs a program with its replacements."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.rewrite.chains import chained
from jax_ops._src.rewrite.graph import Node, Step, ancestors, with_type
from jax_ops._src.rewrite.plan import Plan
from jax_ops._src.rewrite.rule import Replacement
from jax_ops._src.rewrite.schedule import Task, schedule


def run(plan: Plan, implementation: Implementation, *args: Any) -> list[Any]:
    values = plan.graph.given | dict(zip(plan.graph.inputs, args, strict=True))
    tasks = schedule(plan)
    for task in chained(plan, tasks) if plan.chains and implementation != "xla" else tasks:
        results: Sequence[Any] = [values[node] for node in task.inputs]
        if isinstance(task.work, Replacement):
            values.update(zip(task.work.inputs, results, strict=True))
            results = _replaced(plan, task, task.work, values, implementation)
        elif task.work and plan.changes(task.work):
            results = _with_new_bodies(task.work, plan.bodies[task.work], implementation, results)
        elif task.work:
            results = task.work.bind(*results)
        values.update(zip(task.outputs, results, strict=True))
    return [values[node] for node in plan.graph.outputs]


def _replaced(
    plan: Plan,
    task: Task,
    found: Replacement,
    values: dict[Node, Any],
    implementation: Implementation,
) -> list[Any]:
    root = task.outputs[0]
    assert root.step is not None
    try:
        with root.step.context(), root.step.equation.ctx.manager:
            made = found.build({node: values[node] for node in found.inputs}, implementation)
            arrays = dict(zip((root, *found.also), made, strict=True))
            return [with_type(arrays[n], n.aval) if n.aval else arrays[n] for n in task.outputs]
    except Exception as error:  # An op has limits that `lax` has not, in sizes and in shardings.
        if implementation == "cuda":
            raise
        reason = f"the op does not take it: {str(error).partition(chr(10))[0]}"
        verdict = plan.verdicts[found.subject]
        plan.verdicts[found.subject] = verdict._replace(call=None, reason=reason)
    return _as_it_was(task.outputs, dict(values))


def _as_it_was(nodes: Sequence[Node], values: dict[Node, Any]) -> list[Any]:
    values |= {node: None for node in nodes if not node.aval}
    for node in ancestors(nodes, values.__contains__):
        step, args = node.step, [values[source] for source in node.sources]
        if step and step.inside is None:
            values.update(zip(step.outputs, step.bind(*args), strict=True))
        else:
            values[node] = args[0]
    return [values[node] for node in nodes]


def _with_new_bodies(
    step: Step, bodies: dict[str, list[Plan]], implementation: Implementation, args: Sequence[Any]
) -> Sequence[Any]:
    params = step.equation.params
    if step.equation.primitive.name == "shard_map":  # Only it can give its body the mesh's axes.
        body = functools.partial(run, bodies["jaxpr"][0], implementation)
        return step.on_shards(lambda *shards: tuple(body(*shards)), params["out_specs"], *args)
    changed = {}
    for name, plans in bodies.items():
        with step.equation.ctx.manager:
            programs = tuple(_rewritten(plan, implementation) for plan in plans)
        changed[name] = programs if isinstance(params[name], tuple) else programs[0]
    return step.bind(*args, **changed)


def _rewritten(plan: Plan, implementation: Implementation) -> Any:
    """A jaxpr with the same types, and closed if the plan's is."""
    body = functools.partial(run, plan, implementation)
    types = [node.aval for node in plan.graph.inputs]
    program = jax.make_jaxpr(body)(*types)
    if program.consts:  # A primitive has no place for new constants, but a `jit` keeps its own.
        with jax.disable_jit(False):
            program = jax.make_jaxpr(jax.jit(body))(*types)
    return program if hasattr(plan.program, "consts") else program.jaxpr
