"""Masks and traced options, and what a training step makes of the loss."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_ops
from jax_ops import losses
from tests import expect
from tests.cross_entropy.data import classes, cross_entropy, in_blocks
from tests.cross_entropy.test_ops import check
from tests.helpers import assert_close, kernel_calls, lowered_text, normal, with_gradients

SCALARS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "temperature": 0.7}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(40, 1), (3, 40, 5), (3, 40, 1), (3, 1, 5)])
def test_where(implementation, dtype, shape):
    x, where = normal(0, (3, 40, 5), dtype), normal(1, shape) < 1
    x = np.where(where, x, np.array(np.nan, x.dtype))
    labels = np.broadcast_to(where, x.shape).argmax(1)
    check(implementation, x, labels, axis=1, where=where, label_smoothing=0.1, reduction="none")


@pytest.mark.parametrize("softcap", [None, 30.0, 200.0])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_bfloat16_rows_with_and_without_masks(implementation, softcap, label_smoothing):
    x, labels = normal(0, (6, 300), "bfloat16"), np.int32([0, 1, -100, 3, 4, 299])
    x[1, 100:], x[2, 7], x[3, 7] = -np.inf, np.nan, np.nan
    options = {"softcap": softcap, "label_smoothing": label_smoothing, "temperature": 0.5}
    check(implementation, x, labels, reduction="none", **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_example_of_a_vmap_has_its_own_options(implementation, dtype):
    x, labels, factors = normal(0, (4, 30), dtype), classes(1, (4,), 30), np.float32([1, 2, 0.5])

    def step(factor):
        options = {name: factor * value for name, value in SCALARS.items()}
        return jax.value_and_grad(cross_entropy)(
            x, labels, implementation=implementation, **options
        )

    values, gradients = jax.jit(jax.vmap(step))(factors)
    for i, factor in enumerate(factors):
        options = {name: float(factor) * value for name, value in SCALARS.items()}
        assert_close(
            (values[i], gradients[i]), expect.cross_entropy(x, labels, cotangent=1, **options)
        )


@pytest.mark.parametrize("op", [cross_entropy, in_blocks(cross_entropy, 1)], ids=["whole", "split"])
def test_traced_options_have_their_derivatives(x64, implementation, op):
    """Beside rows that do not count, and classes that are masked."""
    x, labels = normal(0, (4, 6), "float64"), np.int32([0, -100, 1, 4])
    x[0, 3:], x[1:3, 1] = -np.inf, np.nan

    def loss(scalars):
        return op(x, labels, np.float64([1, 1, 0, 2]), implementation=implementation, **scalars)

    check_grads(jax.jit(loss), (jax.tree.map(jnp.float64, SCALARS),), 1, ["rev"])


def test_a_traced_option_out_of_range_gives_nan(implementation):
    x, labels = normal(0, (2, 5), "bfloat16"), np.int32([0, 1])
    loss = jax.jit(
        lambda scalars: cross_entropy(x, labels, implementation=implementation, **scalars)
    )
    assert np.isfinite(loss(SCALARS | {"label_smoothing": 0.0, "z_loss": 0.0}))
    for name, value in [
        ("label_smoothing", 1.5),
        ("softcap", 0.0),
        ("temperature", -1.0),
        ("z_loss", np.inf),
    ]:
        assert np.isnan(loss(SCALARS | {name: value}))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_with_a_temperature(implementation, log, dtype):
    x, cotangent = normal(0, (3, 300), dtype), normal(1, (2, 3, 300), dtype)
    x[0, :7], op = -np.inf, jax_ops.log_softmax if log else jax_ops.softmax

    def step(cotangent, temperature):
        own = functools.partial(op, temperature=temperature, implementation=implementation)
        return with_gradients(own)(cotangent, x)

    y, (gradient,) = jax.jit(jax.vmap(step))(cotangent, np.float32([0.75, 3]))
    for i, temperature in enumerate([0.75, 3]):
        expected = expect.softmax(x, log=log, temperature=temperature, cotangent=cotangent[i])
        assert_close((y[i], gradient[i]), expected)


def test_the_derivative_by_a_softmaxs_temperature(x64, implementation):
    def both(x, temperature):
        options = {"temperature": temperature, "implementation": implementation}
        where = np.arange(5) > 0
        return jax_ops.softmax(x, -1, where, **options), jax_ops.log_softmax(
            x, -1, where, **options
        )[:, 1:]

    check_grads(jax.jit(both), (normal(0, (3, 5), "float64"), jnp.float64(0.7)), 1, ["rev"])


LABELS = classes(1, (4,), 8)
mean = functools.partial(cross_entropy, labels=LABELS)
STEPS = {  # Each with the factor of its gradient.
    "plain": (lambda loss: loss, 1),
    "divided": (lambda loss: lambda x: loss(x) / 8, 1 / 8),
    "divided outside a jit": (lambda loss: lambda x: jax.jit(loss)(x) / 4, 1 / 4),
    "checkpointed": (lambda loss: jax.checkpoint(lambda x: loss(x) / 4), 1 / 4),
    "mapped": (lambda loss: lambda x: jax.vmap(loss)(x[None])[0] / 4, 1 / 4),
    "scale": (lambda loss: functools.partial(loss, scale=1 / 3), 1 / 3),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_scaled_loss(route, name):
    (wrap, factor), x = STEPS[name], normal(0, (4, 8), "bfloat16")
    step = jax.value_and_grad(wrap(functools.partial(mean, implementation=route)))
    loss, (gradient,) = expect.cross_entropy(x, LABELS, cotangent=factor)
    assert_close(jax.jit(step)(x), (loss.map(lambda a: a * factor), gradient))


@pytest.mark.parametrize("name", [name for name in STEPS if name != "checkpointed"])
@pytest.mark.parametrize(("dtype", "calls"), [("bfloat16", 1), ("float16", 2)])
def test_only_float16_takes_a_second_pass(as_if_built, name, dtype, calls):
    step = jax.value_and_grad(STEPS[name][0](mean))
    assert kernel_calls(step, normal(0, (4, 8), dtype)) == ["cross_entropy"] * calls


def test_a_traced_scale_takes_no_second_pass(as_if_built):
    step = jax.value_and_grad(lambda x, scale: mean(x, scale=scale))
    assert kernel_calls(step, normal(0, (4, 8), "bfloat16"), 0.5) == ["cross_entropy"]


SCALED = {
    "cross_entropy": mean,
    "divergence": lambda x, **options: jax_ops.divergence(x, normal(3, (4, 8)), **options),
    "linear_cross_entropy": lambda x, **options: jax_ops.linear_cross_entropy(
        x, normal(3, (8, 9)), LABELS, **options
    ),
    "linear_divergence": lambda x, **options: jax_ops.linear_divergence(
        x, normal(3, (8, 9)), normal(4, (4, 2)), normal(5, (2, 9)), **options
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_scale_multiplies_the_loss(implementation, name, reduction):
    loss = functools.partial(SCALED[name], reduction=reduction, implementation=implementation)

    def derivatives(function):
        args = normal(0, (4, 8)), np.float32(-0.3)
        return jax.jit(lambda *a: [jax.value_and_grad(function, n)(*a) for n in (0, 1)])(*args)

    got = derivatives(lambda x, scale: loss(x, scale=scale).sum())
    expected = derivatives(lambda x, scale: scale * loss(x).sum())
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, expected)


def test_a_bad_label_leaves_the_gradient_of_the_scale_finite():
    def loss(scale):
        return cross_entropy(jnp.zeros((2, 4)), np.int32([0, 9]), reduction="none", scale=scale)

    value, pullback = jax.vjp(loss, 2.0)
    np.testing.assert_allclose(value, [2 * np.log(4), np.nan], rtol=1e-6)
    np.testing.assert_allclose(pullback(jnp.ones(2))[0], np.log(4), rtol=1e-6)


def test_a_pullback_that_another_program_rebuilds(route):
    """As the stages of a pipeline do."""
    x = normal(0, (4, 8))

    def forward(x):
        return jax.vjp(functools.partial(mean, implementation=route), x)[1]

    leaves = jax.jit(lambda x: jax.tree.leaves(forward(x)))(x)
    tree = jax.tree.structure(jax.eval_shape(forward, x))
    gradient = jax.jit(lambda leaves: jax.tree.unflatten(tree, leaves)(jnp.float32(0.25)))(leaves)
    assert_close(gradient, expect.cross_entropy(x, LABELS, cotangent=0.25)[1])


def test_two_threads_differentiate_one_jit(route):
    x, quarter = normal(0, (4, 8)), jax.jit(lambda x: mean(x, implementation=route) / 4)
    ways = lambda x: jax.vjp(quarter, x)[1](jnp.float32(1)), jax.jit(jax.grad(quarter, (0,)))
    device = jax.default_device.value  # Each thread has its own.
    with ThreadPoolExecutor(2) as pool:
        for gradient in pool.map(lambda way: jax.default_device(device)(way)(x), ways):
            assert_close(gradient, expect.cross_entropy(x, LABELS, cotangent=0.25)[1])


def test_a_gradient_does_not_depend_on_earlier_calls(route):
    x = normal(0, (4, 8), "bfloat16")
    fresh, used = (jax.jit(lambda x: mean(x, implementation=route) / 3) for _ in range(2))
    expected = jax.jit(jax.grad(fresh))(x)
    jax.vjp(used, x)
    np.testing.assert_array_equal(jax.jit(jax.grad(used))(x), expected)


@pytest.mark.parametrize("factors", [(1, 3), (3, 1)])
def test_one_forward_pass_serves_any_cotangents(route, factors):
    x = normal(0, (4, 8))
    forward = functools.partial(jax.vjp, lambda x: cross_entropy(x, LABELS, implementation=route))

    def pulled(pullback):
        return [pullback(np.float32(factor))[0] for factor in factors]

    expected = [expect.cross_entropy(x, LABELS, cotangent=factor)[1] for factor in factors]
    assert_close(jax.jit(lambda x: pulled(forward(x)[1]))(x), expected)
    assert_close(pulled(jax.jit(forward)(x)[1]), expected)


LOSSES = {
    "mean": lambda x, **options: cross_entropy(x, LABELS, **options),
    "rows": lambda x, **options: cross_entropy(x, LABELS, reduction="none", **options).sum(),
    "log_probs": lambda x, **options: jax_ops.log_probs(x, LABELS, **options).log_probs.sum(),
    "divergence": lambda x, **options: jax_ops.divergence(x, normal(3, (4, 8)), **options),
    "optax": lambda x, **options: losses.softmax_cross_entropy(x, np.eye(4, 8), **options).sum(),
    "optax-integers": lambda x, **options: losses.softmax_cross_entropy_with_integer_labels(
        x, LABELS, **options
    ).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("overwrite", [True, False])
def test_overwrite_logits(as_if_built, name, overwrite):
    step = jax.value_and_grad(functools.partial(LOSSES[name], overwrite_logits=overwrite))
    assert ("output_operand_alias" in lowered_text(step, normal(0, (4, 8)))) == overwrite


def test_caffe2_leaves_the_logits_to_its_softmax(as_if_built):
    step = jax.grad(lambda x: jax_ops.softmax_with_loss(x, LABELS)[::-1], has_aux=True)
    assert "output_operand_alias" not in lowered_text(step, normal(0, (4, 8)))


@pytest.mark.parametrize("name", LOSSES)
def test_other_readers_of_the_logits_see_them_whole(implementation, name):
    x, loss = normal(0, (4, 8)), functools.partial(LOSSES[name], implementation=implementation)

    def with_logits(x):
        logits = x + 0 * x
        return loss(logits), logits

    gradient, logits = jax.jit(jax.grad(with_logits, has_aux=True))(x)
    np.testing.assert_array_equal(logits, x)
    np.testing.assert_allclose(gradient, jax.grad(loss)(x), atol=1e-7)


@pytest.mark.parametrize("name", ["mean", "optax-integers", "log_probs", "divergence"])
def test_a_reference_keeps_no_copy_of_the_logits_on_a_cpu(name):
    x = normal(0, (4, 2**16))
    loss = {"divergence": lambda x: jax_ops.divergence(x, x)}.get(name, LOSSES[name])
    with jax.default_device("cpu"):
        compiled = jax.jit(loss).lower(x).compile({"xla_backend_optimization_level": 3})
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 2
