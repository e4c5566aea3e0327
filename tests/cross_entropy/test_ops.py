import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes, cross_entropy, in_blocks, positive
from tests.helpers import assert_close, kernel_calls, normal, with_gradients

REDUCTIONS = ["none", "sum", "mean"]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def check(implementation, *arrays, cotangent=None, **options):
    """Checks the logits' gradient alone, which is another path, and then all of them."""
    op = functools.partial(cross_entropy, implementation=implementation, **options)
    if cotangent is None:
        result = jax.eval_shape(op, *arrays)
        cotangent = positive(9, result.shape, result.dtype)
    loss, gradients = expect.cross_entropy(*arrays, cotangent=cotangent, **options)

    @jax.jit
    def step(*arrays):
        alone = with_gradients(lambda logits: op(logits, *arrays[1:]))(cotangent, arrays[0])
        return alone, with_gradients(op)(cotangent, *arrays)

    alone, got = step(*arrays)
    assert_close(alone, (loss, gradients[:1]))
    assert_close(got, (loss, gradients))
    return got


@given(
    before=st.lists(st.integers(2, 7), min_size=1, max_size=2),
    count=st.integers(3, 40) | st.integers(41, 2000),
    after=st.lists(st.integers(1, 7), max_size=1),
    soft=st.booleans(),
    weighted=st.tuples(st.booleans(), st.booleans()),
    padded=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    options=st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(REDUCTIONS),
            "label_smoothing": st.sampled_from([0.0, 0.1, 1.0]),
            "z_loss": st.sampled_from([0.0, 0.01]),
            "softcap": st.sampled_from([None, 2.0]),
            "temperature": st.sampled_from([1.0, 0.7]),
            "ignore_index": st.sampled_from([None, 1]),
        }
    ),
)
def test_any_options(implementation, before, count, after, soft, weighted, padded, dtype, options):
    shape, rows, axis, real = (
        (*before, count, *after),
        (*before, *after),
        len(before),
        count - padded,
    )
    wide = "float64" if dtype == "float64" else "float32"
    labels = classes(1, rows, real)
    if soft:
        labels = positive(1, shape, wide) / count
        np.moveaxis(labels, axis, 0)[real:] = 0
    weights = positive(2, rows, wide) if weighted[0] else None
    class_weights = positive(3, (count,), wide) if weighted[1] else None
    options = options | {"axis": axis, "num_classes": real if padded else None}
    with jax.enable_x64(dtype == "float64"):
        check(implementation, normal(0, shape, dtype), labels, weights, class_weights, **options)


def test_agrees_with_optax(implementation):
    x, label = normal(0, (7,)), np.int32(3)
    got = jax_ops.cross_entropy(x, label, implementation=implementation)
    assert_close(got, optax.softmax_cross_entropy_with_integer_labels(x, label))


@each_reduction
@pytest.mark.parametrize("soft", [False, True])
def test_ignored_rows_may_hold_anything(implementation, reduction, soft):
    x, labels, weights = normal(0, (8, 6)), classes(1, (8,), 6), positive(2, (8,))
    x[0, 1], x[1, 2], x[2], weights[:5] = np.nan, np.inf, -np.inf, 0
    if soft:
        labels = positive(1, x.shape)
        labels[3] = np.nan
    else:
        x[5], labels[3], labels[5] = np.nan, 99, -100
    arrays = x, labels, weights, positive(3, (6,))
    got = check(implementation, *arrays, reduction=reduction, z_loss=0.1, softcap=5.0)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(got))


@each_reduction
def test_bad_labels_give_nan_and_no_gradient(implementation, reduction):
    x, labels = normal(0, (6, 5)), np.int32([0, -1, 5, 2**31 - 1, -(2**31), 4])
    for others in ((), (positive(1, (6,)), positive(2, (5,)))):
        loss, gradients = check(implementation, x, labels, *others, reduction=reduction)
        assert np.isnan(loss).sum() == (4 if reduction == "none" else 1)
        assert all(np.isfinite(g).all() for g in gradients)
        assert not gradients[0][1:5].any()


@pytest.mark.parametrize("count", [6, 30_000])
@pytest.mark.parametrize("soft", [False, True])
def test_masked_classes_and_bad_logits(implementation, soft, count):
    x, labels = normal(0, (6, count)), np.int32([0, 1, 1, 1, 1, 1])
    x[:2, 1], x[2], x[3, 4], x[4, 4], x[5, 2:] = -np.inf, -np.inf, np.nan, np.inf, -np.inf
    labels = np.float32(labels[:, None] == np.arange(count)) if soft else labels
    loss, (d_x, *_) = check(implementation, x, labels, reduction="none", label_smoothing=0.2)
    assert np.isposinf(loss).tolist() == [0, 1, 1, 0, 0, 0]
    assert np.isfinite(d_x).all(1).tolist() == [1, 1, 1, 0, 0, 1]
    assert not d_x[2].any()


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_a_masked_target_leaves_the_others_their_tempered_gradient(implementation, soft, split):
    x, cotangent = normal(0, (3, 8)), positive(2, (3,))
    x[:2, 1], labels = -np.inf, positive(1, x.shape) if soft else np.int32([1, 0, 1])
    options = {"reduction": "none", "label_smoothing": 0.2, "temperature": 0.5}
    op = in_blocks(cross_entropy, 1 + soft) if split else cross_entropy
    step = with_gradients(lambda x: op(x, labels, implementation=implementation, **options))
    loss, gradients = expect.cross_entropy(x, labels, cotangent=cotangent, **options)
    assert_close(jax.jit(step)(cotangent, x), (loss, gradients[:1]))


@pytest.mark.parametrize("soft", [False, True])
def test_logits_offset_by_1e8(implementation, soft):
    x = 8 * np.round(normal(0, (5, 300))) + np.float32(1e8)
    labels = positive(1, x.shape) if soft else classes(1, (5,), 300)
    check(implementation, x, labels, label_smoothing=0.1)


def test_smoothing_over_the_most_negative_logits_does_not_overflow(implementation):
    x = np.full((2, 64), np.finfo("float32").min, "float32")
    x[:, 40] = 0
    check(implementation, x, np.int32([40, 40]), label_smoothing=0.1)


@pytest.mark.parametrize("why", ["ignored", "weights", "class_weights"])
def test_zero_total_weight(implementation, why):
    labels = np.full(4, -100 if why == "ignored" else 1)
    weights, class_weights = (
        np.full(4, why != "weights", "float32"),
        np.float32([1, why != "class_weights"]),
    )
    got = check(
        implementation, normal(0, (4, 2)), labels, weights, class_weights, label_smoothing=0.1
    )
    assert not any(a.any() for a in jax.tree.leaves(got))


def test_float16_under_a_loss_scale(implementation):
    x, labels = normal(0, (4000, 500), "float16"), classes(1, (4000,), 500)
    _, (got,) = check(implementation, x, labels, cotangent=np.float32(2**15))
    _, (expected,) = expect.cross_entropy(x, labels, cotangent=2**15)
    np.testing.assert_allclose(got, expected.value, rtol=2**-10, atol=2**-24)


def test_labels_are_compared_by_value(implementation):
    x, labels = normal(0, (2, 200)), np.uint8([156, 3])
    loss, _ = check(implementation, x, labels, reduction="none")
    assert loss.all()


def test_weights_broadcast_and_may_be_a_mask(implementation):
    x, labels, mask = normal(0, (3, 4, 5)), classes(1, (3, 4), 5), np.array([1, 0, 1, 1], bool)
    got = cross_entropy(x, labels, mask, implementation=implementation)
    assert_close(got, expect.cross_entropy(x, labels, np.tile(mask, (3, 1)), cotangent=1)[0])


def test_mean_of_millions_of_rows(implementation):
    count, row = 20_000_001, jnp.array([0.3, -0.2])
    op = functools.partial(jax_ops.cross_entropy, return_stats=True, implementation=implementation)
    loss, stats = jax.jit(op)(np.tile(row, (count, 1)), np.ones(count, "int8"))
    np.testing.assert_allclose(
        [loss, stats.total_weight], [np.log1p(np.exp(0.5)), count], rtol=3e-6
    )


@pytest.mark.parametrize(("count", "axis"), [(7, 1), (300, 0), (50_000, 1)])
def test_stats(implementation, count, axis):
    x, labels = np.round(normal(0, (6, count))), np.int32([0, 1, -100, 3, 4, 5])
    x[0], x[1, [2, 5]], x[:, -1] = -np.inf, np.nan, 99
    options = {"axis": axis, "num_classes": count - 1, "implementation": implementation}
    op = functools.partial(jax_ops.cross_entropy, labels=labels, return_stats=True, **options)
    (_, stats), _ = jax.jit(jax.value_and_grad(op, has_aux=True))(np.moveaxis(x, 1, axis))
    assert_close(stats.logsumexp, jax.nn.logsumexp(x[:, :-1], 1))
    assert stats.prediction.tolist() == x[:, :-1].argmax(1).tolist()
    assert stats.total_weight == 5
    assert not jax.jit(jax.grad(lambda x: op(x)[1].logsumexp[3]))(np.moveaxis(x, 1, axis)).any()


def test_a_training_step_reads_the_logits_once(as_if_built):
    x, labels = normal(0, (4, 8), "bfloat16"), classes(1, (4,), 8)
    assert kernel_calls(jax.value_and_grad(jax_ops.cross_entropy), x, labels) == ["cross_entropy"]


def test_caffe2_losses(implementation, as_if_built):
    x, labels, weights = normal(0, (4, 2, 3)), classes(1, (4, 1), 6), positive(2, (4,))
    options = {"scale": 3.0, "implementation": implementation}
    p, loss = jax_ops.softmax_with_loss(x, labels, weights, **options)
    expected, _ = expect.cross_entropy(x.reshape(4, 6), labels[:, 0], weights, cotangent=1)
    assert_close((p, loss), (jax.nn.softmax(x, (1, 2)), 3 * expected.value))

    labels = classes(1, (4, 3), 3) - 1
    p, loss = jax_ops.spatial_softmax_with_loss(x, labels, channel_axis=1, **options)
    expected, _ = expect.cross_entropy(x, labels, axis=1, ignore_index=-1, cotangent=1)
    assert_close((p, loss), (jax.nn.softmax(x, 1), 3 * expected.value))

    unused = kernel_calls(lambda *a: jax_ops.softmax_with_loss(*a)[1], x, labels[:, 0])
    assert unused == ["cross_entropy"]
    assert np.isnan(jax_ops.softmax_with_loss(x, np.full(4, -100), **options)[1])


@pytest.mark.parametrize("label_shape", [(6,), (6, 1), (2, 3)])
@pytest.mark.parametrize("weight_shape", [(6,), (2, 3)])
def test_shapes_of_softmax_with_loss(implementation, label_shape, weight_shape):
    x, labels, weights = normal(0, (2, 3, 4)), classes(1, label_shape, 4), positive(2, weight_shape)
    p, loss = jax_ops.softmax_with_loss(x, labels, weights, axis=2, implementation=implementation)
    expected, _ = expect.cross_entropy(
        x.reshape(6, 4), labels.ravel(), weights.ravel(), cotangent=1
    )
    assert_close((p, loss), (expect.softmax(x, cotangent=x)[0], expected.value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.ones((3, 2), int)}, r"labels must .* \(6, 1\) or \(2, 3\), .* got \(3, 2\)"),
        ({"weights": np.ones(3)}, r"weights must have shape \(6,\) or \(2, 3\), got \(3,\)"),
        ({"logits": np.ones((2, 3, 0))}, r"logits must .* \(2, 3, 0\)"),
    ],
    ids=["labels", "weights", "logits"],
)
def test_mistakes_in_softmax_with_loss(change, message):
    arguments = {"logits": np.ones((2, 3, 4)), "labels": np.ones((2, 3), int), "axis": 2}
    with pytest.raises(ValueError, match=message):
        jax_ops.softmax_with_loss(**arguments | change)


def test_the_spatial_loss_names_its_own_axis_argument():
    with pytest.raises(ValueError, match="which channel_axis names"):
        jax_ops.spatial_softmax_with_loss(np.ones(3), np.int32(0), channel_axis=1)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"logits": np.ones((2, 0))}, ValueError),
        ({"labels": np.ones(3, int)}, ValueError),
        ({"labels": np.ones(2)}, ValueError),
        ({"labels": np.ones(2, bool)}, TypeError),
        ({"weights": np.ones(3)}, ValueError),
        ({"class_weights": np.ones(2)}, ValueError),
        ({"label_smoothing": 1.5}, ValueError),
        ({"label_smoothing": jnp.ones(1)}, ValueError),
        ({"label_smoothing": None}, TypeError),
        ({"temperature": 0}, ValueError),
        ({"temperature": jnp.array(True)}, TypeError),
        ({"where": np.ones(3)}, TypeError),
        ({"where": np.ones(2, bool)}, ValueError),
        ({"z_loss": np.nan}, ValueError),
        ({"softcap": 0}, ValueError),
        ({"reduction": "average"}, ValueError),
        ({"num_classes": 4}, ValueError),
        ({"num_classes": 0}, ValueError),
        ({"ignore_index": 2**40}, ValueError),
        ({"return_stats": 1}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_mistakes(change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} must"):
        jax_ops.cross_entropy(**{"logits": np.ones((2, 3)), "labels": np.ones(2, int)} | change)


def test_labels_that_are_a_slice_at_an_odd_offset(implementation):
    """As the next tokens of a language model are. XLA passes them in place."""
    x, tokens = normal(0, (65, 10)), classes(1, (66,), 10)
    op = functools.partial(jax_ops.cross_entropy, implementation=implementation)
    got = jax.jit(lambda x, t: op(x, t[1:]))(x, tokens)
    both = jax.jit(jax.value_and_grad(lambda x, t: op(x, t[1:])))(x, tokens)
    loss, gradients = expect.cross_entropy(x, tokens[1:], cotangent=1)
    assert_close((got, both), (loss, loss, gradients))
