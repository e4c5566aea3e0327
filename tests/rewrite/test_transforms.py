"""What `accelerate` keeps of the program around its rules, and the transformations around it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops import accelerate
from jax_ops.diagnostics import explain
from tests import meshes
from tests.helpers import kernel_calls, normal
from tests.rewrite.compare import (
    assert_alike,
    assert_unchanged,
    calls,
    convolve,
    norm,
    ops,
    reasons,
    with_gradients,
)

X, KERNEL = normal(0, (4, 4, 4, 3)), normal(1, (3, 3, 3, 3))
LABELS = np.array([0, 2, 1, -1])


def block(x, kernel):
    return jax.nn.relu(norm(convolve(x, kernel)) + x)


def loss(x, kernel, labels):
    logits = (block(x, kernel) / 16).sum((1, 2))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def named(x, kernel):
    return jax.nn.relu(norm(checkpoint_name(convolve(x, kernel), "kept")) + x)


POLICIES = jax.checkpoint_policies
INSIDE = {
    "jit": jax.jit(block),
    "split over jits": lambda x, k: jax.jit(lambda y: jax.nn.relu(y + x))(
        jax.jit(norm)(jax.jit(convolve)(x, k))
    ),
    "scan": lambda x, k: lax.scan(lambda x, k: (block(x, k), x.sum()), x, jnp.stack([k, -k])),
    "cond": lambda x, k: lax.cond(x.sum() > -99, block, lambda x, _: 2 * x, x, k),
    "checkpoint": jax.checkpoint(block, policy=POLICIES.dots_saveable),
    "names": jax.checkpoint(named, policy=POLICIES.save_only_these_names("kept")),
    "nested": lambda x, k: lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(block)(x, k), x),
}
FOUND = ["conv()", 'batch_norm(activation="relu", residual=...)']


@pytest.mark.parametrize("name", INSIDE)
def test_it_looks_inside(name):
    assert calls(INSIDE[name], X, KERNEL) == FOUND
    text = str(jax.make_jaxpr(accelerate(INSIDE[name]))(X, KERNEL))
    assert "call=batch_norm" in text and "rsqrt" not in text


@pytest.mark.costly
@pytest.mark.parametrize("name", INSIDE)
def test_what_it_looks_inside_keeps_its_meaning(name):
    assert_unchanged(INSIDE[name], X, KERNEL)


def test_a_body_may_gain_constants():
    def body(x, _):
        return x, jax.checkpoint(lambda x: jax.image.resize(x, (4, 7, 9, 3), "cubic"))(x)

    assert_unchanged(lambda x: lax.scan(body, x, length=1), X)


def test_a_jit_keeps_its_shardings():
    sharding = NamedSharding(meshes.make_mesh(meshes.AUTO), P("data"))
    function = jax.jit(norm, out_shardings=sharding)
    assert ops(function, X) == ["batch_norm"]
    assert accelerate(function)(X).sharding == sharding


@pytest.mark.parametrize("mode", ["numpy_rank_promotion", "numpy_dtype_promotion"])
def test_strict_modes(mode):
    with getattr(jax, mode)("raise" if "rank" in mode else "strict"):
        assert ops(loss, X, KERNEL, LABELS) == ["conv", "batch_norm", "cross_entropy"]


def test_while_loop():
    def loop(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, norm(s[1] ** 2)), (0, x))

    assert ops(loop, X) == ["batch_norm"]
    assert_alike(jax.jit(accelerate(loop))(X), jax.jit(loop)(X))


def test_a_policy_still_sees_its_names():
    def kept(function):
        return [
            a.shape
            for a in jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], X, KERNEL))
        ]

    assert sorted(kept(accelerate(INSIDE["names"]))) == sorted(kept(INSIDE["names"]))


AROUND = {
    "vmap": lambda f: lambda x, k, y: jax.vmap(f, (0, None, None))(jnp.stack([x, x**2]), k, y),
    "ensemble": lambda f: lambda x, k, y: jax.vmap(f, (None, 0, None))(x, jnp.stack([k, k**2]), y),
    "jvp": lambda f: lambda x, k, y: jax.jvp(lambda x, k: f(x, k, y), (x, k), (x**2, k**2)),
    "grad": lambda f: jax.grad(f, 1),
    "checkpoint": lambda f: jax.checkpoint(f, policy=POLICIES.dots_saveable),
    "scan": lambda f: lambda x, k, y: lax.map(lambda x: f(x, k, y), jnp.stack([x, x**2])),
}


@pytest.mark.costly(1)
@pytest.mark.parametrize("name", AROUND)
def test_transformations_around_it(name):
    assert_unchanged(loss, X, KERNEL, LABELS, around=AROUND[name])


@pytest.mark.costly(1)
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual", "unchecked", "manual outside"])
def test_meshes(kind):
    mesh = meshes.make_mesh(meshes.EXPLICIT if kind == "explicit" else meshes.AUTO)
    specs = P("data"), P(), P("data")

    def function(x, kernel, labels):
        y = block(x, kernel)
        each = optax.softmax_cross_entropy_with_integer_labels(y.mean((1, 2)), labels)
        return y, (each.sum() if kind in ("auto", "explicit") else lax.psum(each.sum(), "data"))

    def on_shards(f):
        options = {"out_specs": (P("data"), P()), "check_vma": kind != "unchecked"}
        return jax.shard_map(f, mesh=mesh, in_specs=specs, **options)

    inner = on_shards(function) if kind in ("manual", "unchecked") else function
    around = on_shards if kind == "manual outside" else lambda f: f
    args = jax.device_put((X, KERNEL, LABELS), tuple(NamedSharding(mesh, s) for s in specs))
    with jax.set_mesh(mesh):
        text = str(jax.make_jaxpr(around(accelerate(inner)))(*args))
        assert all(f"call={name}" in text for name in ("conv", "batch_norm", "cross_entropy"))
        assert kind == "manual outside" or calls(inner, *args)[:2] == FOUND
        assert_unchanged(inner, *args, around=around)


def test_export_with_symbolic_sizes():
    batch, side = jax.export.symbolic_shape("batch, side")
    x = jax.ShapeDtypeStruct((batch, side, side, 3), "float32")
    labels = jax.ShapeDtypeStruct((batch,), "int32")
    assert ops(loss, x, KERNEL, labels) == ["conv", "batch_norm", "cross_entropy"]
    kernels = "norm_forward", "cross_entropy", "mend_conv"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_{k}") for k in kernels]
    exported = jax.export.export(jax.jit(accelerate(loss)), disabled_checks=allowed)(
        x, KERNEL, labels
    )
    assert_alike(exported.call(X, KERNEL, LABELS), jax.jit(loss)(X, KERNEL, LABELS))


def test_effects_keep_their_order():
    seen = []

    def note(name, value):
        jax.debug.callback(lambda v: seen.append((name, float(v))), value.sum(), ordered=True)

    def function(x):
        mean = x.mean((0, 1, 2))
        note("mean", mean)
        y = (x - mean) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5)
        jax.jit(lambda x: note("between", x))(x)
        y = jax.nn.relu(y + x * mean)
        note("result", y)
        return y

    assert calls(function, X) == FOUND[1:]
    for f in (function, accelerate(function)):
        jax.jit(f)(X)
        jax.effects_barrier()
    names, values = zip(*seen, strict=True)
    assert names == ("mean", "between", "result") * 2
    np.testing.assert_allclose(values[3:], values[:3], rtol=1e-4)


def test_a_mutable_array_is_read_and_written_in_order():
    def function(x):
        total = jax.new_ref(x)

        def body(x, _):
            y = norm(x) + total[...]
            total[...] = x * y
            return y, None

        return lax.scan(body, x, length=2)[0], total[...]

    assert ops(function, X) == ["batch_norm"]
    assert_alike(jax.jit(accelerate(function))(X), jax.jit(function)(X))


def test_an_unknown_primitive_passes_through():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x, *, factor: x)
    unknown.def_impl(lambda x, *, factor: x * factor)
    x = jnp.asarray(X)
    assert_alike(accelerate(lambda x: unknown.bind(norm(x), factor=2))(x), 2 * norm(x))


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_users_derivative_is_kept(kind):
    function = getattr(jax, kind)(lambda x: norm(x))
    if kind == "custom_jvp":
        function.defjvp(lambda x, t: (norm(*x), 3 * t[0]))
    else:
        function.defvjp(lambda x: (norm(x), None), lambda _, g: (3 * g,))
    assert "derivative of its own" in reasons(function, X)
    assert (jax.jit(jax.grad(lambda x: accelerate(function)(x).sum()))(X) == 3).all()


def test_around_a_gradient_it_warns_and_is_right():
    gradient = jax.grad(lambda x, k: jnp.sum(block(x, k) ** 3), (0, 1))
    with pytest.warns(UserWarning, match="belongs inside"):
        found = jax.jit(accelerate(gradient))(X, KERNEL)
    assert_alike(found, jax.jit(gradient)(X, KERNEL))


def test_leaves_that_are_not_arrays_are_static():
    @accelerate
    def function(x, axes, *, mode, key):
        """Its docstring."""
        return {"y": norm(x, axes) if mode == "norm" else x, "mode": mode, "count": 3, "key": key}

    key = jax.random.key(0)
    found = function(jnp.asarray(X), (0, 1, 2), mode="norm", key=key)
    assert (found["mode"], found["count"], function.__doc__) == ("norm", 3, "Its docstring.")
    assert found["key"] == key
    assert_alike(found["y"], norm(jnp.asarray(X)))


def test_dicts_keep_their_order():
    def function(given):
        return {"loss": jnp.hstack(list(given.values())), "also": {"z": given["low"], "a": 1}}

    def outer(x):
        found = accelerate(function)({"low": x, "high": 2 * x})
        assert (list(found), list(found["also"])) == (["loss", "also"], ["z", "a"])
        return found["loss"]

    assert jax.jit(outer)(1.0).tolist() == [1, 2]


def test_numpy_arrays_stay_as_they_are():
    def function(x, times, chosen):
        return x[chosen] * (times[1] - times[0]), times

    times = np.array([1.7e9, 1.7e9 + 1])
    y, same = accelerate(function)(jnp.arange(3.0), times, np.array([False, True, True]))
    assert y.tolist() == [1, 2] and same is times


def test_changes_to_dicts_and_lists_reach_the_caller():
    def function(batch, log):
        batch["x"] = norm(batch["x"]) * batch.pop("factor")
        log.append((batch["x"].max(), "text"))

    def outer(f, x):
        f(batch := {"x": x, "factor": x[0]}, log := [])
        return batch, log[0][0]

    assert_alike(
        *(jax.jit(outer, static_argnums=0)(f, X) for f in (accelerate(function), function))
    )


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert_alike(jax.jit(accelerate(norm))(X), norm(jnp.asarray(X)))


def test_float64_that_only_the_function_enables_is_kept():
    def function(x):
        with jax.enable_x64():
            return norm(x.astype("float64") + 1e9).astype("float32")

    assert_alike(jax.jit(accelerate(function))(X), jax.jit(function)(X))


def test_a_long_chain_of_casts():
    def function(x):
        for _ in range(1000):
            x = x.astype("float32").astype("bfloat16")
        return x + 1

    assert not explain(function, X)


def test_a_weak_result_stays_weak():
    def function(x):
        return norm(jnp.full((4, 3), 2.0) * x + lax.broadcasted_iota(int, (4, 3), 0) * 1.0, 0)

    assert jax.eval_shape(accelerate(function), 1.0) == jax.eval_shape(function, 1.0)
    pool = accelerate(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (2,), "VALID"))
    assert "weakly" in reasons(pool, jnp.full(4, 1.0))


def test_skip():
    assert ops(accelerate(loss, skip=["norm", "conv"]), X, KERNEL, LABELS) == ["cross_entropy"]
    assert ops(accelerate(block, skip="conv"), X, KERNEL) == ["batch_norm"]


@pytest.mark.parametrize(
    ("argument", "value"),
    [("skip", ["norms"]), ("skip", 3), ("implementation", "gpu"), ("function", 3)],
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises((ValueError, TypeError), match=argument):
        accelerate(**{"function": block, argument: value})


def test_cuda_never_falls_back():
    if jax.default_backend() != "cpu":
        pytest.skip("the kernels can run")
    with pytest.raises(RuntimeError, match='implementation="cuda"'):
        jax.jit(accelerate(norm, implementation="cuda"))(X)


def test_what_an_op_refuses_runs_as_it_was():
    x = jax.ShapeDtypeStruct((2, 2**26 + 1), "float32")
    assert "does not take it: the number of channels" in reasons(lambda x: norm(x, 0), x)
    assert "rsqrt" in str(jax.make_jaxpr(accelerate(lambda x: norm(x, 0)))(x))


def test_a_gpu_gets_the_kernels(as_if_built):
    found = kernel_calls(with_gradients(accelerate(loss)), X, KERNEL, LABELS)
    assert {"norm_forward", "norm_backward", "cross_entropy"} <= set(found)


def test_explain_gives_the_users_lines_as_a_table():
    def function(logits, labels):
        first = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 3))
        return first, optax.softmax_cross_entropy(-logits, jax.nn.one_hot(labels, 3))

    found = explain(function, jax.ShapeDtypeStruct((4, 3), "float32"), LABELS)
    line = function.__code__.co_firstlineno
    assert [entry.source for entry in found] == [f"{__file__}:{line + n}" for n in (1, 2)]
    header, first, _ = str(found).splitlines()
    assert header.split() == ["rule", "source", "call"]
    assert first.startswith("cross_entropy") and first.endswith(found[0].call)
