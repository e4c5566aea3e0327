"""Each fused loss, by chunks of rows and of classes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops
from tests import expect
from tests.cross_entropy import data
from tests.cross_entropy.test_split_classes import run
from tests.helpers import assert_close, normal, with_gradients
from tests.meshes import AUTO, each_axis_type, make_mesh

COMMON = {"softcap": 4.0, "temperature": 0.8, "num_classes": 21}
LOSSES = {
    "cross_entropy": ("cross_entropy", {"label_smoothing": 0.1, "z_loss": 0.01}),
    "rows": ("cross_entropy", {"reduction": "none"}),
    "log_probs": ("log_probs", {}),
    "kl": ("divergence", {"teacher_softcap": 3.0}),
    "reverse_kl": ("divergence", {"kind": "reverse_kl", "reduction": "none"}),
    "js": ("divergence", {"kind": "js", "beta": 0.2}),
}
each_loss = pytest.mark.parametrize("loss", LOSSES)
each_chunk_axis = pytest.mark.parametrize("chunk_axis", ["rows", "classes"])


def problem(loss, rows=(2, 7), count=24, dtype="float32", **more):
    """The op, its arrays with a cotangent in front, and a function for what it should give."""
    (name, options), name_of = LOSSES[loss], "linear_{}".format
    hidden, kernel, bias = (
        normal(0, (*rows, 3), dtype),
        normal(1, (3, count), dtype),
        normal(2, (count,), dtype),
    )
    if name == "divergence":
        teacher = (
            normal(3, (*rows, 5), dtype),
            normal(4, (5, count), dtype),
            normal(5, (count,), dtype),
        )
        arrays = hidden, kernel, bias, *teacher
    else:
        labels = data.classes(3, rows + (2,) * (name == "log_probs"), 21)
        labels[0] = -100 if len(rows) == 1 else labels[0]
        arrays = hidden, kernel, labels, bias
    options = COMMON | options
    op = functools.partial(getattr(data, name_of(name)), **options, **more)
    result = jax.eval_shape(op, *arrays)
    cotangent = normal(6, result.shape, result.dtype)
    expected = functools.partial(
        expect.linear, name_of(name), *arrays, cotangent=cotangent, **options
    )
    return op, (cotangent, *arrays), expected


@each_loss
@each_chunk_axis
@pytest.mark.costly(3)
def test_with_a_last_chunk_that_is_shorter(implementation, loss, chunk_axis):
    op, arrays, expected = problem(
        loss, (13,), 23, chunk_axis=chunk_axis, chunk_size=5, implementation=implementation
    )
    assert_close(jax.jit(with_gradients(op))(*arrays), expected())


@each_loss
@each_chunk_axis
@pytest.mark.costly(1)
def test_bfloat16_with_tied_kernels(implementation, loss, chunk_axis):
    options = {"chunk_axis": chunk_axis, "chunk_size": 8, "logits_dtype": "float32"}
    op, arrays, expected = problem(loss, dtype="bfloat16", implementation=implementation, **options)

    def tied(*arrays):
        return op(*(a.T if a.shape[1:] == (24,) else a for a in arrays), transpose_kernel=True)

    assert_close(jax.jit(with_gradients(tied))(*arrays), expected())


@each_loss
@each_chunk_axis
@pytest.mark.costly(1)
def test_check_grads(x64, implementation, loss, chunk_axis):
    options = {"chunk_axis": chunk_axis, "chunk_size": 8, "implementation": implementation}
    op, (_, *arrays), _ = problem(loss, dtype="float64", **options)

    def function(hidden, kernel, temperature):
        return op(hidden, kernel, *arrays[2:], temperature=temperature)

    check_grads(jax.jit(function), (*arrays[:2], jnp.float64(0.8)), 1, ["rev"])


@each_loss
@each_chunk_axis
@pytest.mark.costly(1)
def test_nan_in_a_row_that_does_not_count(implementation, loss, chunk_axis):
    options = {"chunk_axis": chunk_axis, "chunk_size": 8, "implementation": implementation}
    if LOSSES[loss][0] == "divergence":
        options["weights"] = np.arange(16) > 0
    op, (cotangent, hidden, *others), _ = problem(loss, (16,), **options)
    if loss == "log_probs":
        cotangent[0] = 0
    step = jax.jit(with_gradients(op))
    _, expected = step(cotangent, hidden, *others)
    hidden[0, 1] = np.nan
    assert_close(step(cotangent, hidden, *others)[1], expected)


@each_chunk_axis
@pytest.mark.parametrize("ignore_index", [-100, 12])
def test_a_label_just_past_the_classes_is_bad(implementation, chunk_axis, ignore_index):
    """By rows, the 11 classes are padded to 16."""
    arrays = normal(0, (4, 3)), normal(1, (3, 11)), np.int32([10, 11, 12, 16]), normal(2, (11,))
    options = {"reduction": "none", "ignore_index": ignore_index, "label_smoothing": 0.1}
    op = functools.partial(
        data.linear_cross_entropy,
        chunk_axis=chunk_axis,
        chunk_size=8,
        implementation=implementation,
        **options,
    )
    cotangent = np.ones(4, "float32")
    assert_close(
        jax.jit(with_gradients(op))(cotangent, *arrays),
        expect.linear_cross_entropy(*arrays, cotangent=cotangent, **options),
    )


@each_loss
@pytest.mark.costly(1)
def test_a_large_vocabulary_that_is_padded(implementation, loss):
    """The 4104 classes are a multiple of 8, and are padded to 4224."""
    op, arrays, expected = problem(loss, (6,), 4104, chunk_size=3, implementation=implementation)
    got = jax.jit(with_gradients(functools.partial(op, num_classes=None)))(*arrays)
    assert_close(got, expected(num_classes=None))


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 50264])
def test_no_chunk_of_logits_is_padded(classes):
    shapes = [((4096, 768), "bfloat16"), ((classes, 768), "bfloat16"), ((4096,), "int32")]
    op = functools.partial(jax_ops.linear_cross_entropy, transpose_kernel=True, chunk_size=2048)
    step = jax.jit(jax.grad(op, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    padded = re.findall(r"\[(\d+,\d+)\]\S* pad\(", step.compile().as_text())
    assert set(padded) == {"50304,768"}


def test_statistics_and_a_masking_bias_by_classes(implementation):
    _, (_, hidden, kernel, labels, bias), _ = problem("rows")
    bias[8:16], hidden[0, 0], labels = -np.inf, 0, labels % 8
    bias[[3, 20]] = 9  # A tie between two chunks.
    options = {"label_smoothing": 0.1, "return_stats": True, "implementation": implementation}
    got = data.linear_cross_entropy(
        hidden, kernel, labels, bias, chunk_axis="classes", chunk_size=8, **options
    )
    assert_close(
        got, jax.device_get(jax_ops.cross_entropy(hidden @ kernel + bias, labels, **options))
    )


@each_chunk_axis
def test_logits_dtype(implementation, chunk_axis):
    """The exact logits are 128.375 and 128, which bfloat16 cannot tell apart."""
    hidden, kernel = jnp.ones((1, 2), "bfloat16"), jnp.array([[128, 128], [0.375, 0]], "bfloat16")
    arrays, options = (
        (hidden, kernel, np.int32([0])),
        {"chunk_axis": chunk_axis, "implementation": implementation},
    )
    exact = np.log1p(np.exp(-0.375))
    assert_close(jax_ops.linear_cross_entropy(*arrays, **options), np.log(2))
    assert_close(jax_ops.linear_cross_entropy(*arrays, logits_dtype="float32", **options), exact)
    assert_close(jax_ops.linear_log_probs(*arrays, **options).log_probs, np.array([-exact]))


@each_loss
@each_chunk_axis
@pytest.mark.costly(1)
def test_no_pass_holds_the_logits(implementation, loss, chunk_axis):
    options = {"chunk_axis": chunk_axis, "chunk_size": 128, "implementation": implementation}
    op, arrays, _ = problem(loss, (4096,), 8192, **options)
    memory = jax.jit(with_gradients(op)).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 8192 * 4 / 2


@each_loss
@pytest.mark.costly
def test_the_backward_pass_keeps_only_the_results_of_each_chunk_of_classes(loss):
    op, (_, hidden, *others), _ = problem(loss, (9,), 26, chunk_axis="classes", chunk_size=2)
    pullback = jax.eval_shape(lambda h: jax.vjp(lambda h: op(h, *others), h)[1], hidden)
    kept = [array for array in jax.tree.leaves(pullback) if 13 in array.shape]
    # A second index for each row adds its log-probability, and whether the chunk holds it.
    most = 7 if loss == "log_probs" else 5
    assert 0 < sum(array.size for array in kept) <= most * 9 * 13


def specs(arrays, rows, classes):
    def spec(array):
        if array.shape[-1:] == (24,):
            return P(*[None] * (array.ndim - 1), classes)
        return P(rows) if array.ndim else P()

    return [spec(array) for array in arrays]


@pytest.mark.sampled
@each_axis_type
@each_loss
@each_chunk_axis
def test_rows_and_classes_on_a_mesh(route, axis_type, loss, chunk_axis):
    op, arrays, expected = problem(
        loss, (32,), chunk_axis=chunk_axis, chunk_size=8, implementation=route
    )
    got, traffic = run(with_gradients(op), axis_type, specs(arrays, "data", "model"), arrays)
    assert_close(got, expected())
    assert traffic <= 16 * 3  # A device's share of the gradient of `hidden`.


@pytest.mark.sampled
@each_loss
@each_chunk_axis
def test_an_automatic_mesh_exchanges_nothing_inside_a_loop(route, loss, chunk_axis):
    op, arrays, _ = problem(loss, (64,), chunk_axis=chunk_axis, chunk_size=8, implementation=route)
    mesh = make_mesh(AUTO, AUTO)
    placed = jax.device_put(
        list(arrays), [NamedSharding(mesh, spec) for spec in specs(arrays, "data", None)]
    )
    text = jax.jit(with_gradients(op)).lower(*placed).compile().as_text()
    loops, entry = text.split("\nENTRY ")
    exchange = r" (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    assert " while(" in entry
    assert bool(re.search(exchange, entry)) == (mesh.size > 1)
    assert not re.search(exchange, loops)


@pytest.mark.parametrize(
    "change",
    [
        {"teacher_hidden": np.ones((3, 5))},
        {"teacher_kernel": np.ones((5, 4))},
        {"teacher_kernel": np.ones((2, 3))},
        {"teacher_bias": np.ones(2)},
        {"logits_dtype": "int32"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_mistakes(change):
    arguments = {"hidden": np.ones((4, 2)), "kernel": np.ones((2, 3))}
    arguments |= {"teacher_hidden": np.ones((4, 5)), "teacher_kernel": np.ones((5, 3))}
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(change))} must"):
        jax_ops.linear_divergence(**arguments | change)
