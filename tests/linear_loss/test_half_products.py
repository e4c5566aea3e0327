"""The logits' gradient on its way into a product in a half type."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.cross_entropy.data import classes
from tests.helpers import lowered_text, normal


def log_probs(hidden, kernel, labels, _, **options):
    found = jax_ops.linear_log_probs(hidden, kernel, labels, **options)
    return (found.log_probs + found.entropy).mean()


def cross_entropy(hidden, kernel, labels, _, **options):
    return jax_ops.linear_cross_entropy(hidden, kernel, labels, **options)


def divergence(hidden, kernel, _, teacher_kernel, **options):
    return jax_ops.linear_divergence(hidden, kernel, hidden, teacher_kernel, **options)


LOSSES = {
    "log_probs": log_probs,
    "cross_entropy": functools.partial(cross_entropy, logits_dtype="float32"),
    "kl": divergence,
    "reverse_kl": functools.partial(divergence, kind="reverse_kl"),
    "js": functools.partial(divergence, kind="js"),
}


def arrays(rows, count, dtype):
    """With a teacher that is close to the student."""
    kernel = normal(1, (16, count)) / 4
    teacher = kernel + normal(3, kernel.shape) / 200
    hidden, kernel, teacher = (
        jnp.asarray(a, dtype) for a in (normal(0, (rows, 16)), kernel, teacher)
    )
    return hidden, kernel, classes(2, (rows,), min(count, 7)), teacher


def assert_gradients(loss, args, implementation, factor, rtol):
    """Against float32, for each row of `hidden` and each class of the kernel."""

    def gradients(implementation, *args):
        step = jax.grad(lambda *a: factor * loss(*a, implementation=implementation), (0, 1))
        return [np.float64(g) for g in jax.jit(step)(*args)]

    wide = (a if a.dtype == "int32" else a.astype("float32") for a in args)
    least = float(jnp.finfo(args[0].dtype).smallest_subnormal)
    pairs = zip(gradients(implementation, *args), gradients("xla", *wide), (1, 0), strict=True)
    for got, expected, axis in pairs:
        size = np.abs(expected).max(axis, keepdims=True)
        assert (np.abs(got - expected) <= rtol * size + least).all()


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*LOSSES, "float16 logits"])
@pytest.mark.parametrize(("factor", "chunk_axis"), [(1, "rows"), (1, "classes"), (2**14, "rows")])
def test_float16_does_not_underflow(implementation, name, factor, chunk_axis):
    """With and without a loss scale. Most of the logits' gradient is under 2**-24."""
    loss = LOSSES.get(name, cross_entropy)
    loss = functools.partial(loss, chunk_size=512, chunk_axis=chunk_axis)
    hidden, kernel, labels, teacher = arrays(1024, 1024, "float16")
    # Large rows lift the kernel's gradient into float16's range.
    args = hidden * 256, kernel / 256, labels, teacher / 256
    assert_gradients(loss, args, implementation, factor / 64, 2**-5 if name == "js" else 2**-6)


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("count", "chunk_size", "chunk_axis"),
    [(75, 37, "classes"), (40, 5, "rows"), (40_000, 5, "rows")],
)
def test_bfloat16(implementation, name, count, chunk_size, chunk_axis):
    """On rows that start within a pack, whole rows, and rows that several blocks share."""
    hidden, kernel, labels, _ = arrays(10, count, "bfloat16")
    loss = functools.partial(LOSSES[name], chunk_size=chunk_size, chunk_axis=chunk_axis)
    assert_gradients(loss, (hidden, kernel, labels, kernel[::-1]), implementation, 1, 2**-5)


@pytest.mark.parametrize("name", LOSSES)
def test_the_kernel_writes_bfloat16(as_if_built, name):
    text = lowered_text(jax.grad(LOSSES[name], (0, 1)), *arrays(6, 24, "bfloat16"))
    assert re.findall(r"custom_call @jax_ops_.*-> \(tensor<6x24x1x(\w+)>", text) == ["bf16"]
    assert not re.search(r"convert.*<(1x)?6x24(x1)?xf32>\) -> .*bf16", text)
