import functools
import math

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ops
from tests import expect
from tests.cross_entropy.data import classes, positive
from tests.helpers import assert_close, assert_equal, kernel_calls, normal, with_gradients
from tests.oracles import resize as oracle
from tests.resized_loss.data import resized_cross_entropy

GEOMETRIES = [
    ((3, 4), (12, 16)),
    ((2, 35), (3, 41)),
    ((7, 5), (3, 11)),
    ((1, 2), (9, 2)),
    ((5,), (37,)),
    ((2, 3, 2), (5, 4, 6)),
]


def check(implementation, logits, labels, *arrays, axis=-1, **options):
    real = "float64" if logits.dtype == "float64" else "float32"
    # A power of two does not round the gradient of a sum again.
    cotangent = (
        positive(5, labels.shape, real) if options["reduction"] == "none" else np.array(0.5, real)
    )
    truth = functools.partial(
        oracle.resized_cross_entropy, logits, labels, *arrays, cotangent=cotangent, **options
    )
    loss, (gradient, *others) = expect.summed(truth(), truth(magnitudes=True))
    planar = functools.partial(np.moveaxis, source=-1, destination=axis)
    options |= {"channel_axis": axis, "implementation": implementation}
    step = jax.jit(with_gradients(functools.partial(resized_cross_entropy, **options)))
    with jax.enable_x64(real == "float64"):
        got = step(cotangent, planar(logits), labels, *arrays)
    assert_close(got, (loss, gradient.map(planar), *others))


@hypothesis.given(
    st.sampled_from(GEOMETRIES),
    st.sampled_from([19, 2, 8, 3]),
    st.sampled_from([-1, 1]),
    st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "align_corners": st.booleans(),
            "label_smoothing": st.sampled_from([0.0, 0.2]),
            "reduction": st.sampled_from(["mean", "none", "sum"]),
        }
    ),
)
def test_against_the_oracle(implementation, shapes, count, axis, dtype, weighted, options):
    logits, labels = (
        normal(0, (2, *shapes[0], count), dtype),
        classes(1, (2, *shapes[1]), count + 1),
    )
    weights = (positive(2, labels.shape), positive(3, (count,))) if weighted else ()
    weights = [w.astype("float64") if dtype == "float64" else w for w in weights]
    check(implementation, logits, labels, *weights, axis=axis, ignore_index=count, **options)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_masks_bad_labels_and_hidden_nans(implementation, label_smoothing):
    """With a factor of 3, some pixels lie on a logit, and give its neighbours the weight 0."""
    logits, labels = normal(0, (3, 3, 4, 5)), classes(1, (3, 9, 12), 4)
    weights = positive(2, labels.shape)
    logits[0, 1, 1, 4] = logits[0, 0, 3, 2] = -np.inf
    labels[0, 4, 4], labels[0, 8, 0] = 5, -1
    logits[1, 1, 2, 0], labels[1, 2:4, 5:10], weights[1, 4:7, 5:10] = np.nan, -100, 0
    logits[2, 0, 0, 3] = np.nan
    op = functools.partial(
        resized_cross_entropy, weights=weights, label_smoothing=label_smoothing, reduction="none"
    )
    cotangent, step = (
        positive(3, labels.shape),
        functools.partial(op, implementation=implementation),
    )
    got = jax.jit(with_gradients(step))(cotangent, logits, labels)
    options = {"cotangent": cotangent, "label_smoothing": label_smoothing, "reduction": "none"}
    truth = functools.partial(oracle.resized_cross_entropy, logits, labels, weights, **options)
    loss, (gradient, _) = expect.summed(truth(), truth(magnitudes=True))
    assert np.isfinite(gradient.value[:2]).all() and np.isfinite(gradient.value[2, 2:]).all()
    assert_close(got, (loss, gradient))


def test_the_statistics_are_those_of_the_large_logits(implementation):
    """Small whole numbers blend exactly, and often tie."""
    logits, labels = normal(0, (2, 3, 4, 19)).round(), classes(1, (2, 12, 8), 19)
    logits[1, 0, 0, 11], logits[1, 2, 3], logits[0, 2, 0, 9] = np.nan, -np.inf, np.inf
    options = {"class_weights": positive(2, (19,)), "ignore_index": 3, "return_stats": True}
    large = jax_ops.resize(logits, labels.shape[1:], implementation="xla")
    _, expected = jax_ops.cross_entropy(large, labels, **options, implementation="xla")
    _, got = resized_cross_entropy(logits, labels, **options, implementation=implementation)
    assert_equal(got.prediction, expected.prediction)
    assert_close(got, expect.alike(expected))


def test_the_large_logits_are_not_rounded(implementation):
    """In bfloat16 the blends of 256 and 258 would be one of the two."""
    logits = jnp.array([[[256, 256], [258, 256]]], "bfloat16")
    labels = np.ones((1, 4), "int32")
    got = resized_cross_entropy(logits, labels, reduction="none", implementation=implementation)
    np.testing.assert_allclose(got[0], np.logaddexp(0, [0, 0.5, 1.5, 2]), 1e-6)


def test_huge_equal_logits_share_the_probability(implementation):
    logits = np.repeat(1e10 * positive(0, (1, 3, 3, 1)), 2, -1)
    op = functools.partial(resized_cross_entropy, implementation=implementation)
    loss, gradient = jax.jit(jax.value_and_grad(op))(logits, np.zeros((1, 7, 11), "int32"))
    np.testing.assert_allclose([loss, *gradient.sum((0, 1, 2))], [math.log(2), -0.5, 0.5], 1e-5)


def test_scale_and_smoothing_may_be_traced(implementation):
    logits, labels = normal(0, (2, 2, 3, 4)), classes(1, (2, 5, 6), 4)

    def ours(x, scale, smoothing):
        options = {"scale": scale, "label_smoothing": smoothing, "implementation": implementation}
        return resized_cross_entropy(x, labels, **options)

    def apart(x, scale, smoothing):
        large = jax_ops.resize(x, (5, 6), implementation="xla")
        return scale * jax_ops.cross_entropy(
            large, labels, label_smoothing=smoothing, implementation="xla"
        )

    for wanted in 0, (0, 1, 2):
        got, expected = (
            jax.jit(jax.value_and_grad(f, wanted))(logits, 0.25, 0.1) for f in (ours, apart)
        )
        assert_close(got, expect.alike(expected))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_large_logits_are_never_in_memory(implementation, reduction):
    logits = jax.ShapeDtypeStruct((2, 64, 64, 150), "bfloat16")
    labels = jax.ShapeDtypeStruct((2, 512, 512), "int32")
    options = {"reduction": reduction, "implementation": implementation}
    step = jax.grad(lambda x, labels: resized_cross_entropy(x, labels, **options).sum())
    scratch = jax.jit(step).lower(logits, labels).compile().memory_analysis().temp_size_in_bytes
    assert scratch < math.prod(labels.shape) * 150 * 2 / 2


def test_a_summed_loss_and_its_gradient_are_one_call(as_if_built):
    op = functools.partial(resized_cross_entropy, return_stats=True, implementation="cuda")
    arrays = normal(0, (2, 3, 3, 4)), classes(1, (2, 6, 6), 4)
    assert kernel_calls(jax.value_and_grad(op, has_aux=True), *arrays) == ["resized_cross_entropy"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op, x, y: op(x, y[:1]), ValueError, r"labels must have shape \(2, \*size\)"),
        (lambda op, x, y: op(x, y[..., None]), ValueError, "no axis of classes"),
        (lambda op, x, y: op(x, y.astype("float32")), TypeError, "labels must have an integer"),
        (lambda op, x, y: op(x[0, 0], y), ValueError, "logits must have shape"),
        (lambda op, x, y: op(x[..., :0], y), ValueError, "logits must have between 1 and"),
        (lambda op, x, y: op(x[:, :0], y), ValueError, "each spatial size of logits"),
        (lambda op, x, y: op(x, y, x[..., 0]), ValueError, "weights must broadcast"),
        (
            lambda op, x, y: op(x, y, None, np.ones(3)),
            ValueError,
            r"class_weights must have shape \(4,\)",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(resized_cross_entropy, normal(0, (2, 3, 3, 4)), classes(1, (2, 6, 6), 4))
