"""`causal_conv` against its oracle. tests/paths has a case for each path through its kernels."""

import functools
import math
import operator
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops.testing import CHECKS, check_op
from tests import oracles
from tests.causal_conv import data
from tests.helpers import (
    assert_close,
    assert_equal,
    kernel_calls,
    lowered_text,
    measure,
    normal,
    with_gradients,
)
from tests.meshes import each_axis_type, make_mesh, run

oracle = oracles.causal_conv.causal_conv


def cotangents(op, *arrays):
    return jax.tree.map(lambda r: normal(9, r.shape, r.dtype), jax.eval_shape(op, *arrays))


def expected(cotangent, *arrays, **options):
    return measure(lambda c, *a: oracle(*a, cotangent=c, **options), cotangent, *arrays)


def check(implementation, *arrays, activation="swish", return_state=True):
    op = functools.partial(
        data.causal_conv,
        activation=activation,
        return_state=return_state,
        implementation=implementation,
    )
    cotangent = cotangents(op, *arrays)
    got = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close(got, expected(cotangent, *arrays, activation=activation))
    return got


def series(*values, dtype="float32"):
    """One row of one channel."""
    return np.array(values, dtype).reshape(1, -1, 1)


@hypothesis.given(
    st.sampled_from([(3, 37), (5, 1), (2, 2), (1, 70), (2, 9)]),
    st.sampled_from([8, 3, 1, 264, 259]),
    st.sampled_from([4, 2, 3, 1, 5, 11, 18]),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from(["swish", "linear", "gelu", "tanh"]),
    st.sampled_from(["bfloat16", "float32", "float16", "float64"]),
)
def test_against_the_oracle(implementation, shape, channels, taps, omitted, activation, dtype):
    sizes = {"steps": shape[1], "channels": channels, "taps": taps}
    x, kernel, *others = data.arrays(0, shape[0], dtype, **sizes, length=7)
    others = [None if omit else array for array, omit in zip(others, omitted, strict=False)]
    with jax.enable_x64(dtype == "float64"):
        check(
            implementation, x, kernel, *others, activation=activation, return_state=not omitted[3]
        )


@pytest.mark.sampled
@pytest.mark.parametrize("taps", [4, 5])
@pytest.mark.parametrize("activation", oracles.activations.NAMES)
def test_every_activation(implementation, activation, taps):
    check(implementation, *data.arrays(0, 2, taps=taps), activation=activation, return_state=False)


@pytest.mark.sampled
@pytest.mark.parametrize("convention", [c for c in CHECKS if not c.startswith("determinism/")])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "lengths"])
def test_conventions_with_a_returned_state(implementation, convention, padded):
    """The table of all ops has one result for each."""
    batch = 8 if convention.startswith("sharding/") else 4
    check_op(
        functools.partial(data.causal_conv, activation="swish", return_state=True),
        *data.arrays(0, batch, steps=3, channels=2),
        *[np.arange(batch, dtype="int32") % 4] * padded,
        batched=(True, False, False, True, True, *[True] * padded),
        implementation=implementation,
        oracle=functools.partial(oracle, activation="swish"),
        checks=convention,
    )


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [([0, 0, 1, 1], "int32"), ([7, 7, -7, -7], "int8"), ([2**40] * 2 + [2**41] * 2, "int64")],
)
def test_a_sequence_starts_where_the_id_changes(implementation, ids, dtype, x64):
    y = jax_ops.causal_conv(
        series(1, 2, 3, 4),
        np.ones((2, 1), "float32"),
        segment_ids=np.array([ids], dtype),
        implementation=implementation,
    )
    assert y.ravel().tolist() == [1, 3, 3, 7]


def test_an_id_that_comes_back_starts_a_new_sequence(implementation):
    y, state = data.causal_conv(
        *(series(1, 2, 4), np.ones((4, 1, 1), "float32"), None, np.int32([[0, 1, 0]])),
        series(8, 16, 32),
        return_state=True,
        implementation=implementation,
    )
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([57, 2, 4], [0, 0, 4])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("piece", "state", "kept"),
    [([5], None, [0, 0, 5]), ([5], series(1, 2, 3), [2, 3, 5]), ([], series(1, 2, 3), [1, 2, 3])],
)
def test_a_piece_shorter_than_the_window_returns_a_full_state(implementation, piece, state, kept):
    arrays = series(*piece), np.ones((4, 1), "float32"), None, None, state
    (_, state), _ = check(implementation, *arrays)
    assert state.ravel().tolist() == kept


def test_lengths_keep_the_padding_out_of_the_state(implementation):
    _, state = jax_ops.causal_conv(
        np.tile(series(1, 2, np.nan), (6, 1, 1)),
        np.ones((3, 1), "float32"),
        state=np.tile(series(8, 9), (6, 1, 1)),
        return_state=True,
        lengths=np.uint32([0, 1, 2, 3, 4, 2**32 - 1]),
        implementation=implementation,
    )
    nan = np.nan
    assert_equal(state[..., 0], np.float32([[8, 9], [9, 1], [1, 2], [2, nan], *[[nan, nan]] * 2]))


@pytest.mark.sampled
@pytest.mark.parametrize("bare", [False, True], ids=["packed", "bare"])
@pytest.mark.parametrize(
    ("dtype", "steps", "channels", "taps"),
    [
        ("bfloat16", 41, 8, 4),
        ("float32", 29, 3, 2),
        ("float16", 53, 4, 6),
        ("float32", 21, 3, 18),
        ("float32", 2, 4, 4),
        ("float32", 0, 4, 3),
        ("float32", 3, 4, 1),
    ],
)
def test_every_length_in_range_and_out_of_it(implementation, dtype, steps, channels, taps, bare):
    lengths, sizes = np.arange(-1, steps + 2), {"steps": steps, "channels": channels, "taps": taps}
    x, kernel, *others = data.arrays(0, len(lengths), dtype, **sizes, length=9)
    _, gradients = check(implementation, x, kernel, *([None] * 3 if bare else others), lengths)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_vmap_over_the_lengths_alone(implementation):
    arrays, lengths = data.arrays(0, 2), np.int32([[0, 6], [3, 1], [5, 2]])
    op = functools.partial(data.causal_conv, return_state=True, implementation=implementation)
    cotangent = cotangents(op, *arrays)
    got = jax.jit(jax.vmap(lambda own: with_gradients(op)(cotangent, *arrays, own)))(lengths)
    for i, own in enumerate(lengths):
        assert_close(jax.tree.map(operator.itemgetter(i), got), expected(cotangent, *arrays, own))


@pytest.mark.parametrize("taps", [2, 6])
@pytest.mark.parametrize("activation", ["linear", "relu", "leaky"])
def test_a_nan_that_the_loss_does_not_use_spares_x_bias_and_state(implementation, activation, taps):
    op = functools.partial(data.causal_conv, activation=activation, implementation=implementation)
    kernel, state = np.ones((taps, 1), "float32"), series(*[1] * (taps - 1))
    arrays = series(1, np.nan, 1, 1), kernel, kernel[0], None, state
    _, (d_x, _, d_bias, d_state) = jax.jit(with_gradients(op))(series(1, 0, 0, 0), *arrays)
    assert_equal((d_x, d_bias, d_state), (series(1, 0, 0, 0), kernel[0], state))


@pytest.mark.parametrize("taps", [2, 6])
def test_a_flat_piece_stops_a_cotangent_that_is_nan(implementation, taps):
    op = functools.partial(jax_ops.causal_conv, activation="relu", implementation=implementation)
    kernel = np.ones((taps, 1), "float32")
    _, (d_x, d_kernel) = jax.jit(with_gradients(op))(series(1, np.nan), series(1, -2), kernel)
    assert (d_x.ravel().tolist(), d_kernel.sum()) == ([1, 0], 1)


def test_products_are_not_rounded_to_float16(implementation):
    x, kernel = series(300, 300, dtype="float16"), np.float16([[300], [-300]])
    y = jax_ops.causal_conv(x, kernel, implementation=implementation)
    assert y.ravel().tolist() == [-math.inf, 0]


def test_gradients_of_half_types_are_summed_in_float32(implementation):
    x, kernel = np.ones((2, 2048, 8), "bfloat16"), np.ones((1, 8), "bfloat16")
    op = functools.partial(jax_ops.causal_conv, implementation=implementation)
    _, (_, d_kernel, d_bias) = jax.jit(with_gradients(op))(x, x, kernel, kernel[0])
    assert d_kernel[0].tolist() == d_bias.tolist() == [4096] * 8


@pytest.mark.sampled
@pytest.mark.parametrize("taps", [3, 6])
def test_no_nan_passes_between_sequences(implementation, taps):
    x, kernel, bias, _, state = data.arrays(0, 1, steps=9, taps=taps)
    ids, cotangent = np.int32([[0] * 3 + [1] * 3 + [2] * 3]), normal(1, x.shape)
    x[:, 3:6] = cotangent[:, 3:6] = np.nan
    op = functools.partial(data.causal_conv, activation="silu", implementation=implementation)
    y, (d_x, _, _, d_state) = jax.jit(with_gradients(op))(cotangent, x, kernel, bias, ids, state)
    assert (np.isnan(y) == np.isnan(x)).all()
    assert (np.isnan(d_x) == np.isnan(x)).all()
    assert np.isfinite(d_state).all()


@pytest.mark.sampled
@pytest.mark.parametrize("taps", [4, 6])
def test_decoding_in_pieces_gives_the_whole(implementation, taps):
    x, kernel, bias, _, _ = data.arrays(0, 2, steps=12, taps=taps)
    op = functools.partial(
        jax_ops.causal_conv, activation="swish", return_state=True, implementation=implementation
    )

    def decode(x, kernel, bias):
        def step(state, token):
            y, state = op(token[:, None], kernel, bias, state=state)
            return state, y[:, 0]

        prompt, state = op(x[:, :7], kernel, bias)
        state, tokens = jax.lax.scan(step, state, x[:, 7:].swapaxes(0, 1))
        return jnp.concatenate([prompt, tokens.swapaxes(0, 1)], 1), state

    cotangent = cotangents(decode, x, kernel, bias)
    got = jax.jit(with_gradients(decode))(cotangent, x, kernel, bias)
    assert_close(got, expected(cotangent, x, kernel, bias, activation="swish"))


def test_a_gated_block_trains_as_it_does_on_lax(implementation):
    """The op's input is half of a projection, and a product reads its result."""
    tokens, target = normal(0, (4, 16, 4)), normal(1, (4, 16, 8))
    start = {"in": normal(2, (4, 16)) / 2, "kernel": normal(3, (4, 1, 8)), "bias": normal(4, (8,))}

    def on_lax(x, kernel, bias):
        options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": 8}
        return jax.nn.silu(jax.lax.conv_general_dilated(x, kernel, [1], [(3, 0)], **options) + bias)

    def losses(convolve):
        @jax.value_and_grad
        def loss(params):
            x, gate = jnp.split(tokens @ params["in"], 2, -1)
            return jnp.mean((convolve(x, params["kernel"], params["bias"]) * gate - target) ** 2)

        def step(params, _):
            value, gradients = loss(params)
            return jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients), value

        return jax.jit(lambda params: jax.lax.scan(step, params, length=10)[1])(start)

    op = functools.partial(jax_ops.causal_conv, activation="SiLU", implementation=implementation)
    ours = losses(op)
    assert ours[-1] < 0.8 * ours[0]
    assert_close(ours, losses(on_lax), rtol=1e-4)


@each_axis_type
@pytest.mark.sampled
@pytest.mark.parametrize("lengths", [(), (np.int32([0, 6, 1, 4]),)], ids=["whole", "lengths"])
def test_batch_and_channels_stay_sharded(route, axis_type, lengths):
    arrays, spec = (*data.arrays(0, 4), *lengths), P("data", None, "model")
    op = functools.partial(data.causal_conv, return_state=True, implementation=route)
    specs = (
        (spec, spec),
        spec,
        P(None, "model"),
        P("model"),
        P("data"),
        spec,
        *[P("data")] * len(lengths),
    )
    cotangent, mesh = cotangents(op, *arrays), make_mesh(axis_type, axis_type)
    got, collectives = run(with_gradients(op), mesh, specs, (cotangent, *arrays))
    assert collectives <= {"all-reduce"}
    assert_close(got, expected(cotangent, *arrays))


def test_a_decoding_step_is_one_call(as_if_built):
    x, kernel, bias, _, state = data.arrays(0, 2, "bfloat16", steps=1)
    op = functools.partial(data.causal_conv, return_state=True)
    assert kernel_calls(op, x, kernel, bias, None, state) == ["causal_conv_forward"]


@pytest.mark.parametrize("shape", [(8, 4096, 2048), (1, 256, 64), (512, 1, 64)])
@pytest.mark.parametrize("taps", [4, 16])
def test_scratch_space_is_smaller_than_x(shape, taps, as_if_built):
    x, kernel = (jax.ShapeDtypeStruct(s, "bfloat16") for s in (shape, (taps, shape[2])))
    text = lowered_text(with_gradients(jax_ops.causal_conv), x, x, kernel)
    (size,) = set(re.findall(r"tensor<(\d+)xui8>", text))
    assert int(size) < 2 * math.prod(shape)


@pytest.mark.parametrize("lengths", [(), (np.int32([1, 4]),)], ids=["whole", "lengths"])
def test_export_for_any_batch_and_length(lengths, as_if_built):
    arrays = *data.arrays(0, 2), *lengths
    batch, steps = jax.export.symbolic_shape("batch, steps")
    shapes = (
        (batch, steps, 4),
        (3, 4),
        (4,),
        (batch, steps),
        (batch, 2, 4),
        *[(batch,)] * len(lengths),
    )
    types = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, arrays, strict=True)]
    op = functools.partial(data.causal_conv, return_state=True)
    allowed = [
        jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_causal_conv_{name}")
        for name in ("forward", "backward")
    ]
    export = jax.export.export(
        jax.jit(with_gradients(op)), platforms=("cpu", "cuda"), disabled_checks=allowed
    )
    exported, cotangent = export(jax.eval_shape(op, *types), *types), cotangents(op, *arrays)
    assert_close(exported.call(cotangent, *arrays), expected(cotangent, *arrays))


def test_a_wider_state_is_not_rounded_before_the_sum(implementation):
    y, state = jax_ops.causal_conv(
        series(1, dtype="bfloat16"),
        np.float32([[1], [-1]]),
        state=series(1 + 2**-12),
        return_state=True,
        implementation=implementation,
    )
    assert_equal((y, state), (series(2**-12, dtype="bfloat16"), series(1, dtype="bfloat16")))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": (6, 4)}, ValueError, r"x must have shape \(N, T, C\), got \(6, 4\).*batch axis"),
        ({"x": (2, 2**30, 4)}, ValueError, "the number of steps of x must be between"),
        ({"kernel": (4, 3)}, ValueError, r"kernel must have shape \(k, 4\) or \(k, 1, 4\), got"),
        ({"kernel": (3, 2, 4)}, ValueError, "kernel must have shape"),
        ({"kernel": (0, 4)}, ValueError, "the number of taps of kernel must be between 1"),
        ({"bias": (1,)}, ValueError, r"bias must have shape \(C,\) = \(4,\), got \(1,\)"),
        ({"segment_ids": (6,)}, ValueError, r"segment_ids must have shape \(N, T\) = \(2, 6\)"),
        ({"state": (2, 3, 4)}, ValueError, r"state must have shape .* = \(2, 2, 4\), got"),
        ({"lengths": (2, 1)}, ValueError, r"lengths must have shape \(N,\) = \(2,\), got"),
        ({"lengths": np.ones(2)}, TypeError, "lengths must have an integer dtype"),
        ({"activation": "soft"}, ValueError, "activation must be one of"),
        ({"activation": None}, TypeError, "activation must be one of"),
        ({"return_state": 1}, TypeError, "return_state must be True or False"),
    ],
)
def test_mistakes_name_the_argument(change, error, message):
    def value(name, given):
        dtype = "int32" if name in ("segment_ids", "lengths") else "float32"
        return jnp.zeros(given, dtype) if isinstance(given, tuple) else given

    given = {"x": (2, 6, 4), "kernel": (3, 4)} | change
    with pytest.raises(error, match=f"^{message}"):
        jax.eval_shape(lambda: jax_ops.causal_conv(**{n: value(n, g) for n, g in given.items()}))
