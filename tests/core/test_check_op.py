"""`check_op` catches broken ops, and names the check that did."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops.testing import CHECKS, check_op
from tests.helpers import normal

X, SCALE = normal(0, (4, 6)), normal(1, (6,))


def sound(x, scale, implementation=None):
    wide = "float64" if "float64" in (x.dtype, scale.dtype) else "float32"
    return (jnp.sin(jnp.asarray(x, wide)) * jnp.asarray(scale, wide)[None]).astype(x.dtype)


def check(broken, checks):
    def op(x, scale, implementation):
        return (sound if implementation == "xla" else broken)(jnp.asarray(x), jnp.asarray(scale))

    return check_op(op, X, SCALE, batched=[True, False], checks=checks)


def with_a_wrong_gradient(x, scale):
    return sound(x, 1.001 * scale - jax.lax.stop_gradient(0.001 * scale))


def with_the_first_scale_under_vmap(x, scale):
    first = jax.custom_batching.custom_vmap(lambda scale: scale)
    first.def_vmap(lambda size, _, scales: (jnp.broadcast_to(scales[0], scales.shape), True))
    constant = jax.lax.stop_gradient(scale)
    return sound(x, scale + (first(constant) - constant))


def moving_the_batch(x, scale):
    return jnp.roll(sound(jax.lax.optimization_barrier(jnp.roll(x, 1, 0)), scale), -1, 0)


def drifting(x, scale, calls=itertools.count()):  # noqa: B008
    noise = jax.pure_callback(lambda: np.float32(next(calls)), jax.ShapeDtypeStruct((), "float32"))
    return sound(x, scale) + 1e-7 * noise


BROKEN = [
    ("transforms/jit", with_a_wrong_gradient, r"array\[1\]\[1\].* times its bound"),
    ("transforms/finite_differences", with_a_wrong_gradient, "Not equal"),
    ("transforms/grad_of_vmap", with_the_first_scale_under_vmap, "is wrong in"),
    ("sharding/batch_auto", moving_the_batch, "the batch is moved"),
    ("operands/slice", lambda x, scale: sound(x, scale[::-1]), "is wrong in"),
    ("dtypes/float64", lambda x, s: sound(x.astype("float32"), s).astype(x.dtype), "is wrong in"),
    ("dtypes/bfloat16", lambda x, scale: sound(x + 8 - 8, scale), "is wrong in"),
    ("dtypes/float32", lambda x, scale: sound(x, scale).astype("float16"), "float16"),
    ("empty/batch", lambda x, scale: sound(x, scale) + 0 * x.max(), "ValueError"),
    ("modes/strict_promotion", lambda x, s: (jnp.sin(x) * s).astype(x.dtype), "promotion"),
    ("modes/debug_nans", lambda x, s: jnp.where(True, sound(x, s), jnp.log(x)), "FloatingPoint"),
    ("determinism/repeats", drifting, "is wrong in"),
]


@pytest.mark.parametrize(("name", "broken", "reason"), BROKEN, ids=[row[0] for row in BROKEN])
def test_a_broken_op_fails_the_check_that_a_sound_one_passes(name, broken, reason):
    with jax.default_device("cpu"):
        assert check(sound, name) == (name,)
        with pytest.raises(AssertionError, match=f"(?s)^{name} failed with .*: .*{reason}") as info:
            check(broken, name)
    assert info.value.__cause__ is not None


def test_an_oracle_overrules_the_reference():
    def oracle(x, scale, *, cotangent):
        return np.sin(x) * scale, (cotangent * np.cos(x) * scale, cotangent.sum(0))

    with pytest.raises(AssertionError, match=r"^transforms/jit failed .*array\[1\]\[1\]"):
        check_op(sound, X, SCALE, batched=[True, False], oracle=oracle, checks="transforms/jit")


# Plain `jnp` refuses two operands that one explicit mesh axis splits along different axes.
@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in CHECKS if "fully_sharded" not in name])
def test_several_results_of_which_one_is_reduced_and_one_an_index(name):
    def op(x, scale, order, implementation):
        y = sound(x, scale) * (order == 1)[None].astype(x.dtype)
        return (
            y,
            (jnp.asarray(x, "float64" if x.dtype == "float64" else "float32") ** 2).sum(),
            ((x > 0).sum(1, dtype="int32")),
        )

    order = np.int32([1, 1, 0, 1, 0, 1])
    with jax.default_device("cpu"):
        passed = check_op(
            op, X, SCALE, order, batched=[True, False, False], checks=name, rounds_products=True
        )
    assert passed == (name,)


def test_a_check_that_does_not_apply_is_not_reported_as_run():
    assert check(sound, ["dtypes/indices_int8", "dtypes/numpy"]) == ("dtypes/numpy",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batched": [True]}, "batched must have a flag for each of the 2 arrays"),
        ({"batched": [False, False]}, "batched must .* at least one True"),
        ({"batched": [True, True]}, "arrays must share one positive length"),
        ({"checks": "shards"}, "checks must be some of 'transforms', .* got 'shards'"),
        ({"checks": []}, "checks must"),
        ({"no_gradient": [0, 1]}, "no_gradient must"),
        ({"implementation": "gpu"}, "implementation must"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        check_op(sound, X, SCALE, **{"batched": [True, False]} | change)
