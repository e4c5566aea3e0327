"""What only the table knows of each op: its result's dtype, its messages and its memory."""

import jax
import jax.numpy as jnp
import pytest

from tests.conventions.table import every_op, ops_where
from tests.helpers import (
    assert_equal,
    floats,
    lowered_text,
    of_floats,
    with_gradients,
)


@every_op
def test_dtype_of_the_result(entry):
    same = [(dtype, dtype) for dtype in ("float32", "bfloat16", "float16", "float64")]
    mixed = [("bfloat16", "float32"), ("float32", "float16"), ("float32", "float64")]
    for data, others in same + mixed:
        arrays = (entry.arrays(dtype=data)[0], *entry.arrays(dtype=others)[1:])
        with jax.enable_x64():
            widest = jnp.result_type("float32", *(arrays[i] for i in floats(arrays)))
            result = jax.eval_shape(entry.using(None), *arrays)
        assert result.dtype == (widest if entry.loss else data)


@every_op
def test_only_a_reduced_loss_has_no_batch(entry):
    result = jax.eval_shape(entry.using(None), *entry.arrays(batch=0))
    assert result.shape[:1] == (() if entry.reduced else (0,))


@every_op
def test_wrong_types_name_the_argument(entry):
    arrays = entry.arrays()
    for i, name in enumerate(entry.names):
        other_kind = arrays[i].astype("int32" if i in floats(arrays) else "float32")
        for wrong in (other_kind, arrays[i].astype("complex64"), "text", [1.0]):
            # Floating labels are probabilities, which have another shape.
            error = (TypeError, ValueError) if name == "labels" else TypeError
            with pytest.raises(error, match=f"^{name} must"):
                entry.using(None)(*arrays[:i], wrong, *arrays[i + 1 :])


@ops_where(lambda entry: entry.name != "activation")  # That takes any rank.
def test_wrong_ranks_name_the_argument(entry):
    arrays = entry.arrays()
    for i, name in enumerate(entry.names):
        if name == "weights" and entry.loss:
            continue  # They broadcast.
        with pytest.raises(ValueError, match=rf"^{name} must.*got \(\)"):
            entry.using(None)(*arrays[:i], arrays[i].flat[0], *arrays[i + 1 :])


@every_op
@pytest.mark.costly
def test_implementation_is_checked_and_read_in_any_case(entry):
    arrays = entry.arrays()
    assert_equal(entry.using("XLA")(*arrays), entry.using("xla")(*arrays))
    with pytest.raises(ValueError, match=r"implementation must be one of 'cuda', 'xla', got 'gpu'"):
        entry.using("gpu")(*arrays)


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
@ops_where(lambda entry: entry.takes_deterministic)
@pytest.mark.costly(6)
def test_deterministic_follows_xla_flags(entry, flags, given, expected, monkeypatch, as_if_built):
    arrays = entry.arrays()
    step = with_gradients(entry.using(None, deterministic=given))
    monkeypatch.setenv("XLA_FLAGS", flags)
    text = lowered_text(step, entry.cotangent(arrays), *arrays)
    assert f"deterministic = {str(expected).lower()}" in text


@pytest.mark.parametrize("implementation", [None, "cuda"])
@every_op
@pytest.mark.costly(8)
def test_backward_pass_keeps_about_as_much_as_the_inputs(entry, implementation):
    arrays = entry.arrays(batch=64)

    def pullback(*arrays):
        function, some = of_floats(entry.using(implementation), arrays)
        return jax.vjp(function, *some)[1]

    kept = jax.tree.leaves(jax.eval_shape(pullback, *arrays))
    assert (
        -entry.linear
        < sum(k.size * k.dtype.itemsize for k in kept)
        <= sum(a.nbytes for a in arrays) + 4 * (entry.loss * entry.kept * 128 + entry.statistics)
    )


@pytest.mark.sampled
@every_op
def test_memory_grows_no_faster_than_the_batch(entry, implementation):
    def scratch(batch):
        types = entry.types(batch)
        op = entry.using(implementation)
        step = jax.jit(with_gradients(op)).lower(jax.eval_shape(op, *types), *types).compile()
        return (
            step.memory_analysis().temp_size_in_bytes,
            step.memory_analysis().argument_size_in_bytes,
        )

    # For small batches, XLA packs its own buffers in ways that differ by 30%. Those are a
    # reference's, and those of a fused loss's products and loops.
    batch = 400_000 if implementation == "xla" or entry.name.startswith("linear_") else 4000
    if (entry.name, implementation) == ("nms", "xla"):
        batch = 100_000  # Past a million images, XLA takes a tenth more for each, at any size.
    (small, data), (large, _) = scratch(batch), scratch(10 * batch)
    assert large <= 11 * max(small, data)
