"""Results that the textbook formulas round away."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests import oracles
from tests.cross_entropy.data import positive
from tests.helpers import assert_close, with_gradients

OPTIMISED = {"xla_backend_optimization_level": 3}
PRODUCERS = {
    "product": lambda x: x * 0.3,
    "half": lambda x: (x * 0.3).astype("bfloat16"),
}


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_equal_logits_whatever_is_fused_in_front(implementation, producer, count):
    x, labels = np.tile(1e10 * positive(0, (16, 1)), count), np.zeros(16, "int32")
    loss = functools.partial(jax_ops.cross_entropy, labels=labels, reduction="none")
    for op, expected in (
        (jax_ops.softmax, 1 / count),
        (jax_ops.log_softmax, -np.log(count)),
        (loss, np.log(count)),
        (functools.partial(loss, softcap=3.3e9), np.log(count)),
    ):
        # Without a GPU the suite skips the optimisations that cause the trouble.
        got = jax.jit(
            lambda x, op=op: op(PRODUCERS[producer](x), implementation=implementation),
            compiler_options=OPTIMISED,
        )(x)
        assert_close(got, np.full(got.shape, expected), 2**-8 if got.itemsize == 2 else 1e-6)


def test_gradients_of_equal_logits_whatever_is_fused_in_front(implementation):
    x, labels = np.tile(1e10 * positive(0, (16, 1)), 300), np.zeros(16, "int32")
    options = {"implementation": implementation}

    def total(x):
        x = x * 0.3
        found = jax_ops.log_probs(x, labels, **options)
        loss = jax_ops.cross_entropy(x, labels, reduction="sum", **options)
        loss += jax_ops.divergence(x, np.zeros(x.shape, "float32"), reduction="sum", **options)
        return loss + (found.entropy - found.log_probs).sum()

    loss, gradient = jax.jit(jax.value_and_grad(total), compiler_options=OPTIMISED)(x)
    assert_close(loss, 48 * np.log(300), 1e-6)
    np.testing.assert_allclose(gradient, 0.6 * (1 / 300 - np.eye(300)[labels]), atol=1e-6)


def confident(count):
    """Rows whose class 1 leads by a wide margin, and one in which it ties with the last."""
    x = np.tile(np.float32([[-18], [-25], [-60], [-18]]), count)
    x[:, 1] = x[3, -1] = 0
    return x + 3


@pytest.mark.parametrize("count", [3, 2000])
def test_a_dominant_class(implementation, count):
    x, labels, options = confident(count), np.ones(4, "int32"), {"implementation": implementation}
    expected, _ = oracles.softmax.softmax(x, log=True, cotangent=x)
    assert_close(expected[0, 1], -np.log1p((count - 1) * np.exp(-18)))
    assert_close(jax_ops.log_softmax(x, **options), expected)
    for given in labels, np.eye(count, dtype="float32")[labels]:
        loss = jax_ops.cross_entropy(x, given, reduction="none", **options)
        assert_close(loss, -expected[:, 1])
    fused = jax_ops.linear_cross_entropy(np.ones(1, "float32"), x[:1], labels[0], **options)
    assert_close(fused, -expected[0, 1])


def mixed_derivatives(loss, x, weights):
    """The derivative by `x` of that by `weights[0]`, in both orders and both modes."""
    first = jnp.eye(len(weights), dtype="float32")[0]
    return (
        jax.grad(lambda x: jax.grad(loss, 1)(x, weights)[0])(x),
        jax.jvp(lambda weights: jax.grad(loss)(x, weights), (weights,), (first,))[1],
    )


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_mixed_derivatives_at_weight_zero(implementation, softcap):
    x, labels = np.float32([[0, 0], [np.nan, 0]]), np.zeros(2, "int32")
    options = {"reduction": "sum", "softcap": softcap, "implementation": implementation}

    def plain(x, weights):
        return jax_ops.cross_entropy(x, labels, weights=weights, **options)

    def fused(kernel, weights):
        hidden = np.float32([[1, 0], [np.nan, 0]])
        return jax_ops.linear_cross_entropy(hidden, kernel, labels, weights=weights, **options)

    for loss, at in (plain, x), (fused, np.zeros_like(x)):
        got = jax.jit(functools.partial(mixed_derivatives, loss))(at, np.zeros(2, "float32"))
        assert_close(got, [np.array([[-0.5, 0.5], [0, 0]])] * 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", ["indices", "probabilities", "fused"])
def test_gradients_of_half_weights_are_rounded_once(implementation, form, dtype):
    """In a mean they are small differences between each row's loss and the mean."""
    x = np.tile(np.float32([[0, 10], [10.02, 0]]), (300, 1, 1))
    labels = np.tile(np.int32([0, 1]), (300, 1))
    labels = np.eye(2, dtype=jnp.dtype(dtype))[labels] if form == "probabilities" else labels
    ones = np.ones(2, jnp.dtype(dtype))

    def loss(labels, weights, class_weights):
        given = {"weights": weights, "class_weights": class_weights}
        given["implementation"] = implementation
        if form == "fused":
            return jax_ops.linear_cross_entropy(x, jnp.eye(2), labels, chunk_size=50, **given)
        return jax_ops.cross_entropy(x, labels, **given)

    _, got = jax.jit(with_gradients(loss))(np.float32(1), labels, ones, ones)
    every = np.ones((300, 2))
    _, (_, *d_labels, d_weights, d_classes) = oracles.cross_entropy.cross_entropy(
        x, labels, every, ones, cotangent=1
    )
    assert_close(d_weights.sum(0), np.array([-0.005, 0.005]), 1e-3)
    # One rounding, and float32's error in terms that are 1000 times the size of their sum.
    rtol = float(jnp.finfo(dtype).eps) / 2 + 1e-3
    assert_close(got[-2:], (d_weights.sum(0), d_classes), rtol)
    for d_got, d_expected in zip(got[:-2], d_labels, strict=True):
        far = labels == 1  # The gradients at the other classes are subnormal in float16.
        assert_close(d_got[far], d_expected[far], float(jnp.finfo(dtype).eps) / 2)
