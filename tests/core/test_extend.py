"""`jax_ops.extend.Op`. Its kernels are stand-ins in `jnp`, which run on the CPU."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import extend
from jax_ops._src.core import extension
from jax_ops.testing import CHECKS, check_op
from tests import host_kernels
from tests.helpers import assert_close, assert_equal, lowered_text, measure, normal, with_gradients

X, SCALE = normal(0, (4, 6)), normal(1, (6,))


def wide(*arrays):
    dtype = "float64" if any(a.dtype == "float64" for a in arrays) else "float32"
    return [a.astype(dtype) for a in arrays]


def reference(x, scale, *, rate=1.0):
    a, b = wide(x, scale)
    return (jnp.sin(rate * a) * b[None]).astype(x.dtype)


def forward(x, scale, *, rate=1.0):
    """As a kernel, it relies on its contract."""
    assert x.ndim == 3 and len(x) == len(scale) and 0 not in x.shape
    a, b = wide(*host_kernels.opaque(x, scale))
    return (jnp.sin(rate * a) * b[:, None]).astype(x.dtype)


def backward(wanted, x, scale, cotangent, *, rate=1.0):
    assert x.shape == cotangent.shape and len(x) == len(scale) and 0 not in x.shape
    a, b, g = wide(*host_kernels.opaque(x, scale, cotangent))
    gradients = g * rate * jnp.cos(rate * a) * b[:, None], (g * jnp.sin(rate * a)).sum(1)
    return tuple(gradient if w else None for gradient, w in zip(gradients, wanted, strict=True))


def make(**changes):
    description = {"operands": {"x": "row channel", "scale": "channel"}, "results": "row channel"}
    return extend.Op(
        "wave", **description | {"reference": reference, "independent": "row channel"} | changes
    )


# It has two operands and no indices, and the stand-ins are in use in this thread alone.
LEFT_OUT = "second_last|indices|threads"
ALONE, WHOLE = make(), make(forward=forward, backward=backward)


def with_cosine(function):
    return lambda x, scale: (function(x, scale), jnp.cos(wide(x, scale)[0]))


def backward_from_cosine(wanted, x, scale, cosine, cotangent):
    a, b, cosine, g = wide(*host_kernels.opaque(x, scale, cosine, cotangent))
    return g * cosine * b[:, None], (g * jnp.sin(a)).sum(1)


SAVING = make(
    reference=with_cosine(reference),
    forward=with_cosine(forward),
    backward=backward_from_cosine,
    residuals="row channel",
)


@pytest.fixture
def kernels():
    with host_kernels.as_if_on_a_gpu():
        yield


def step(op, **options):
    return with_gradients(functools.partial(op, **options))


def expected(**options):
    return measure(jax.jit(step(reference, **options)), X, X, SCALE)


def calls(function, *args):
    return lowered_text(function, *args).count(f"@{host_kernels.TARGET}")


def test_a_reference_alone_works_by_default():
    assert_close(step(ALONE)(X, X, SCALE), expected())
    assert "sine" in lowered_text(step(ALONE), X, X, SCALE, platform="cuda")


def test_a_reference_alone_refuses_cuda_in_words():
    with pytest.raises(RuntimeError, match=r'wave cannot run .*"cuda": it has no forward kernel'):
        ALONE(X, SCALE, implementation="cuda")


def test_forward_without_backward(kernels):
    op = make(forward=forward)
    assert_close(step(op)(X, X, SCALE), expected())
    assert calls(step(op), X, X, SCALE) == 1
    assert_close(op(X, SCALE, implementation="cuda"), expected()[0])
    with pytest.raises(RuntimeError, match="it has no backward kernel"):
        step(op, implementation="cuda")(X, X, SCALE)


def test_kernels_do_not_depend_on_how_the_library_was_built(monkeypatch):
    monkeypatch.setattr(extension, "obstacle", lambda: "there was no nvcc")
    for implementation, count in (None, 2), ("cuda", 2), ("xla", 0):
        assert calls(step(WHOLE, implementation=implementation), X, X, SCALE) == count


def test_off_a_gpu_the_default_is_the_reference_and_cuda_is_refused():
    assert host_kernels.TARGET not in lowered_text(step(WHOLE), X, X, SCALE, platform="cpu")
    with jax.default_device("cpu"), pytest.raises(RuntimeError, match="compiled for cpu"):
        WHOLE(X, SCALE, implementation="cuda")


@pytest.mark.sampled
@pytest.mark.parametrize("implementation", [None, "cuda"])
@pytest.mark.parametrize("name", [n for n in CHECKS if not re.search(LEFT_OUT, n)])
@pytest.mark.parametrize("op", [WHOLE, SAVING], ids=["plain", "residuals"])
def test_kernels_get_every_convention(op, name, implementation, kernels):
    options = {"batched": [True, False], "implementation": implementation, "checks": name}
    assert check_op(op, X, SCALE, **options) == (name,)


def test_backward_reads_the_residuals_of_forward(kernels):
    op = make(
        reference=lambda x, scale: (reference(x, scale), x),
        forward=lambda x, scale: (forward(x, scale), x + 7),
        backward=lambda wanted, x, scale, residual, cotangent: (residual, None),
        residuals="row channel",
    )
    y, pullback = jax.vjp(lambda x: op(x, SCALE), X)
    assert_close(y, expected()[0])
    assert_equal(pullback(y), [X + 7])


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [((0, None), [(1, 12, 6), (1, 6)]), ((None, 0), [(3, 4, 6), (3, 6)])],
    ids=["more-rows", "copied"],
)
def test_what_the_kernels_see_of_a_vmap(axes, shapes, kernels):
    seen = []

    def spied(*arrays):
        seen.append([a.shape for a in arrays])
        return forward(*arrays)

    arrays = [
        normal(2, (3, *a.shape)) if i == 0 else a for a, i in zip((X, SCALE), axes, strict=True)
    ]
    cotangent, op = normal(3, (3, 4, 6)), make(forward=spied, backward=backward)
    truth = measure(jax.jit(with_gradients(jax.vmap(reference, axes))), cotangent, *arrays)
    assert_close(jax.jit(with_gradients(jax.vmap(op, axes)))(cotangent, *arrays), truth)
    assert seen[-1] == shapes


def test_backward_is_told_which_gradients_are_wanted(kernels):
    seen = set()

    def spied(wanted, *arrays):
        seen.add(wanted)
        return backward(wanted, *arrays)

    op = make(forward=forward, backward=spied)
    assert_close(jax.grad(lambda s: (op(X, s) * X).sum())(SCALE), expected()[1][1])
    assert seen == {(False, True)}


def test_kernels_never_see_an_empty_array(kernels):
    options = {"batched": [True, False], "implementation": "cuda", "checks": "empty"}
    assert check_op(WHOLE, X, SCALE, **options) == ("empty/batch", "empty/vmap")


def test_gradients_are_cast_to_their_operands_dtypes(kernels):
    x, scale = X.astype("bfloat16"), SCALE.astype("float16")
    y, gradients = step(WHOLE, implementation="cuda")(x, x, scale)
    assert [a.dtype for a in (y, *gradients)] == ["bfloat16", "bfloat16", "float16"]


def pick(x, index):
    """On the last axis: one element, the sum of all, and where the largest is."""
    chosen = jnp.arange(x.shape[-1]) == index[..., None]
    return jnp.where(chosen, x, 0).sum(-1), x.sum(-1), x.argmax(-1).astype("int32")


def pick_backward(wanted, x, index, d_chosen, d_sum):
    assert wanted == (True, False) and index.dtype == "int32"
    chosen = jnp.arange(x.shape[-1]) == index[..., None]
    return jnp.where(chosen, d_chosen[..., None], 0) + d_sum[..., None], None


PICK = extend.Op(
    "pick",
    operands={"x": "row column", "index": "row"},
    results=("row", "row", "row"),
    reference=pick,
    forward=pick,
    backward=pick_backward,
    independent="row",
    indices=["index"],
    auxiliary=1,
)


@pytest.mark.parametrize("implementation", ["xla", "cuda"])
def test_indices_several_results_and_an_auxiliary_one(implementation, kernels):
    def oracle(x, index, *, cotangent):
        gradient = np.eye(6)[index] * cotangent[0][:, None] + cotangent[1][:, None]
        return (x[np.arange(len(x)), index], x.sum(1), x.argmax(1)), (gradient,)

    names = ("transforms/jit", "transforms/grad_of_vmap", "dtypes/indices_uint64", "empty/batch")
    options = {"implementation": implementation, "oracle": oracle, "checks": names}
    assert check_op(PICK, X, np.int32([5, 0, 2, 2]), batched=[True, True], **options) == names


def test_an_index_too_large_for_int32_stays_out_of_range(x64):
    chosen, *_ = PICK(X, np.int64([2**32, 2**32 + 1, -(2**32), 1]), implementation="xla")
    assert_equal(chosen, np.float32([0, 0, 0, X[3, 1]]))


def test_a_floating_auxiliary_result_has_no_gradient(kernels):
    def both(function):
        return lambda x, scale: (function(x, scale), 2 * x)

    results = {"results": ["row channel"] * 2, "auxiliary": 1}
    op = make(reference=both(reference), forward=both(forward), backward=backward, **results)
    for implementation in ("xla", "cuda"):
        _, gradients = step(op, implementation=implementation)((X, X), X, SCALE)
        assert_close(gradients, expected()[1])


@pytest.mark.parametrize("implementation", ["xla", "cuda"])
def test_options_reach_every_function(implementation, kernels):
    for rate in (2.0, 3.0):
        got = step(WHOLE, rate=rate, implementation=implementation)(X, X, SCALE)
        assert_close(got, expected(rate=rate))


def test_equal_options_of_different_types_are_kept_apart():
    op = make(reference=lambda x, scale, *, value: x * len(repr(value)))
    assert [op(np.ones((1, 1)), np.ones(1), value=v).item() for v in (1, 1.0, True)] == [1, 3, 4]


@pytest.mark.parametrize(("flags", "resolved"), [("", 0), ("--xla_gpu_deterministic_ops", 1)])
def test_deterministic_follows_xla_flags(flags, resolved, monkeypatch):
    op = make(reference=lambda x, scale, *, deterministic: x * int(deterministic))
    jax.devices()  # XLA reads the variable once, and must not see these.
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", flags)
        traced = jax.jit(functools.partial(op, deterministic=None)).trace(X, SCALE)
    assert_close(traced.lower().compile()(X, SCALE), X * resolved)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"operands": {}}, TypeError, "operands must be a dict"),
        ({"operands": {"x": ("row",)}}, TypeError, r"operands\['x'\] must be a string"),
        ({"operands": {"x": "row row"}}, ValueError, r"operands\['x'\] must be distinct"),
        ({"results": "row, channel"}, ValueError, "results must be distinct names"),
        ({"results": "vmap0 channel"}, ValueError, "results must .* not with 'vmap'"),
        ({"results": ()}, ValueError, "results must"),
        ({"independent": "batch"}, ValueError, "independent must name axes"),
        ({"indices": ["labels"]}, ValueError, "indices must be some of"),
        ({"auxiliary": 2}, ValueError, "auxiliary must be between 0 and 1"),
        ({"residuals": "row"}, ValueError, "residuals must each have the independent axes"),
        ({"reference": None}, TypeError, "reference must be a function"),
        ({"backward": "wave_backward"}, TypeError, "backward must be a function"),
    ],
)
def test_mistakes_in_a_description(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        make(**change)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ALONE(X), TypeError, "wave takes the operands x, scale, got 1"),
        (lambda: ALONE(X[0], SCALE), ValueError, r"x must have shape \(row, channel\), got \(6,\)"),
        (lambda: ALONE(X, SCALE[1:]), ValueError, r"scale must .* \(channel=6\), got \(5,\)"),
        (lambda: ALONE(X.astype(int), SCALE), TypeError, "x must be float32"),
        (lambda: PICK(X, X[:, 0]), TypeError, "index must have an integer dtype"),
        (lambda: ALONE(X, SCALE, rate=[1]), TypeError, "rate must be static and hashable"),
        (lambda: jax.jit(lambda r: ALONE(X, SCALE, rate=r))(1.0), TypeError, "rate must be static"),
        (lambda: ALONE(X, SCALE, implementation="gpu"), ValueError, "implementation must"),
    ],
)
def test_mistakes_in_a_call(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference": lambda x, scale: scale}, "the reference of .* must give results with"),
        ({"reference": lambda x, scale: x.T}, "the reference of .* must give results with"),
        ({"reference": lambda x, scale: (x, x)}, "the reference of .* must give one array"),
        ({"forward": lambda x, scale: x[0]}, r"forward of .* must give \['float32\[1, 4, 6\]'\]"),
        ({"forward": lambda x, scale: x.astype("float16")}, "forward of .* got .*float16"),
        ({"forward": lambda x, scale: [x]}, "forward of .* must give one array"),
        ({"backward": lambda wanted, x, *_: x}, "backward of .* a tuple of 2 gradients"),
        ({"backward": lambda wanted, x, *_: (x, None)}, r"backward of .* scale .* \(1, 6\)"),
    ],
)
def test_functions_that_break_their_contract(change, message):
    op = make(**{"forward": forward, "backward": backward} | change)
    with pytest.raises(ValueError, match=f"^{message}"):
        jax.eval_shape(step(op, implementation="cuda"), X, X, SCALE)
    with pytest.raises(ValueError, match=f"^{message}"):
        lowered_text(step(op), X, X, SCALE)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_kernel_call_that_raises_matters_on_a_gpu_alone(name):
    def refuse(*_):
        raise NotImplementedError("too few channels")

    op = make(**{"forward": forward, "backward": backward, name: refuse})
    with jax.default_device("cpu"):
        assert check_op(op, X, SCALE, batched=[True, False], checks="transforms/jit")
    with pytest.raises(NotImplementedError, match="too few channels"):
        lowered_text(step(op), X, X, SCALE)


def test_kernel_calls_may_hold_constant_arrays(kernels):
    op = make(forward=lambda x, scale: forward(x, scale) * np.ones((1, 1, 6), "float32"))
    assert check_op(op, X, SCALE, batched=[True, False], checks="sharding/batch_auto")


def test_include_dir_holds_the_headers():
    assert Path(extend.include_dir(), "jax_ops", "handler.h").is_file()
