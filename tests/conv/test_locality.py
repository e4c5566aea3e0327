"""A NaN or an infinity reaches the results that depend on it, and no others."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_ops
from jax_ops._src.conv import forms, rule
from jax_ops._src.conv.passes import KERNEL, Operands, Pass
from jax_ops._src.core.windows import Window
from jax_ops._src.normed_conv import rule as normed_conv
from tests import expect, oracles
from tests.conv.test_ops import each_op
from tests.helpers import assert_close, kernel_calls, normal, with_gradients


def poisoned(arrays):
    """The arrays with one bad element: the first of one of them, its last, or one at random."""
    rng = np.random.default_rng(0)
    for place, array in enumerate(arrays):
        spots = 0, -1, *rng.integers(array.size, size=2)
        for spot, value in zip(spots, (np.nan, np.inf, -np.inf, np.nan), strict=True):
            bad = array.copy()
            bad.flat[spot] = value
            yield [bad if i == place else a for i, a in enumerate(arrays)]


def assert_local(got, truth, clean, note):
    """What `truth` has finite does not depend on the poison, and so has its value without it."""
    got, finite = np.asarray(got), np.isfinite(truth)
    np.testing.assert_array_equal(np.isfinite(got), finite, note)
    np.testing.assert_array_equal(got[~finite].astype(float), truth[~finite], note)
    assert_close(
        np.where(finite, got, got.dtype.type(0)), clean.map(lambda a: np.where(finite, a, 0))
    )


def check_forms(names, dtype, shape, size, outputs, stride=1, padding=1, dilation=1, groups=1):
    batch, *image, channels = shape
    window = Window.over(image, size, stride, padding, dilation)
    arrays = Operands(
        normal(0, shape, dtype),
        normal(1, (*window.size, channels // groups, outputs), dtype),
        normal(2, (batch, *window.output(image), outputs), dtype),
    )
    options = {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
    options |= {"groups": groups}
    precision = lax.Precision.DEFAULT if names == "narrow" else lax.Precision.HIGHEST
    passes = [Pass(arrays, place, window, groups, precision) for place in range(3)]
    # In bfloat16 `flat` has the products of `lax`, but for this pass.
    passes = [passes[KERNEL]] if (names, dtype) == ("flat", "bfloat16") else passes
    pairs = [(p, name) for p in passes for name in names.split()]
    assert all(name in forms.applicable(p) for p, name in pairs)

    @jax.jit
    def run(*arrays):
        arrays = Operands(*arrays)
        return [forms.run(name, dataclasses.replace(p, arrays=arrays), None) for p, name in pairs]

    truth = functools.partial(oracles.conv.conv, **options)
    rounded = "float16" if (names, dtype) == ("narrow", "float32") else dtype  # TensorFloat-32.
    y, gradients = expect.multilinear(
        *arrays[:2], cotangent=arrays.features, truth=truth, rounded=rounded
    )
    for case, bad in enumerate(poisoned(arrays)):
        with np.errstate(invalid="ignore"):
            bad_y, bad_gradients = truth(*bad[:2], cotangent=bad[2])
        for got, (p, name) in zip(run(*bad), pairs, strict=True):
            expected = (*bad_gradients, bad_y)[p.wanted], (*gradients, y)[p.wanted]
            assert_local(got, *expected, f"{name}, pass {p.wanted}, poison {case}")


@pytest.mark.parametrize(
    "case",
    [
        ("blocks folded columns", "bfloat16", (2, 6, 8, 3), 3, 4, 2),
        ("blocks folded", "float32", (2, 12, 2), 7, 3, 3, ((5, 0),)),
        ("interleaved columns", "bfloat16", (2, 7, 5, 4), 3, 6, 1, 3, (3, 2), 2),
        ("interleaved", "float32", (2, 11, 2), 3, 3, 1, 0, 3),
        ("flat", "float32", (1, 3, 4, 4, 2), 3, 3),
        ("flat", "bfloat16", (1, 4, 4, 4, 2), 3, 3, 1, 0),
    ],
    ids=str,
)
@pytest.mark.costly(2)
def test_forms_around_libraries(patch_ops, case):
    check_forms(*case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        ("narrow", "bfloat16", (2, 9, 11, 32), 3, 32, 1, 1, 1, 8),  # Bundles,
        ("narrow", "float32", (2, 9, 11, 10), 3, 15, 2, 1, 1, 5),  # a ragged one, and phases.
        ("narrow", "bfloat16", (2, 10, 12, 3), 3, 24, 2),  # Folded, with filler before the taps,
        ("narrow", "float16", (2, 24, 2), 5, 8, 4, 2),  # and on both sides.
        ("narrow", "float16", (2, 9, 10, 136), 3, 3, 1, 2, 2),  # Chunks, and column tiles.
        ("narrow", "bfloat16", (1, 4, 5, 6, 32), 3, 64),  # The widest column tile.
        ("narrow", "bfloat16", (1, 4, 5, 6, 32), 3, 64, 2),  # Gathered windows.
        ("narrow", "bfloat16", (3000, 8, 8, 3), 3, 8),  # Several tiles for a block.
        ("depthwise", "bfloat16", (2, 3, 9, 40), 3, 40, 1, 1, 1, 40),
        ("depthwise", "float32", (2, 9, 10, 6), (3, 5), 6, 2, 2, 1, 6),  # Phases.
        ("depthwise", "float16", (2, 19, 3, 8), (5, 1), 8, 1, (4, 0), 2, 8),  # Down a column.
        ("depthwise", "float32", (2, 9, 10, 3), 3, 6, 2, 1, 1, 3),  # No tiles,
        ("depthwise", "bfloat16", (9000, 16, 4), 3, 8, 1, 1, 1, 4),  # and a survey of the kernel,
        ("columns", "float32", (9000, 16, 2), 3, 8),
        ("blocks folded", "bfloat16", (4000, 64, 8), 12, 2, 8, 4),  # or of both operands.
    ],
    ids=str,
)
def test_kernels(case):
    check_forms(*case)


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("groups", [8, 32])
def test_a_layer_with_its_bias_and_both_gradients(name, groups):
    options = {"stride": (1,), "padding": ((1, 1),), "dilation": (1,), "groups": groups}
    shapes = (2, 9, 32), (2, 9, 32), (3, 32 // groups, 32), (32,)
    arrays = [normal(i, shape, "bfloat16") for i, shape in enumerate(shapes)]
    step = jax.jit(with_gradients(functools.partial(getattr(jax_ops, name), **options)))
    y, gradients = expect.convolution(name, *arrays[1:], cotangent=arrays[0], **options)
    for case, bad in enumerate(poisoned(arrays)):
        with np.errstate(invalid="ignore"):
            truths = getattr(oracles.conv, name)(*bad[1:], cotangent=bad[0], **options)
        leaves = jax.tree.leaves(step(*bad)), jax.tree.leaves(truths), (y, *gradients)
        for triple in zip(*leaves, strict=True):
            assert_local(*triple, f"poison {case}")


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8, 32])
def test_nothing_but_nans(groups):
    x = np.full((8, 64, 64, 32), np.nan, "bfloat16")
    kernel = np.full((3, 3, 32 // groups, 32), np.nan, "bfloat16")
    op = functools.partial(jax_ops.conv, padding=1, groups=groups, implementation="cuda")
    results = jax.jit(with_gradients(op))(x, x, kernel)
    assert all(np.isnan(result).all() for result in jax.tree.leaves(results))


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "padding"), [(64, ((1, 1), (1, 1))), (40, ((0, 2), (2, 0)))])
def test_the_resident_kernels(monkeypatch, outputs, padding):
    if not normed_conv.is_available():
        pytest.skip("these kernels are for Hopper")
    monkeypatch.setattr(rule, "RESIDENT_POSITIONS", 0)
    shapes = (2, 7, 9, 32), (3, 3, 32, outputs), (2, 7, 9, outputs)
    *operands, cotangent = arrays = [normal(i, s, "bfloat16") for i, s in enumerate(shapes)]
    step = jax.jit(with_gradients(functools.partial(jax_ops.conv, padding=padding)))
    assert {"normed_conv_forward", "normed_conv_backward"} < {
        *kernel_calls(step, cotangent, *operands)
    }
    truth = functools.partial(
        oracles.conv.conv, stride=(1, 1), padding=padding, dilation=(1, 1), groups=1
    )
    clean = jax.tree.leaves(expect.multilinear(*operands, cotangent=cotangent, truth=truth))
    for case, (*bad, cotangent) in enumerate(poisoned(arrays)):
        with np.errstate(invalid="ignore"):
            wanted = jax.tree.leaves(truth(*bad, cotangent=cotangent))
        for each in zip(jax.tree.leaves(step(cotangent, *bad)), wanted, clean, strict=True):
            assert_local(*each, f"poison {case}")
