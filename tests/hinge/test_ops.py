"""Both hinge ops against the oracle: geometry, the kernels' paths, ties and bad values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import expect
from tests.helpers import assert_close, assert_equal, normal, with_gradients
from tests.hinge.data import trees

each_kind = pytest.mark.parametrize("kind", ["tree", "fern"])
kinds, layouts = st.sampled_from(["tree", "fern"]), st.sampled_from([-1, 1])
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64"])
extras = st.sampled_from([(), (), (), (1,), (3,), (2, 2), (7,), (19,)])


def run(op, x, parameters, channel_axis=-1, cotangent=None):
    """The result and gradients of `op`, which runs in the given layout, with channels last."""

    def channels_last(x, *parameters):
        y = op(jnp.moveaxis(x, -1, channel_axis), *parameters, channel_axis=channel_axis)
        return y if channel_axis == -1 else jnp.moveaxis(y, 1, x.ndim - 1)

    if cotangent is None:
        cotangent = normal(7, jax.eval_shape(channels_last, x, *parameters).shape, x.dtype)
    return cotangent, jax.jit(with_gradients(channels_last))(cotangent, x, *parameters)


def check_forest(x, parameters, *, kind="tree", channel_axis=-1, cotangent=None, **options):
    op = functools.partial(jax_ops.hinge_forest, kind=kind, **options)
    cotangent, got = run(op, x, parameters, channel_axis, cotangent)
    assert_close(got, expect.hinge("forest", x, *parameters, kind=kind, cotangent=cotangent))
    return got


def check_conv(x, parameters, size, geometry, *, kind="tree", channel_axis=-1, **options):
    op = functools.partial(jax_ops.hinge_conv, kernel_size=size, kind=kind, **geometry, **options)
    cotangent, got = run(op, x, parameters, channel_axis)
    assert_close(
        got, expect.hinge("conv", x, *parameters, size, kind=kind, cotangent=cotangent, **geometry)
    )
    return got


def plain(rank, padding=0):
    return {"stride": (1,) * rank, "dilation": (1,) * rank, "padding": ((padding, padding),) * rank}


@st.composite
def axes(draw):
    size, stride, dilation = (draw(st.integers(1, 3)) for _ in range(3))
    padding = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    length = max((size - 1) * dilation + 1 - sum(padding), 1) + draw(st.integers(0, 3))
    return length, size, stride, dilation, padding


@given(
    window=st.lists(axes(), min_size=1, max_size=3),
    counts=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 5)),
    depth=st.integers(1, 8),
    kind=kinds,
    extra=extras,
    channel_axis=layouts,
    dtype=dtypes,
    deterministic=st.booleans(),
)
def test_conv(
    implementation, window, counts, depth, kind, extra, channel_axis, dtype, deterministic
):
    spatial, size, stride, dilation, padding = zip(*window, strict=True)
    images, groups, fan_in, fan_out = counts
    count = (groups * fan_out, fan_in)
    with jax.enable_x64(dtype == "float64"):
        check_conv(
            normal(0, (images, *spatial, groups * fan_in), dtype),
            trees(1, count, depth, np.prod(size), kind=kind, extra=extra, dtype=dtype),
            size,
            {"stride": stride, "dilation": dilation, "padding": padding},
            kind=kind,
            channel_axis=channel_axis,
            deterministic=deterministic,
            implementation=implementation,
        )


@given(
    pixels=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    channels=st.sampled_from([1, 2, 7, 40, 300]),
    outputs=st.integers(1, 40),
    depth=st.integers(1, 9),
    kind=kinds,
    extra=extras,
    channel_axis=layouts,
    dtype=dtypes,
    deterministic=st.booleans(),
)
def test_forest(
    implementation,
    pixels,
    channels,
    outputs,
    depth,
    kind,
    extra,
    channel_axis,
    dtype,
    deterministic,
):
    with jax.enable_x64(dtype == "float64"):
        check_forest(
            normal(0, (*pixels, channels), dtype),
            trees(1, (outputs,), depth, channels, kind=kind, extra=extra, dtype=dtype),
            kind=kind,
            channel_axis=channel_axis,
            deterministic=deterministic,
            implementation=implementation,
        )


@each_kind
@pytest.mark.parametrize("depth", [1, 11, 16])
def test_depth(implementation, kind, depth):
    options = {"kind": kind, "implementation": implementation}
    check_forest(normal(0, (40, 9)), trees(1, (2,), depth, 9, kind=kind), **options)
    parameters = trees(1, (2, 2), depth, 5, kind=kind)
    check_conv(normal(0, (2, 20, 2)), parameters, (5,), plain(1, 2), **options)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(
    ("outputs", "depth", "size", "extra"),
    [(5, 8, 3, ()), (9, 11, 3, ()), (4, 2, 3, (2,)), (13, 4, 3, (3,)), (32, 4, 11, (2, 2))],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_trees_on_many_pixels(kind, outputs, depth, size, extra, dtype):
    """With two groups, and a `vmap` over the weights alone."""
    x = normal(0, (3, 27, 27, 4), dtype)
    *nodes, weights = trees(
        1, (2 * outputs, 2), depth, size**2, kind=kind, extra=extra, dtype=dtype
    )

    def step(implementation):
        options = {"kind": kind, "padding": "SAME", "implementation": implementation}
        op = functools.partial(jax_ops.hinge_conv, kernel_size=size, **options)
        cotangent = normal(2, (2, *x.shape[:-1], 2 * outputs, *extra), dtype)
        both = with_gradients(jax.vmap(op, (None, None, None, 0)))
        return jax.jit(both)(cotangent, x, *nodes, np.stack([weights, weights[::-1]]))

    with jax.enable_x64(dtype == "float64"):
        assert_close(step("cuda"), expect.alike(step("xla")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("groups", "fan_out", "extra"),
    [(2, 19, ()), (19, 2, ()), (2, 19, (4,)), (2, 19, (5,))],
    ids=["tiled", "depthwise", "four values", "five values"],
)
@pytest.mark.parametrize("mapped", [0, 1, 3], ids=["x", "thresholds", "weights"])
@pytest.mark.parametrize(
    ("dtype", "deterministic"), [("float32", True), ("float64", False), ("float64", True)]
)
def test_shared_arguments_sum_their_gradients(groups, fan_out, extra, mapped, dtype, deterministic):
    arrays = [
        normal(0, (2, 2 * groups, 9, 21), dtype),
        *trees(1, (groups * fan_out, 2), 3, 6, extra=extra, dtype=dtype),
    ]
    arrays[mapped] = np.stack([arrays[mapped] * factor for factor in (1, -1, 2)])
    cotangent = normal(2, (3, 2, groups * fan_out, 5, 11, *extra), dtype)
    options = {"stride": 2, "padding": "SAME", "channel_axis": 1, "deterministic": deterministic}

    def step(implementation):
        op = functools.partial(
            jax_ops.hinge_conv, kernel_size=(2, 3), implementation=implementation, **options
        )
        axes = tuple(0 if place == mapped else None for place in range(4))
        return jax.jit(with_gradients(jax.vmap(op, axes)))(cotangent, *arrays)

    with jax.enable_x64(dtype == "float64"):
        assert_close(step("cuda"), expect.alike(step("xla")))


@pytest.mark.parametrize("channel_axis", [-1, 1])
def test_depthwise(implementation, channel_axis):
    x, parameters = normal(0, (2, 3, 11, 17)), trees(1, (17, 1), 3, 6)
    x[1, 1, 4, 2] = np.nan
    options = {"channel_axis": channel_axis, "implementation": implementation}
    check_conv(x, parameters, (2, 3), plain(2, 1), **options)


@pytest.mark.gpu
def test_depthwise_layers_train_reproducibly():
    """The first layer's input needs no gradient, and the second one's does."""
    x = normal(0, (4, 13, 21, 18))
    layers = trees(1, (54, 1), 3, 9), trees(2, (27, 2), 4, 9)
    start = [(thresholds, weights) for thresholds, _, weights in layers]

    def gradients(implementation, parameters):
        def loss(parameters):
            y, options = x, {"deterministic": True, "implementation": implementation}
            for (thresholds, weights), (_, ordinals, _) in zip(parameters, layers, strict=True):
                y = jax_ops.hinge_conv(y, thresholds, ordinals, weights, 3, **options)
            return jnp.mean(y**2)

        return jax.grad(loss)(parameters)

    @jax.jit
    def train(parameters):
        def step(_, parameters):
            return jax.tree.map(lambda p, g: p - g, parameters, gradients("cuda", parameters))

        return jax.lax.fori_loop(0, 5, step, parameters)

    first = jax.jit(gradients, static_argnums=0)
    assert_close(first("cuda", start), expect.alike(first("xla", start)))
    trained = train(start)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(trained))
    assert_equal(train(start), trained)


@pytest.mark.parametrize("groups", [1, 16])
def test_kernels_export_with_symbolic_sizes(groups, as_if_built):
    op = functools.partial(
        jax_ops.hinge_conv, kernel_size=3, padding=1, channel_axis=1, deterministic=True
    )
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, h, w"), "float32")
    names = ("jax_ops_hinge_forward", "jax_ops_hinge_backward")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
    export = jax.export.export(
        jax.jit(with_gradients(op)), platforms=["cuda"], disabled_checks=allowed
    )
    exported = export(x, x, *trees(1, (16, 16 // groups), 2, 9))
    assert [aval.shape for aval in exported.out_avals[:2]] == [x.shape] * 2
    assert f"planar = {str(groups == 1).lower()}" in exported.mlir_module()


def test_root_decides_the_lowest_bit(implementation):
    x = np.float32([[-1, -2], [1, -2], [-1, 2], [1, 2]])
    weights = np.float32([[10, 20, 30, 40]])
    for kind, ordinals in (("tree", [[0, 1, 1]]), ("fern", [[0, 1]])):
        nodes = np.zeros_like(ordinals, "float32"), np.array(ordinals)
        y = jax_ops.hinge_forest(x, *nodes, weights, kind=kind, implementation=implementation)
        assert y.tolist() == [[10], [20], [30], [40]]


def test_bare_feature_vector(implementation):
    check_forest(normal(0, (5,)), trees(1, (3,), 3, 5, extra=(2,)), implementation=implementation)


@each_kind
@pytest.mark.parametrize("extra", [(), (2,)])
def test_ties_and_zero_margins(implementation, kind, extra):
    thresholds, ordinals, weights = trees(1, (9,), 4, 5, kind=kind, extra=extra)
    parameters = np.round(thresholds), ordinals, weights
    check_forest(np.round(normal(0, (70, 5))), parameters, kind=kind, implementation=implementation)


def test_thresholds_are_not_rounded_to_the_data(implementation):
    parameters = np.float32([[1 + 2**-12]]), np.int32([[0]]), np.float32([[2**12, 0]])
    y = jax_ops.hinge_forest(jnp.ones(1, "bfloat16"), *parameters, implementation=implementation)
    assert y.tolist() == [1]


@each_kind
@pytest.mark.parametrize("extra", [(), (2,)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_values_spoil_only_their_own_walks(implementation, kind, extra, deterministic):
    x = normal(0, (3, 14, 2))
    thresholds, ordinals, weights = trees(1, (9, 2), 3, 3, kind=kind, extra=extra)
    x[1, 4, 0] = thresholds[5, 0, 1] = np.nan
    ordinals[0, 0, 0], ordinals[1, 1, 2], ordinals[2, 0, 1] = -1, 3, 2**31 - 1
    options = {"kind": kind, "deterministic": deterministic, "implementation": implementation}
    y, gradients = check_conv(x, (thresholds, ordinals, weights), (3,), plain(1, 1), **options)
    assert np.isnan(y[:, :, 0]).all()
    assert np.isfinite(y[0, :, 6:]).all()
    assert all(np.isfinite(g).all() for g in gradients)


def test_nan_cotangent_of_a_bad_walk_goes_nowhere(implementation):
    x, parameters = normal(0, (40, 4)), trees(1, (3,), 3, 4)
    x[5] = np.nan

    def loss(x, thresholds, weights):
        y = jax_ops.hinge_forest(
            x, thresholds, parameters[1], weights, implementation=implementation
        )
        return jnp.sum(y**2)

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))
    d_x, *others = gradient(x, *parameters[::2])
    assert_close(others, expect.alike(gradient(np.delete(x, 5, 0), *parameters[::2])[1:]))
    assert not d_x[5].any()


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", 2**32), ("uint32", 2**32 - 1), ("int8", -1)]
)
def test_ordinals_are_compared_by_value(implementation, dtype, value, x64):
    thresholds, ordinals, weights = trees(1, (2,), 1, 100)
    ordinals = ordinals.astype(dtype)
    ordinals[0] = value
    x = normal(0, (3, 300))
    y, _ = check_forest(x, (thresholds, ordinals, weights), implementation=implementation)
    assert np.isnan(y).tolist() == [[True, False]] * 3


def test_infinite_features_and_unreached_nan_weights(implementation):
    x, (thresholds, ordinals, weights) = normal(0, (33, 4)) + 9, trees(1, (3,), 2, 4, kind="fern")
    ordinals[:] = [0, 1]
    x[3, 0], weights[:, :3] = np.inf, np.nan
    got = check_forest(
        x, (thresholds, ordinals, weights), kind="fern", implementation=implementation
    )
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(got))


@pytest.mark.parametrize("extra", [(), (2,), (5,), (17,)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_tree_is_accurate_whatever_the_others_cotangents(implementation, extra, deterministic):
    x, parameters = normal(0, (200, 6)), trees(1, (6,), 3, 6, extra=extra)
    cotangent = normal(2, (200, 6, *extra))
    cotangent[:, 0] *= 1e-30
    cotangent[:, 1] *= 1e30
    cotangent[0, 2], cotangent[1, 3], cotangent[2, 4] = np.inf, -np.inf, np.nan
    op = functools.partial(
        jax_ops.hinge_forest, deterministic=deterministic, implementation=implementation
    )
    _, (_, got) = run(op, x, parameters, cotangent=cotangent)
    _, expected = expect.hinge("forest", x, *parameters, cotangent=cotangent)
    assert_close(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [(), (2,)])
def test_sums_over_millions_of_pixels_stay_accurate(extra):
    x, parameters, count = normal(0, (1, 4)), trees(1, (2,), 2, 4, extra=extra), 3_000_000
    cotangent = normal(2, (1, 2, *extra))
    _, (_, *once) = expect.hinge("forest", x, *parameters, cotangent=cotangent)
    many = np.repeat(x, count, 0), parameters, -1, np.repeat(cotangent, count, 0)
    _, (_, (_, *sums)) = run(jax_ops.hinge_forest, *many)
    assert_close([total / count for total in sums], expect.repeated(once))


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "extra"), [(5, ()), (12, ()), (4, (3,))])
def test_deterministic_gradients_repeat(depth, extra):
    x, parameters = normal(0, (16, 40, 40, 3)), trees(1, (70, 3), depth, 9, extra=extra)
    op = functools.partial(jax_ops.hinge_conv, kernel_size=3, deterministic=True)
    step = jax.jit(with_gradients(op))
    arrays = jax.device_put((normal(2, (16, 38, 38, 70, *extra)), x, *parameters))
    first = step(*arrays)
    for _ in range(10):
        assert_equal(step(*arrays), first)


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        ("same", ((0, 1), (1, 2))),
        ("VALID", ((0, 0), (0, 0))),
        (1, ((1, 1), (1, 1))),
        ((2, 1), ((2, 2), (1, 1))),
        ([[2, 1], 0], ((2, 1), (0, 0))),
    ],
)
def test_forms_of_padding(padding, pairs):
    x, parameters = normal(0, (1, 6, 5, 1)), trees(1, (2, 1), 2, 12)
    geometry = {"stride": (2, 1), "dilation": (1, 1)}
    y = jax_ops.hinge_conv(x, *parameters, (3, 4), padding=padding, **geometry)
    assert_close(y, expect.hinge("conv", x, *parameters, (3, 4), padding=pairs, **geometry)[0])


@pytest.mark.parametrize(
    ("spatial", "outputs", "extra"), [(0, 2, ()), (3, 0, ()), (3, 2, (0,))], ids=str
)
def test_other_empty_axes(implementation, spatial, outputs, extra):
    x, options = normal(0, (2, spatial, 2)), {"implementation": implementation}
    check_conv(x, trees(1, (outputs, 2), 2, 2, extra=extra), (2,), plain(1, 1), **options)
    for axis in (-1, 1):
        check_forest(x, trees(1, (outputs,), 2, 2, extra=extra), channel_axis=axis, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [(), (2,)])
@pytest.mark.parametrize(
    ("images", "length", "channels", "outputs"),
    [(70_000, 2, 1, 2), (1, 70_000, 1, 2), (1, 2, 70_000, 70_000), (1, 2, 1, 70_000)],
)
def test_axes_longer_than_a_grid(images, length, channels, outputs, extra):
    x, parameters = normal(0, (images, length, channels)), trees(1, (outputs, 1), 6, 2, extra=extra)
    op = functools.partial(jax_ops.hinge_conv, kernel_size=2, padding=1)
    kernel, xla = (functools.partial(op, implementation=name) for name in ("cuda", "xla"))
    cotangent, got = run(kernel, x, parameters)
    # In float32 the reference's scatter would add an error of its own, over 70,000 terms.
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: np.float64(a) if a.dtype == "float32" else a, (x, parameters))
        _, expected = run(xla, *wide, cotangent=np.float64(cotangent))
    assert_close(got, expect.alike(expected))


def test_memory_of_the_reference_does_not_grow_with_channels_or_depth():
    def scratch(channels, depth):
        op = functools.partial(jax_ops.hinge_conv, kernel_size=3, padding=1, implementation="xla")
        x = jax.ShapeDtypeStruct((*result.shape[:-1], channels), "float32")
        step = jax.jit(with_gradients(op)).lower(result, x, *trees(1, (64, channels), depth, 9))
        return step.compile().memory_analysis().temp_size_in_bytes

    result = jax.ShapeDtypeStruct((256, 32, 32, 64), "float32")
    assert scratch(64, 8) < 1.5 * scratch(4, 4) < 24 * 4 * result.size
