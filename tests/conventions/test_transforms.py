"""Every op under JAX's transformations, on every route, against its oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from tests.conventions.table import every_op
from tests.helpers import assert_close, floats, of_floats, with_gradients

pytestmark = [every_op, pytest.mark.sampled]


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def examples(entry, mapped, count=3):
    """Sets of arrays that differ where `mapped`, and the same as arguments and axes of `vmap`."""
    shared = entry.arrays()
    sets = [
        [a if m else s for a, s, m in zip(entry.arrays(seed + 1), shared, mapped, strict=True)]
        for seed in range(count)
    ]
    arrays = [a if m else s for a, s, m in zip(stack(sets), shared, mapped, strict=True)]
    return sets, arrays, tuple(0 if m else None for m in mapped)


def choices(entry):
    """Each argument alone, then all of them."""
    count = len(entry.names)
    return [*np.eye(count, dtype=bool).tolist(), [True] * count]


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
def test_result_and_gradients(entry, route, transform):
    arrays = entry.arrays()
    cotangent = entry.cotangent(arrays)
    got = with_gradients(transform(entry.using(route)))(cotangent, *arrays)
    assert_close(got, entry.expected(cotangent, *arrays))


def test_with_jit_disabled(entry, route):
    arrays = entry.arrays()
    cotangent = entry.cotangent(arrays)
    with jax.disable_jit():
        got = with_gradients(entry.using(route))(cotangent, *arrays)
    assert_close(got, entry.expected(cotangent, *arrays))


def test_eager_calls_compile_once(entry, route):
    arrays = jax.device_put(entry.arrays())
    first = entry.using(route)(*arrays)
    with jax.no_tracing():
        second = entry.using(route)(*arrays)
    assert_close(second, first)


def test_each_gradient_alone(entry, route):
    arrays = entry.arrays()
    cotangent = entry.cotangent(arrays)
    for i, expected in zip(floats(arrays), entry.expected(cotangent, *arrays)[1], strict=True):
        gradient = jax.grad(lambda *a: jnp.sum(entry.using(route)(*a) * cotangent), i)
        assert_close(jax.jit(gradient)(*arrays), expected)


def test_vmap_outside_grad_gives_gradients_per_example(entry, route):
    cotangent = entry.cotangent(entry.arrays())
    for mapped in choices(entry):
        sets, arrays, axes = examples(entry, mapped)
        got = jax.jit(jax.vmap(with_gradients(entry.using(route)), (None, *axes)))(
            cotangent, *arrays
        )
        assert_close(got, stack([entry.expected(cotangent, *s) for s in sets]))


def summed_where_shared(entry, cotangents, sets, mapped):
    results, gradients = stack(
        [entry.expected(c, *s) for c, s in zip(cotangents, sets, strict=True)]
    )
    pairs = zip(gradients, floats(sets[0]), strict=True)
    return results, [g if mapped[i] else g.sum(0) for g, i in pairs]


def test_vmap_inside_grad_sums_shared_gradients(entry, route):
    cotangents = np.stack([entry.cotangent(entry.arrays(), seed) for seed in range(3)])
    for mapped in choices(entry):
        sets, arrays, axes = examples(entry, mapped)
        got = jax.jit(with_gradients(jax.vmap(entry.using(route), axes)))(cotangents, *arrays)
        assert_close(got, summed_where_shared(entry, cotangents, sets, mapped))


@pytest.mark.parametrize("order", [(0, -1), (-1, 0), (1, -1)])
def test_nested_vmap_over_different_arguments(entry, route, order):
    """The outer axis maps one argument, and the inner another along its last axis."""
    outer, inner = (position % len(entry.names) for position in order)
    if outer == inner:
        return
    base = entry.arrays()
    outers, inners = (
        [entry.arrays(s + 1)[i] for s in range(n)] for i, n in ((outer, 2), (inner, 3))
    )
    cotangent = entry.cotangent(base)

    def placed(a, b):
        return [a if i == outer else b if i == inner else array for i, array in enumerate(base)]

    def nested(function):
        for position, axis in ((inner, -1), (outer, 0)):
            function = jax.vmap(
                function, [axis if i == position else None for i in range(len(base))]
            )
        return function

    arrays = placed(np.stack(outers), np.stack(inners, -1))
    results, gradients = stack(
        [stack([entry.expected(cotangent, *placed(a, b)) for b in inners]) for a in outers]
    )
    per_example = nested(lambda *a: with_gradients(entry.using(route))(cotangent, *a))
    assert_close(jax.jit(per_example)(*arrays), (results, gradients))

    sums = [
        g.sum(1) if i == outer else np.moveaxis(g.sum(0), 0, -1) if i == inner else g.sum((0, 1))
        for g, i in zip(gradients, floats(base), strict=True)
    ]
    step = jax.jit(with_gradients(nested(entry.using(route))))
    assert_close(step(np.broadcast_to(cotangent, results.shape), *arrays), (results, sums))


def test_vmap_over_nothing(entry, route):
    cotangent = entry.cotangent(entry.arrays())
    for mapped in choices(entry)[-2:]:
        _, arrays, axes = examples(entry, mapped)
        arrays = [a[:0] if m else a for a, m in zip(arrays, mapped, strict=True)]
        step = jax.jit(with_gradients(jax.vmap(entry.using(route), axes)))
        expected = np.zeros((0, *cotangent.shape), cotangent.dtype)
        zeros = [np.zeros_like(arrays[i]) for i in floats(arrays)]
        assert_close(step(expected, *arrays), (expected, zeros))


def test_scan(entry, route):
    sets, arrays, _ = examples(entry, entry.batched)
    cotangents = np.stack([entry.cotangent(sets[0], seed) for seed in range(3)])

    def scanned(*arrays):
        def body(_, i):
            own = (a[i] if b else a for a, b in zip(arrays, entry.batched, strict=True))
            return None, entry.using(route)(*own)

        return jax.lax.scan(body, None, jnp.arange(3))[1]

    got = jax.jit(with_gradients(scanned))(cotangents, *arrays)
    assert_close(got, summed_where_shared(entry, cotangents, sets, entry.batched))


def test_check_grads(entry, route, x64):
    arrays = entry.arrays(dtype="float64")
    varied = tuple(i for i in floats(arrays) if i not in entry.constant)
    op, arrays = of_floats(entry.using(route), arrays, varied)
    modes, order = (["rev"], 1) if route == "cuda" and not entry.linear else (["fwd", "rev"], 2)
    check_grads(jax.jit(op), arrays, order, modes, eps=1e-7)


@pytest.mark.parametrize(
    ("derivative", "order"),
    [
        (lambda f: lambda x: jax.jvp(f, (x,), (x,)), 1),
        (jax.jacfwd, 1),
        (jax.hessian, 2),
        (lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)), 2),
    ],
    ids=["jvp", "jacfwd", "hessian", "grad-of-grad"],
)
def test_forward_mode_and_second_derivatives(entry, route, derivative, order):
    first, *others = entry.arrays(batch=1)

    def of(implementation):
        op = entry.using(implementation)
        return derivative(lambda x: jnp.sum(jnp.sin(op(x, *others))))

    for function in (jax.jit(of(route)), of(route))[: 1 + (route == "cuda")]:
        try:
            got = function(first)
        except TypeError as error:
            assert route == "cuda" and not entry.linear and (order == 2 or not entry.forward_mode)
            assert "pass implementation=None" in str(error)
        else:
            assert_close(got, jax.jit(of("xla"))(first))


@pytest.mark.parametrize("shared_tangent", [False, True])
def test_grad_of_vmap_of_a_derivative_rule(entry, route, shared_tangent):
    """A loss's own rule differentiates the op, and `grad(vmap(loss))` then maps that derivative."""
    first, *others = entry.arrays()
    shifts = np.float32([0.5, -0.25, 0]) if shared_tangent else np.zeros(3, "float32")
    cotangents = np.stack([entry.cotangent(entry.arrays(), seed) for seed in range(3)])

    @jax.custom_jvp
    def op(x, shift):
        return entry.using(route)(x + shift, *others)

    op.defjvp(lambda at, along: jax.jvp(lambda x: op.fun(x, at[1]), at[:1], along[:1]))
    x, axis = (first, None) if shared_tangent else (np.stack([first] * 3), 0)
    step = with_gradients(lambda x: jax.vmap(op, (axis, 0))(x, shifts))
    results, (gradients, *_) = stack(
        [entry.expected(c, first + s, *others) for c, s in zip(cotangents, shifts, strict=True)]
    )
    expected = results, gradients.sum(0) if shared_tangent else gradients
    assert_close(jax.jit(step)(cotangents, x), expected)
