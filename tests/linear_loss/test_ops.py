import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes, linear_cross_entropy, positive
from tests.helpers import assert_close, lowered_text, measure, normal, with_gradients


def arrays(rows, depth=6, count=11, dtype="float32"):
    return (
        normal(0, (*rows, depth), dtype),
        normal(1, (depth, count), dtype),
        classes(2, rows, count - 1),
        normal(3, (count,), dtype),
    )


@pytest.mark.parametrize(
    ("rows", "chunk_size", "reduction", "transposed"),
    [
        ((13,), 4, "mean", False),
        ((3, 4), 5, "none", True),
        ((7,), 2, "sum", True),
        ((), None, "mean", False),
    ],
)
def test_every_option(implementation, rows, chunk_size, reduction, transposed):
    hidden, kernel, labels, bias = arrays(rows)
    options = {"weights": positive(4, rows), "class_weights": positive(5, (11,)), "z_loss": 0.1}
    options |= {"label_smoothing": 0.1, "softcap": 3.0, "num_classes": 10, "reduction": reduction}

    def op(hidden, kernel, labels, bias):
        kernel = kernel.T if transposed else kernel
        own = {"transpose_kernel": transposed, "chunk_size": chunk_size}
        return linear_cross_entropy(
            hidden, kernel, labels, bias, implementation=implementation, **own, **options
        )

    cotangent = normal(6, rows if reduction == "none" else ())
    got = jax.jit(with_gradients(op))(cotangent, hidden, kernel, labels, bias)
    assert_close(
        got,
        expect.linear_cross_entropy(hidden, kernel, labels, bias, cotangent=cotangent, **options),
    )


def test_stats_and_gradients_of_weights(implementation):
    hidden, kernel, labels, _ = arrays((9,))

    def both(op, *arrays):
        def loss(weights, class_weights):
            return op(
                *arrays, labels, weights=weights, class_weights=class_weights, return_stats=True
            )

        return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))

    fused = functools.partial(
        jax_ops.linear_cross_entropy, chunk_size=4, implementation=implementation
    )
    weights = positive(4, (9,)), positive(5, (11,))
    expected = measure(both(jax_ops.cross_entropy, hidden @ kernel), *weights)
    assert_close(both(fused, hidden, kernel)(*weights), expected)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_nan_in_an_ignored_row_reaches_no_gradient(implementation, reduction):
    hidden, kernel, labels, bias = arrays((8,))
    weights, labels[2], labels[6] = np.float32(np.arange(8) != 4), -100, 77
    options = {"weights": weights, "reduction": reduction}
    cotangent = np.ones(8 if reduction == "none" else (), "float32")
    expected = expect.linear_cross_entropy(
        hidden, kernel, labels, bias, cotangent=cotangent, **options
    )
    hidden[2::2] = np.nan
    op = functools.partial(
        linear_cross_entropy, chunk_size=3, implementation=implementation, **options
    )
    assert_close(jax.jit(with_gradients(op))(cotangent, hidden, kernel, labels, bias), expected)


@pytest.mark.parametrize(
    ("dtype", "reduction"), [("bfloat16", "sum"), ("bfloat16", "none"), ("float16", "sum")]
)
def test_parameter_gradients_are_summed_in_float32(implementation, dtype, reduction):
    """A half-precision sum of 3000 equal terms would stall."""
    hidden, kernel, labels, bias = arrays((1,), dtype=dtype)
    kernel, bias = kernel * 0, bias * 0
    op = functools.partial(
        linear_cross_entropy, chunk_size=1, reduction=reduction, implementation=implementation
    )
    step = jax.jit(jax.grad(lambda *a: op(*a).sum(), (1, 3)))
    got = step(hidden.repeat(3000, 0), kernel, labels.repeat(3000), bias)
    assert_close(
        got, expect.linear_cross_entropy(hidden, kernel, labels, bias, cotangent=3000)[1][1:]
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_pass_holds_the_logits(implementation, reduction):
    op = functools.partial(
        linear_cross_entropy, chunk_size=64, reduction=reduction, implementation=implementation
    )
    step = jax.jit(jax.value_and_grad(lambda *a: op(*a).sum(), (0, 1, 3)))
    memory = step.lower(*arrays((8192,), 8, 4096)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 4096 * 4 / 3


def test_a_training_step_takes_three_products(as_if_built):
    step = jax.value_and_grad(linear_cross_entropy, (0, 1))
    assert lowered_text(step, *arrays((16,))).count("stablehlo.dot_general") == 3


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": np.ones((3, 2))},
        {"labels": np.ones(2, int)},
        {"bias": np.ones(2)},
        {"chunk_size": 0},
        {"chunk_axis": "depth"},
        {"axis": 0},
        {"precision": "best"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_mistakes(change):
    arguments = {"hidden": np.ones((4, 2)), "kernel": np.ones((2, 3)), "labels": np.ones(4, int)}
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        jax_ops.linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("axis_name", 0),
        ("axis_name", ("classes", 1)),
        ("axis_name", "unbound"),
        ("logits_dtype", jnp.ones(2)),
        ("logits_dtype", np.ones(())),
    ],
)
def test_a_value_of_the_wrong_kind(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        linear_cross_entropy(*arrays((4,)), **{name: value})


def test_keywords_are_spelled_out():
    fused, plain = (
        {name: p.default for name, p in inspect.signature(op).parameters.items()}
        for op in (jax_ops.linear_cross_entropy, jax_ops.cross_entropy)
    )
    assert dict(plain.items() - fused.items()).keys() == {"logits", "where", "overwrite_logits"}
    with pytest.raises(TypeError, match=r"^linear_cross_entropy\(\) .* 'smoothing'"):
        linear_cross_entropy(*arrays((4,)), smoothing=0.1)
    assert linear_cross_entropy(*arrays((4,)), axis=-1) == linear_cross_entropy(*arrays((4,)))


@pytest.mark.parametrize(
    ("dtype", "reduction"), [("bfloat16", "sum"), ("bfloat16", "none"), ("float16", "sum")]
)
def test_the_kernels_gradient_is_not_rounded_for_each_chunk(implementation, dtype, reduction):
    """The two chunks give 2048 + 0.5, which no half type holds, and -2048."""
    hidden, labels = jnp.array([[4096], [-4096], [1], [0]], dtype), np.ones(4, "int32")
    options = {"chunk_size": 2, "reduction": reduction, "implementation": implementation}
    step = jax.grad(lambda k: jax_ops.linear_cross_entropy(hidden, k, labels, **options).sum())
    assert_close(jax.jit(step)(jnp.zeros((1, 2), dtype)), np.array([[0.5, -0.5]]), rtol=1e-5)


def products(function, *args):
    """The precision and algorithm of each product in the program for a GPU."""
    lines = re.findall(r"stablehlo.dot_general.*", lowered_text(function, *args))
    return [re.search(r"\] x \[\d*\](.*) : \(", line)[1] for line in lines]


@pytest.mark.parametrize(("reduction", "count"), [("mean", 3), ("none", 4)])
@pytest.mark.parametrize(
    ("precision", "default"),
    [
        (None, "highest"),
        (None, "BF16_BF16_F32"),
        ("tensorfloat32", "highest"),
        ((lax.Precision.HIGH, lax.Precision.HIGHEST), None),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X3, None),
        (lax.DotAlgorithm("bfloat16", "bfloat16", "float32"), None),
    ],
    ids=["default", "default-algorithm", "name", "pair", "preset", "algorithm"],
)
def test_every_product_has_the_precision(as_if_built, precision, default, reduction, count):
    """The default's context ends before the backward pass."""
    hidden, kernel, labels, _ = arrays((4,))

    @jax.default_matmul_precision(default)
    def fused(hidden, kernel):
        options = {"precision": precision, "reduction": reduction}
        return jax_ops.linear_cross_entropy(hidden, kernel, labels, **options)

    with jax.default_matmul_precision(default):
        expected = products(lambda a, b: lax.dot(a, b, precision=precision), hidden, kernel)
    with jax.default_matmul_precision(None):
        step = jax.value_and_grad(lambda *a: jax.jit(fused)(*a).sum(), (0, 1))
        assert products(step, hidden, kernel) == expected * count


@pytest.mark.parametrize(
    ("policy", "reduction"),
    [
        ("dots_saveable", "mean"),
        ("dots_saveable", "none"),
        ("dots_with_no_batch_dims_saveable", "mean"),
        ("everything_saveable", "mean"),
    ],
)
def test_checkpoint_policies_keep_no_array_for_each_chunk(policy, reduction):
    op = functools.partial(linear_cross_entropy, chunk_size=8, reduction=reduction)
    op = jax.checkpoint(op, policy=getattr(jax.checkpoint_policies, policy))
    hidden, kernel, labels, bias = arrays((128,), 8, 256)
    _, kept = jax.eval_shape(
        lambda *a: jax.vjp(lambda h, k: op(h, k, labels, bias), *a), hidden, kernel
    )
    assert max(a.size for a in jax.tree.leaves(kept)) <= kernel.size
