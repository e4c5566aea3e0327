"""Checks of what an op takes: operands from inside a program, every dtype, and empty arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.testing.comparison import assert_close, assert_equal, is_floating
from jax_ops._src.testing.subject import (
    Check,
    Function,
    NotApplicable,
    Subject,
    require,
    with_gradients,
)
from jax_ops._src.testing.transforms import vmap_choices

# Each form gives what the program is passed, and the function that makes the operand of that.


def _slice(array: np.ndarray) -> tuple[np.ndarray, Function]:
    longer = np.concatenate([np.ones(1, array.dtype), array.ravel()])
    return longer, lambda given: given[1:].reshape(array.shape)


def _transpose(array: np.ndarray) -> tuple[np.ndarray, Function]:
    return array.T.copy(), lambda given: given.T


def _broadcast(array: np.ndarray) -> tuple[np.ndarray, Function]:
    return array[:1] if array.ndim else array, lambda given: jnp.broadcast_to(given, array.shape)


def _constant(array: np.ndarray) -> tuple[np.ndarray, Function]:
    return array, lambda _: array


def _operands(subject: Subject, form: Function) -> None:
    """One program, with a call for each operand in this form. The last has the cotangent so too."""
    cotangents, structure = jax.tree.flatten(subject.cotangent(subject.arrays))
    plain, count = [*subject.arrays, *cotangents], len(subject.arrays)
    given, makers = zip(*map(form, plain), strict=True)
    calls = [{place} for place in range(count - 1)] + [set(range(count - 1, len(plain)))]

    def arguments(plain: list, given: tuple) -> list[tuple]:
        each = [[makers[i](given[i]) if i in c else a for i, a in enumerate(plain)] for c in calls]
        return [(jax.tree.unflatten(structure, args[count:]), *args[:count]) for args in each]

    step = with_gradients(subject.op)
    got = jax.jit(lambda *both: [step(*args) for args in arguments(*both)])(plain, given)
    made = jax.device_get(arguments(plain, given))
    assert_close(got, [subject.expected(cotangent, arrays) for cotangent, *arrays in made])


def _floating(subject: Subject, first: str, others: str) -> None:
    if first != others and len(subject.floats) == 1:
        raise NotApplicable
    with jax.enable_x64("float64" in (first, others)):
        arrays = subject.cast(first, others)
        cotangent, dtypes = subject.cotangent(arrays), [arrays[i].dtype for i in subject.floats]
        result, gradients = jax.jit(with_gradients(subject.op))(cotangent, *arrays)
        of_a_loss = "float64" if "float64" in dtypes else "float32"
        for array in filter(is_floating, jax.tree.leaves(result)):
            require(array.dtype in (first, of_a_loss), f"a result of {first} data is {array.dtype}")
        found = [gradient.dtype for gradient in gradients]
        require(found == dtypes, f"the gradients have the dtypes {found}, expected {dtypes}")

        def truth(cotangent: Any, *wide: np.ndarray) -> tuple:
            # Widening a half type may widen the result.
            types = jax.eval_shape(subject.reference, *wide)
            return subject.truth(
                jax.tree.map(lambda c, t: c.astype(t.dtype), cotangent, types), *wide
            )

        expected = subject.expected(cotangent, arrays, None if subject.oracle else truth)
        assert_close((result, gradients), expected)


def _indices(subject: Subject, dtype: str) -> None:
    cast = [a.astype(dtype) if a.dtype.kind in "iu" else a for a in subject.arrays]
    fits = all(map(np.array_equal, cast, subject.arrays))
    if not fits or not any(a.dtype.kind in "iu" for a in cast):
        raise NotApplicable
    with jax.enable_x64():
        assert_equal(subject.op(*cast), subject.op(*subject.arrays))


def _numpy(subject: Subject) -> None:
    arrays = subject.cast("float64", "float64")
    assert_equal(subject.op(*arrays), subject.op(*map(jnp.asarray, arrays)))


def _require_zeros(subject: Subject, op: Function, cotangent: Any, arrays: list) -> None:
    result, gradients = jax.jit(with_gradients(op))(cotangent, *arrays)
    zeros = jax.tree.map(np.zeros_like, (cotangent, [arrays[i] for i in subject.floats]))
    assert_equal((result, list(map(np.abs, gradients))), zeros)


def _empty_batch(subject: Subject) -> None:
    arrays = subject.resized(0)
    cotangent = jax.tree.map(
        lambda c, batched: c[:0] if batched else c,
        subject.cotangent(subject.arrays),
        subject.batched_results,
    )
    _require_zeros(subject, subject.op, cotangent, arrays)


def _empty_vmap(subject: Subject) -> None:
    for axes in vmap_choices(subject)[-2:]:
        pairs = zip(subject.arrays, axes, strict=True)
        arrays = [a if axis is None else a[None][:0] for a, axis in pairs]
        cotangent = subject.cotangent(subject.arrays, 0)
        _require_zeros(subject, jax.vmap(subject.op, axes), cotangent, arrays)


CHECKS: dict[str, Check] = {
    "operands/slice": lambda s: _operands(s, _slice),
    "operands/transpose": lambda s: _operands(s, _transpose),
    "operands/broadcast": lambda s: _operands(s, _broadcast),
    "operands/constant": lambda s: _operands(s, _constant),
    **{
        f"dtypes/{dtype}": functools.partial(_floating, first=dtype, others=dtype)
        for dtype in ("float32", "bfloat16", "float16", "float64")
    },
    "dtypes/bfloat16_with_float32": lambda s: _floating(s, "bfloat16", "float32"),
    "dtypes/float32_with_float16": lambda s: _floating(s, "float32", "float16"),
    "dtypes/float32_with_float64": lambda s: _floating(s, "float32", "float64"),
    **{
        f"dtypes/indices_{dtype}": functools.partial(_indices, dtype=dtype)
        for dtype in ("int8", "uint8", "uint32", "int64", "uint64")
    },
    "dtypes/numpy": _numpy,
    "empty/batch": _empty_batch,
    "empty/vmap": _empty_vmap,
}
