"""Which code a program holds. Nothing here runs a kernel, so no GPU is needed."""

import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src.core import extension, primitive
from jax_ops._src.testing.transforms import DERIVATIVES
from tests.conventions.table import every_op, ops_where
from tests.helpers import assert_close, kernel_calls, lowered_text, of_floats, with_gradients

pytestmark = pytest.mark.usefixtures("as_if_built")


@pytest.fixture(params=[None, "cuda"])
def on_kernels(request, entry):
    """A value of `implementation` that takes the kernels."""
    return "cuda" if entry.picks else request.param


@every_op
def test_cuda_programs_hold_the_kernels(entry, on_kernels):
    arrays, op = entry.arrays(), entry.using(on_kernels)
    assert [k for k in kernel_calls(op, *arrays) if k != "mend_conv"] == [entry.kernels[0]]
    both = with_gradients(op), entry.cotangent(arrays), *arrays
    assert kernel_calls(*both) == sorted(entry.kernels)
    assert "scatter" not in lowered_text(*both)


@pytest.mark.parametrize(
    ("implementation", "platform"), [("xla", "cuda"), (None, "cpu"), (None, "tpu"), (None, "rocm")]
)
@every_op
@pytest.mark.costly(8)
def test_other_programs_hold_none(entry, implementation, platform):
    arrays = entry.arrays()
    step = with_gradients(entry.using(implementation))
    assert kernel_calls(step, entry.cotangent(arrays), *arrays, platform=platform) == []


@every_op
@pytest.mark.costly(5)
def test_no_scatter_of_a_reference_subtracts(entry):
    """On a GPU, XLA would make it a compare-and-swap loop."""
    arrays = entry.arrays()
    text = lowered_text(with_gradients(entry.using("xla")), entry.cotangent(arrays), *arrays)
    for function in text.split("func.func"):
        negated = set(re.findall(r"(%\w+) = stablehlo.negate", function))
        for result, operand in re.findall(r"(%\w+) = stablehlo.(?:resh|broad)\w+ (%\w+)", function):
            negated |= {result} if operand in negated else set()
        assert not negated & set(re.findall(r'"stablehlo.scatter"\(.*, (%\w+)\)', function))


@every_op
@pytest.mark.costly(5)
def test_an_op_lowers_the_same_whatever_is_around_it(entry):
    """With or without a `jit`, on an argument or a computed array, and for any cotangent."""
    (first, *others), op = entry.arrays(), entry.using(None)

    def calls(wrap, before, factor):
        loss = wrap(lambda x: factor * op(before(x), *others).sum())
        text = lowered_text(jax.value_and_grad(loss), first)
        return sorted(re.findall(r"custom_call (@jax_ops_\w+)\(.*?\)(.*?)(?: loc.*)?\n", text))

    assert calls(lambda f: f, lambda x: x, 1) == calls(jax.jit, jnp.sin, 0.25)


@every_op
@pytest.mark.costly
def test_platform_is_read_at_lowering(entry):
    traced = jax.jit(entry.using(None)).trace(*entry.arrays())
    for platform in ("cpu", "cuda", "cpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (f"@jax_ops_{entry.kernels[0]}" in text) <= (platform == "cuda")
        assert entry.picks or (f"@jax_ops_{entry.kernels[0]}" in text) == (platform == "cuda")


def step_under_two_vmaps(entry, on_kernels):
    arrays = entry.arrays()
    axes = tuple(0 if batched else None for batched in entry.batched)
    op = jax.vmap(jax.vmap(entry.using(on_kernels), axes), axes)
    stacked = [
        np.tile(a, (2, 3, *[1] * a.ndim)) if b else a
        for a, b in zip(arrays, entry.batched, strict=True)
    ]
    return with_gradients(op), jax.eval_shape(op, *stacked), *stacked


@every_op
@pytest.mark.costly(8)
def test_vmap_is_one_call_in_each_pass(entry, on_kernels):
    assert kernel_calls(*step_under_two_vmaps(entry, on_kernels)) == sorted(entry.kernels)


with_a_buffer_for_each_gradient = ops_where(lambda entry: "hinge_backward" in entry.kernels)


@with_a_buffer_for_each_gradient
def test_under_vmap_the_parameters_gradients_leave_the_kernel_summed(entry, on_kernels):
    text = lowered_text(*step_under_two_vmaps(entry, on_kernels))
    assert "while" not in text
    assert "stablehlo.reduce" not in text


@with_a_buffer_for_each_gradient
def test_unwanted_gradients_are_empty_buffers(entry, on_kernels):
    op, (first, *others) = of_floats(entry.using(on_kernels), entry.arrays())
    text = lowered_text(jax.grad(lambda first: op(first, *others).sum()), first)
    (call,) = (line for line in text.splitlines() if f"@jax_ops_{entry.kernels[1]}" in line)
    assert call.count("tensor<0xf32>") == len(others)


@every_op
@pytest.mark.costly
def test_cuda_is_refused_elsewhere(entry):
    with jax.default_device("cpu"), pytest.raises(RuntimeError, match="compiled for cpu"):
        entry.using("cuda")(*entry.arrays())


@every_op
@pytest.mark.costly
def test_without_kernels_cuda_is_refused(entry, monkeypatch):
    monkeypatch.setattr(extension, "obstacle", lambda: "there was no nvcc")
    with pytest.raises(RuntimeError, match="there was no nvcc"):
        kernel_calls(entry.using("cuda"), *entry.arrays(batch=11))


@ops_where(lambda entry: not entry.picks)
@pytest.mark.costly
def test_without_kernels_the_default_warns_once(entry, monkeypatch):
    monkeypatch.setattr(extension, "obstacle", lambda: "there was no nvcc")
    primitive._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="there was no nvcc"):
        assert kernel_calls(entry.using(None), *entry.arrays(batch=11)) == []
    with warnings.catch_warnings(action="error"):
        assert kernel_calls(entry.using(None), *entry.arrays(batch=13)) == []


def test_a_build_without_an_op_runs_its_reference_or_says_why_not(monkeypatch):
    module = types.SimpleNamespace(handlers=dict, left_out="softmax")
    monkeypatch.setattr(extension, "MODULE", module)
    primitive._warn_once.cache_clear()
    x = np.zeros((17, 19), "float32")
    assert kernel_calls(jax_ops.log_softmax, x, platform="cpu") == []
    with pytest.warns(UserWarning, match="the kernels of softmax were left out"):
        assert kernel_calls(jax_ops.log_softmax, x) == []
    with pytest.raises(RuntimeError, match="the kernels of softmax were left out"):
        kernel_calls(lambda x: jax_ops.log_softmax(x, implementation="cuda"), x)


@every_op
@pytest.mark.sampled
def test_export_for_two_platforms_and_any_batch(entry):
    arrays = entry.arrays()
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = entry.types(batch)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_{k}") for k in entry.kernels]
    export = jax.export.export(
        jax.jit(entry.using(None)), platforms=("cpu", "cuda"), disabled_checks=allowed
    )
    loaded = jax.export.deserialize(export(*shapes).serialize())
    assert_close(loaded.call(*arrays), entry.expected(entry.cotangent(arrays), *arrays)[0])


@every_op
@pytest.mark.costly(5)
def test_export_of_both_passes_on_the_kernels_for_any_batch(entry):
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = entry.types(batch)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_{k}") for k in entry.kernels]
    step = jax.jit(with_gradients(entry.using("cuda")))
    export = jax.export.export(step, platforms=("cuda",), disabled_checks=allowed)
    text = export(jax.eval_shape(entry.using("cuda"), *shapes), *shapes).mlir_module()
    assert all(f"jax_ops_{kernel}" in text for kernel in entry.kernels)


@ops_where(lambda entry: entry.linear or entry.forward_mode)
def test_derivatives_that_the_kernels_do_not_refuse(entry):
    first, *others = entry.arrays(batch=1)
    for name in DERIVATIVES if entry.linear else ("jvp", "jacfwd"):
        derivative = DERIVATIVES[name](lambda x: (entry.using("cuda")(x, *others) ** 3).sum())
        assert kernel_calls(derivative, first)
