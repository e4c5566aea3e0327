"""Dtypes, empty arrays, static mistakes, determinism and memory, for every op."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.conventions.table import every_op
from tests.helpers import (
    assert_close,
    assert_equal,
    floats,
    lowered_text,
    of_floats,
    with_gradients,
)

pytestmark = every_op


def check_against_oracle(entry, implementation, arrays):
    cotangent = entry.cotangent(arrays)
    result, gradients = jax.jit(with_gradients(entry.using(implementation)))(cotangent, *arrays)
    widest = jnp.result_type("float32", *(arrays[i] for i in floats(arrays)))
    assert result.dtype == (widest if entry.loss else arrays[0].dtype)
    assert [g.dtype for g in gradients] == [arrays[i].dtype for i in floats(arrays)]
    # A product in between is no more accurate than the narrowest of the arrays.
    narrowest = min((arrays[i].dtype for i in floats(arrays)), key=lambda dtype: dtype.itemsize)
    got = jax.tree.map(lambda a: a.astype(narrowest) if entry.composite else a, (result, gradients))
    assert_close(got, entry.expected(cotangent, *arrays))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.sampled
def test_each_dtype(entry, implementation, dtype):
    with jax.enable_x64(dtype == "float64"):
        check_against_oracle(entry, implementation, entry.arrays(dtype=dtype))


@pytest.mark.parametrize(
    ("data", "others"), [("bfloat16", "float32"), ("float32", "float16"), ("float32", "float64")]
)
@pytest.mark.sampled
def test_mixed_dtypes(entry, implementation, data, others, x64):
    arrays = (entry.arrays(dtype=data)[0], *entry.arrays(dtype=others)[1:])
    check_against_oracle(entry, implementation, arrays)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
@pytest.mark.sampled
def test_any_index_dtype(entry, implementation, dtype, x64):
    arrays = entry.arrays()
    cast = [a if i in floats(arrays) else a.astype(dtype) for i, a in enumerate(arrays)]
    op = entry.using(implementation)
    assert_equal(op(*cast), op(*arrays))


def test_numpy_arrays_are_converted_as_jax_does(entry, implementation):
    arrays = entry.arrays(dtype="float64")
    op = entry.using(implementation)
    assert_equal(op(*arrays), op(*map(jnp.asarray, arrays)))


@pytest.mark.sampled
def test_empty_batch(entry, route):
    arrays = entry.arrays(batch=0)
    result, gradients = jax.jit(with_gradients(entry.using(route)))(
        entry.cotangent(arrays), *arrays
    )
    shape = () if entry.reduced else (0, *entry.cotangent(entry.arrays()).shape[1:])
    assert_equal(result, np.zeros(shape, "float32"))
    assert_equal(list(map(np.abs, gradients)), [np.zeros_like(arrays[i]) for i in floats(arrays)])


def test_wrong_types_name_the_argument(entry):
    arrays = entry.arrays()
    for i, name in enumerate(entry.names):
        other_kind = arrays[i].astype("int32" if i in floats(arrays) else "float32")
        for wrong in (other_kind, arrays[i].astype("complex64"), "text", [1.0]):
            # Floating labels are probabilities, which have another shape.
            error = (TypeError, ValueError) if name == "labels" else TypeError
            with pytest.raises(error, match=f"^{name} must"):
                entry.using(None)(*arrays[:i], wrong, *arrays[i + 1 :])


def test_wrong_ranks_name_the_argument(entry):
    arrays = entry.arrays()
    for i, name in enumerate(entry.names):
        if entry.name == "activation" or (name == "weights" and entry.loss):
            continue  # Any rank will do.
        with pytest.raises(ValueError, match=rf"^{name} must.*got \(\)"):
            entry.using(None)(*arrays[:i], arrays[i].flat[0], *arrays[i + 1 :])


def test_implementation_is_checked_and_read_in_any_case(entry):
    arrays = entry.arrays()
    assert_equal(entry.using("XLA")(*arrays), entry.using("xla")(*arrays))
    with pytest.raises(ValueError, match=r"implementation must be one of 'cuda', 'xla', got 'gpu'"):
        entry.using("gpu")(*arrays)


@pytest.mark.gpu
def test_kernels_repeat_bit_for_bit(entry):
    arrays = entry.arrays(batch=3000)
    options = {"deterministic": True} if entry.takes_deterministic else {}
    step = jax.jit(with_gradients(entry.using(None, **options)))
    cotangent = entry.cotangent(arrays)
    first = step(cotangent, *arrays)
    for _ in range(100):
        assert_equal(step(cotangent, *arrays), first)


@pytest.mark.sampled
def test_calls_from_several_threads(entry, implementation):
    """Two threads for each batch size, so that they trace, compile and run at once."""
    step = jax.jit(with_gradients(entry.using(implementation)))

    def work(seed):
        arrays = entry.arrays(seed, batch=3 + seed % 2 * 18)
        cotangent = entry.cotangent(arrays)
        with jax.default_matmul_precision("highest"):  # Each thread has its own setting.
            results = [step(cotangent, *arrays) for _ in range(25)]
        assert_close(results, [entry.expected(cotangent, *arrays)] * 25)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [
        ("", None, False),
        ("", True, True),
        ("--xla_gpu_deterministic_ops", None, True),
        ("--xla_gpu_deterministic_ops=true", False, False),
        ("--other=1 --xla_gpu_exclude_nondeterministic_ops=true", None, True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", None, False),
    ],
)
def test_deterministic_follows_xla_flags(entry, flags, given, expected, monkeypatch, as_if_built):
    if entry.takes_deterministic:
        arrays = entry.arrays()
        step = with_gradients(entry.using(None, deterministic=given))
        monkeypatch.setenv("XLA_FLAGS", flags)
        text = lowered_text(step, entry.cotangent(arrays), *arrays)
        assert f"deterministic = {str(expected).lower()}" in text


@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_backward_pass_keeps_about_as_much_as_the_inputs(entry, implementation):
    arrays = entry.arrays(batch=64)

    def pullback(*arrays):
        function, some = of_floats(entry.using(implementation), arrays)
        return jax.vjp(function, *some)[1]

    kept = jax.tree.leaves(jax.eval_shape(pullback, *arrays))
    assert (
        -entry.linear
        < sum(k.size * k.dtype.itemsize for k in kept)
        <= sum(a.nbytes for a in arrays) + entry.loss * 4 * 4 * 128
    )


@pytest.mark.sampled
def test_memory_grows_no_faster_than_the_batch(entry, implementation):
    def scratch(batch):
        types = entry.types(batch)
        op = entry.using(implementation)
        step = jax.jit(with_gradients(op)).lower(jax.eval_shape(op, *types), *types).compile()
        return (
            step.memory_analysis().temp_size_in_bytes,
            step.memory_analysis().argument_size_in_bytes,
        )

    # For small batches, XLA packs a reference's buffers in ways that differ by 30%.
    batch = 400_000 if implementation == "xla" else 4000
    (small, data), (large, _) = scratch(batch), scratch(10 * batch)
    assert large <= 11 * max(small, data)
