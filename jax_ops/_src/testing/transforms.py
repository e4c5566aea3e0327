"""Checks under JAX's transformations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

from jax_ops._src.testing.comparison import assert_close, is_floating, measure
from jax_ops._src.testing.subject import (
    Check,
    Function,
    NotApplicable,
    Subject,
    in_turn,
    looped,
    of_floats,
    total,
    with_gradients,
)


def _compiles_once(subject: Subject) -> None:
    arrays = jax.device_put(subject.arrays)
    first = subject.op(*arrays)
    with jax.no_tracing():
        second = subject.op(*arrays)
    expected, _ = subject.expected(subject.cotangent(subject.arrays), subject.arrays)
    assert_close((first, second), (expected, expected))


def _each_gradient(subject: Subject) -> None:
    def step(cotangent: Any, *arrays: np.ndarray) -> tuple:
        def loss(*arrays: jax.Array) -> jax.Array:
            return total(subject.op(*arrays), cotangent)

        gradients = [jax.jit(jax.grad(loss, i))(*arrays) for i in subject.floats]
        return subject.op(*arrays), gradients

    subject.verify(step)


def vmap_choices(subject: Subject) -> list[tuple[int | None, ...]]:
    """Axes that map each argument alone, then all of them."""
    places = range(len(subject.arrays))
    alone = [tuple(0 if i == place else None for i in places) for place in places]
    return list(dict.fromkeys([*alone, (0,) * len(places)]))


def _vmap_of_grad(subject: Subject) -> None:
    cotangent = subject.cotangent(subject.arrays)
    for axes in vmap_choices(subject):
        arrays, truth = subject.stacked(axes), looped(subject.truth, axes, summed=False)
        got = jax.jit(jax.vmap(with_gradients(subject.op), (None, *axes)))(cotangent, *arrays)
        assert_close(got, subject.expected(cotangent, arrays, truth))


def _verify_mapped(subject: Subject, mapped: Function, axes: Sequence[int | None]) -> None:
    arrays, cotangent = subject.stacked(axes), subject.cotangent(subject.arrays, 3)
    got = jax.jit(with_gradients(mapped))(cotangent, *arrays)
    assert_close(got, subject.expected(cotangent, arrays, looped(subject.truth, axes, summed=True)))


def _grad_of_vmap(subject: Subject) -> None:
    for axes in vmap_choices(subject):
        _verify_mapped(subject, jax.vmap(subject.op, axes), axes)


def _nested_vmap(subject: Subject, outer: int, inner: int) -> None:
    """The outer axis maps one argument, and the inner another along its last axis."""
    count = len(subject.arrays)
    if outer % count == inner % count or outer >= count:
        raise NotApplicable
    outers = [0 if i == outer % count else None for i in range(count)]
    inners = [-1 if i == inner % count else None for i in range(count)]
    arrays = subject.stacked(inners)
    arrays[outer] = subject.stacked(outers, 2)[outer]

    def nested(function: Function) -> Function:
        return jax.vmap(jax.vmap(function, inners), outers)

    def expected(cotangent: Any, summed: bool) -> Any:
        truth = looped(looped(subject.truth, inners, summed=summed), outers, summed=summed)
        return subject.expected(cotangent, arrays, truth)

    shared, own = subject.cotangent(subject.arrays), subject.cotangent(subject.arrays, 2, 3)
    per_example = nested(functools.partial(with_gradients(subject.op), shared))
    assert_close(jax.jit(per_example)(*arrays), expected(shared, False))
    assert_close(jax.jit(with_gradients(nested(subject.op)))(own, *arrays), expected(own, True))


def _scan(subject: Subject) -> None:
    def scanned(*arrays: jax.Array) -> Any:
        def body(_: None, i: jax.Array) -> tuple:
            pairs = zip(arrays, subject.batched, strict=True)
            return None, subject.op(*(a[i] if batched else a for a, batched in pairs))

        return jax.lax.scan(body, None, jnp.arange(3))[1]

    _verify_mapped(subject, scanned, subject.batch_axes)


def _is_refusal(subject: Subject, error: TypeError) -> bool:
    return subject.implementation == "cuda" and "pass implementation=None" in str(error)


def _floating_results(function: Function) -> Function:
    return lambda *arrays: list(filter(is_floating, jax.tree.leaves(function(*arrays))))


def _finite_differences(subject: Subject) -> None:
    with jax.enable_x64():
        wide = subject.cast("float64", "float64")
        op, arrays = of_floats(_floating_results(subject.op), wide, subject.varied)
        op = jax.jit(op)
        try:
            check_grads(op, arrays, 2, ["fwd", "rev"], eps=1e-7)
        except TypeError as error:
            if not _is_refusal(subject, error):
                raise
            check_grads(op, arrays, 1, ["rev"], eps=1e-7)


def _derivative(subject: Subject, derivative: Function) -> None:
    """Forward mode or a second derivative: that of the reference, or a refusal with a remedy."""
    arrays = subject.resized(1)

    def of_x(function: Function) -> Function:
        return of_floats(_floating_results(function), arrays, subject.varied[:1])[0]

    def of(function: Function, x: Any, weights: Any) -> Any:
        def loss(x: Any) -> Any:
            pairs = zip(weights, of_x(function)(x), strict=True)
            return sum((weight * jnp.sin(result)).sum() for weight, result in pairs)

        return derivative(loss)(x)

    x, ours = arrays[subject.varied[0]], functools.partial(of, subject.op)
    # `measure` disturbs these, and so finds the terms of cotangents that cancel, as in a norm.
    ones = [np.ones(r.shape, r.dtype) for r in jax.eval_shape(of_x(subject.reference), x)]
    expected = None
    for function in (jax.jit(ours), ours)[: 1 + (subject.implementation == "cuda")]:
        try:
            got = function(x, ones)
        except TypeError as error:
            if not _is_refusal(subject, error):
                raise
        else:
            theirs = jax.jit(functools.partial(of, subject.reference))
            expected = expected or [measure(theirs, x, ones)]
            assert_close(got, expected)


def _derivative_rule(subject: Subject, shared_tangent: bool) -> None:
    """A loss's own rule differentiates the op, and `grad(vmap(loss))` then maps that derivative."""
    place = subject.floats[0]
    of_first, (first,) = of_floats(subject.op, subject.arrays, [place])
    shifts = np.array([0.5, -0.25, 0] if shared_tangent else [0, 0, 0], first.dtype)
    op = jax.custom_jvp(lambda x, shift: of_first(x + shift))
    op.defjvp(lambda at, along: jax.jvp(lambda x: of_first(x + at[1]), at[:1], along[:1]))
    x, axis = (first, None) if shared_tangent else (np.stack([first] * 3), 0)

    def truth(cotangent: Any, *arrays: np.ndarray) -> tuple:
        shifted = np.stack([arrays[place] + shift for shift in shifts])
        axes = [0 if i == place else None for i in range(len(arrays))]
        loop = looped(subject.truth, axes, summed=True)
        result, gradients = loop(cotangent, *arrays[:place], shifted, *arrays[place + 1 :])
        return result, gradients[0].sum(0) if shared_tangent else gradients[0]

    cotangent = subject.cotangent(subject.arrays, 3)
    got = jax.jit(with_gradients(lambda x: jax.vmap(op, (axis, 0))(x, shifts)))(cotangent, x)
    assert_close(got, subject.expected(cotangent, subject.arrays, truth))


def _own_vjp(subject: Subject) -> None:
    """Inside both rules of the caller's `custom_vjp`."""
    function, arrays = of_floats(_floating_results(subject.op), subject.arrays)
    op = jax.custom_vjp(function)
    op.defvjp(lambda *a: (function(*a), a), lambda a, c: jax.vjp(function, *a)[1](c))
    cotangent = subject.cotangent(subject.arrays)
    _, gradients = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close(gradients, subject.expected(cotangent, subject.arrays)[1])


def _pullback_between_programs(subject: Subject) -> None:
    """As in a pipeline: one program makes the residuals, and another applies a constant."""
    function, arrays = of_floats(_floating_results(subject.op), subject.arrays)
    cotangent = subject.cotangent(subject.arrays)
    structure = jax.tree.structure(jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], *arrays))
    residuals = jax.jit(lambda *a: jax.tree.leaves(jax.vjp(function, *a)[1]))(*arrays)
    floating = list(filter(is_floating, jax.tree.leaves(cotangent)))
    gradients = jax.jit(lambda kept: jax.tree.unflatten(structure, kept)(floating))(residuals)
    assert_close(gradients, subject.expected(cotangent, subject.arrays)[1])


def _transposed_pullback(subject: Subject) -> None:
    """It is the `jvp`, which solvers such as `gmres` rely on."""
    ours, arrays = of_floats(_floating_results(subject.op), subject.arrays, subject.varied)
    theirs, _ = of_floats(_floating_results(subject.reference), subject.arrays, subject.varied)
    rng = np.random.default_rng(7)
    tangents = tuple(np.asarray(rng.standard_normal(a.shape)).astype(a.dtype) for a in arrays)

    def transposed(arrays: tuple, tangents: tuple) -> Any:
        result, pullback = jax.vjp(ours, *arrays)
        return jax.linear_transpose(pullback, result)(tangents)

    try:
        got = jax.jit(transposed)(arrays, tangents)
    except TypeError as error:
        if not _is_refusal(subject, error):
            raise
    else:
        assert_close(got, measure(jax.jit(lambda *a: jax.jvp(theirs, *a)[1]), arrays, tangents))


DERIVATIVES: dict[str, Function] = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "grad_of_grad": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)),
}
CHECKS: dict[str, Check] = {
    "transforms/eager": lambda s: s.verify(with_gradients(s.op)),
    "transforms/jit": in_turn(
        lambda s: s.verify(with_gradients(jax.jit(s.op))), _pullback_between_programs
    ),
    "transforms/remat": lambda s: s.verify(with_gradients(jax.checkpoint(s.op))),
    "transforms/compiles_once": _compiles_once,
    "transforms/each_gradient": _each_gradient,
    "transforms/vmap_of_grad": _vmap_of_grad,
    "transforms/grad_of_vmap": _grad_of_vmap,
    "transforms/nested_vmap_first_last": lambda s: _nested_vmap(s, 0, -1),
    "transforms/nested_vmap_last_first": lambda s: _nested_vmap(s, -1, 0),
    "transforms/nested_vmap_second_last": lambda s: _nested_vmap(s, 1, -1),
    "transforms/scan": _scan,
    "transforms/finite_differences": _finite_differences,
    "transforms/jvp": in_turn(lambda s: _derivative(s, DERIVATIVES["jvp"]), _transposed_pullback),
    "transforms/jacfwd": lambda s: _derivative(s, DERIVATIVES["jacfwd"]),
    "transforms/hessian": lambda s: _derivative(s, DERIVATIVES["hessian"]),
    "transforms/grad_of_grad": lambda s: _derivative(s, DERIVATIVES["grad_of_grad"]),
    "transforms/custom_jvp": in_turn(lambda s: _derivative_rule(s, False), _own_vjp),
    "transforms/custom_jvp_shared_tangent": lambda s: _derivative_rule(s, True),
}
