"""Checks under JAX's modes."""

import functools
import re
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from jax_ops._src.testing.subject import Check, Function, Subject, in_turn, require, with_gradients


def check_needs_no_promotion(function: Function, *arrays: Any, platform: str | None = None) -> None:
    expected = jax.eval_shape(function, *arrays)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        traced = jax.jit(function).trace(*arrays)
        got = traced.lower(lowering_platforms=(platform,) if platform else None).out_info
    got, expected = ([(a.shape, a.dtype) for a in jax.tree.leaves(t)] for t in (got, expected))
    require(got == expected, f"strict promotion gives {got}, expected {expected}")


def _strict_promotion(subject: Subject) -> None:
    for first, others in ("bfloat16", "float32"), ("float32", "float64"):
        with jax.enable_x64(others == "float64"):
            arrays = subject.cast(first, others)
            check_needs_no_promotion(with_gradients(subject.op), subject.cotangent(arrays), *arrays)


def _debug_nans(subject: Subject) -> None:
    """Eagerly, where it sees every residual."""
    subject.verify(jax.debug_nans(True)(with_gradients(subject.op)))


def _checkify(subject: Subject) -> None:
    def step(*args: Any) -> Any:
        checked = checkify.checkify(with_gradients(subject.op), checkify.all_checks)
        error, results = jax.jit(checked)(*args)
        require(error.get() is None, f"checkify reports: {error.get()}")
        return results

    subject.verify(step)


def _disable_jit(subject: Subject) -> None:
    def step(*args: Any) -> Any:
        with jax.disable_jit():
            return with_gradients(subject.op)(*args)

    subject.verify(step)


def _compile_time_eval(subject: Subject) -> None:
    """On constants, whose results then are concrete, and on traced arrays."""

    def step(*args: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return with_gradients(subject.op)(*args)

    subject.verify(lambda *args: jax.jit(lambda: jax.tree.map(np.asarray, step(*args)))())
    subject.verify(jax.jit(step))


def _on_a_cpu(subject: Subject) -> None:
    """Where no kernel runs, nothing about the kernels may matter."""
    default = functools.partial(subject.function, implementation=None)
    subject.verify(jax.default_device("cpu")(with_gradients(default)))


def _policy(subject: Subject, policy: Function) -> None:
    subject.verify(jax.jit(with_gradients(jax.checkpoint(subject.op, policy=policy))))


def _export(subject: Subject) -> None:
    """With a symbolic batch."""
    (batch,) = jax.export.symbolic_shape("batch")

    def symbolic(array: Any, batched: bool) -> jax.ShapeDtypeStruct:
        shape = (batch, *array.shape[1:]) if batched else array.shape
        return jax.ShapeDtypeStruct(shape, array.dtype)

    def step(*args: Any) -> Any:
        function = jax.jit(with_gradients(subject.op))
        # The default may take other kernels for a batch of unknown size, so export names them.
        types = jax.tree.map(symbolic, args, (subject.batched_results, *subject.batched))
        targets = set(re.findall(r"custom_call @([\w.]+)", function.lower(*args).as_text()))
        while True:
            allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in targets]
            try:
                return jax.export.export(function, disabled_checks=allowed)(*types).call(*args)
            except ValueError as error:
                named = set(re.findall(r"custom_call @([\w.]+)", str(error)))
                if named <= targets:
                    raise
                targets |= named

    subject.verify(step)


CHECKS: dict[str, Check] = {
    "modes/strict_promotion": _strict_promotion,
    "modes/debug_nans": _debug_nans,
    "modes/checkify": _checkify,
    "modes/disable_jit": in_turn(_disable_jit, _compile_time_eval),
    "modes/dots_saveable": lambda s: _policy(s, jax.checkpoint_policies.dots_saveable),
    "modes/everything_saveable": lambda s: _policy(s, jax.checkpoint_policies.everything_saveable),
    "modes/export": in_turn(_on_a_cpu, _export),
}
