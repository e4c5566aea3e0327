"""The four ops against the oracle: geometry, modes, ties, and boxes that may be anything."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import expect
from tests.helpers import assert_close, assert_equal, kernel_calls, normal, with_gradients
from tests.roi.data import corners, fractions, photograph, with_images

each_mode = pytest.mark.parametrize("mode", ["mean", "max"])
each_op = pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
sizes = st.tuples(st.integers(1, 14), st.integers(1, 14))
bins = st.tuples(st.integers(1, 3), st.integers(1, 3))
common = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["mean", "max"]),
        "channel_axis": st.sampled_from([-1, 1]),
        "deterministic": st.booleans(),
    }
)
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64"])


def run(op, features, boxes, output_size, channel_axis=-1, cotangent=None, **options):
    """The cotangent, and the result and gradients of `op` in a layout, seen with channels last."""

    def channels_last(features, boxes):
        moved = jnp.moveaxis(features, -1, channel_axis)
        y = op(moved, boxes, output_size, channel_axis=channel_axis, **options)
        return y if channel_axis == -1 else jnp.moveaxis(y, -3, -1)

    if cotangent is None:
        cotangent = normal(7, jax.eval_shape(channels_last, features, boxes).shape, features.dtype)
    return cotangent, jax.jit(with_gradients(channels_last))(cotangent, features, boxes)


def check(
    name,
    features,
    boxes,
    output_size,
    implementation,
    channel_axis=-1,
    deterministic=False,
    **options,
):
    op = functools.partial(
        getattr(jax_ops, name), implementation=implementation, deterministic=deterministic
    )
    cotangent, got = run(op, features, boxes, output_size, channel_axis, **options)
    options.pop("cotangent", None)
    assert_close(got, expect.roi(name, features, boxes, cotangent=cotangent, **options))
    return got


def features_for(mode, shape, dtype):
    """Half types have equal values, and rounding would decide between their samples."""
    return normal(0, shape, "float32" if mode == "max" and dtype != "float64" else dtype)


@each_op
@given(
    size=sizes,
    output_size=bins,
    outputs=st.sampled_from([1, 3, 4, 36]),
    flat=st.booleans(),
    dtype=dtypes,
    common=common,
    geometry=st.fixed_dictionaries(
        {
            "sampling_ratio": st.sampled_from([-1, 0, 1, 2]),
            "aligned": st.booleans(),
            "spatial_scale": st.sampled_from([1.0, 0.25]),
        }
    ),
)
@pytest.mark.costly(1)
def test_torchvision_ops(
    implementation, name, size, output_size, outputs, flat, dtype, common, geometry
):
    channels = outputs * (np.prod(output_size) if name == "ps_roi_align" else 1)
    boxes = (corners(1, (2, 3), *size) + np.float32([0.03125, 0.03125, 0, 0])) / geometry[
        "spatial_scale"
    ]
    boxes = with_images(2, boxes.reshape(6, 4), 2) if flat else boxes
    with jax.enable_x64(dtype == "float64"):
        features = features_for(common["mode"], (2, *size, channels), dtype)
        check(name, features, boxes, output_size, implementation, **common, **geometry)


@given(size=sizes, output_size=bins, bank=st.sampled_from([1, 3, 4]), dtype=dtypes, common=common)
def test_light_head(implementation, size, output_size, bank, dtype, common):
    with jax.enable_x64(dtype == "float64"):
        features = features_for(common["mode"], (2, *size, bank * np.prod(output_size)), dtype)
        check(
            "light_head_roi_align",
            features,
            fractions(1, (2, 4)),
            output_size,
            implementation,
            **common,
        )


@pytest.mark.parametrize(("mode", "levels"), [("mean", None), ("max", [[0, 2, 1, -1, 3, 1]] * 2)])
@pytest.mark.costly(1)
def test_pyramid(implementation, mode, levels, as_if_built):
    pyramid = [normal(i, (2, 24 >> i, 40 >> i, 3)) for i in range(3)]
    sides = np.float32([20, 223, 224, 447, 448, 1500])[:, None]
    boxes = np.tile(np.float32([3, 5, 3, 5]) + sides * [0, 0, 1, 1], (2, 1, 1)).astype("float32")
    options = {
        "spatial_scales": (1 / 8, 1 / 16, 1 / 32),
        "mode": mode,
        "levels": levels and np.int32(levels),
    }

    def op(*arrays, implementation=implementation):
        return jax_ops.multiscale_roi_align(
            arrays[:3], arrays[3], 2, implementation=implementation, **options
        )

    cotangent = normal(5, (2, 6, 2, 2, 3))
    expected = expect.roi("align", pyramid, boxes, cotangent=cotangent, **options)
    assert_close(jax.jit(with_gradients(op))(cotangent, *pyramid, boxes), expected)
    middle = jax.jit(jax.grad(lambda *arrays: jnp.nansum(op(*arrays) * cotangent), 1))
    assert_close(middle(*pyramid, boxes), expected[1][1])
    assert kernel_calls(functools.partial(op, implementation=None), *pyramid, boxes) == [
        "roi_forward"
    ]


@pytest.mark.parametrize(
    ("size", "channels", "output_size", "sampling_ratio", "dtype"),
    [
        ((45, 70), 3, (40, 37), 2, "float32"),
        ((9, 100), 1, (5, 70), -1, "float16"),
        ((70, 33), 6, (35, 9), -1, "float64"),
        ((37, 75), 4, (2, 3), 1, "bfloat16"),  # Most pixels lie between the samples.
    ],
)
@pytest.mark.costly(1)
def test_crops_of_few_channels(implementation, size, channels, output_size, sampling_ratio, dtype):
    boxes = corners(1, (2, 3), *size) + np.float32([0.03125, 0.03125, 0, 0])
    boxes[0, 0], boxes[1, 0] = (30.25, 3.5, 32.5, 5.25), boxes[1, 0, [2, 3, 0, 1]]
    options = {"sampling_ratio": sampling_ratio, "aligned": True}
    with jax.enable_x64(dtype == "float64"):
        features = normal(0, (2, *size, channels), dtype)
        check("roi_align", features, boxes, output_size, implementation, **options)


@pytest.mark.parametrize(
    ("dtype", "channels", "mode", "channel_axis"),
    [
        ("bool", 1, "mean", 1),
        ("bool", 2, "max", -1),
        ("uint8", 3, "mean", -1),
        ("uint8", 8, "max", 1),
    ],
)
def test_masks_and_photographs(implementation, dtype, channels, mode, channel_axis):
    features = photograph(normal(0, (2, 9, 11, channels)), dtype)
    boxes = with_images(2, corners(1, (6,), 9, 11) + np.float32([0.03125, 0.03125, 0, 0]), 2)
    boxes[0, 0], boxes[1, 1] = -1, np.nan
    op = functools.partial(jax_ops.roi_align, implementation=implementation)
    cotangent = normal(1, (6, 3, 4, channels))
    _, (y, (d_boxes,)) = run(op, features, boxes, (3, 4), channel_axis, cotangent, mode=mode)
    assert y.dtype == "float32" and not d_boxes.any()
    assert_close(y, expect.roi("roi_align", features, boxes, cotangent=cotangent, mode=mode)[0])


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
@pytest.mark.costly(1)
def test_masks_get_no_float_copy(implementation, dtype):
    arrays = jax.ShapeDtypeStruct((40, 800, 1200, 1), dtype), np.zeros((100, 5), "float32")
    op = functools.partial(jax_ops.roi_align, output_size=28, implementation=implementation)
    memory = jax.jit(op).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * arrays[0].size


@each_op
@each_mode
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_awkward_boxes(implementation, name, mode, sampling_ratio):
    boxes = np.float32(
        [
            [0, 1.25, 1.5, 5.5, 4.75],
            [-1, np.nan, 0, np.inf, 1],  # Padding,
            [0, np.nan, 0, 1, 1],  # and by `valid`.
            [1, 2.25, 2.25, 2.25, 2.25],
            [1.9, 8.5, 6.5, -3.25, 0.75],  # Negative size.
            [0, 20, 20, 30, 30],
            [1, -40.25, -30.5, 50, 60],
            [0, -2, -2, 8, 10],  # Samples exactly on the edges.
            [0, 0, 0, np.inf, 1],
            [2, 0, 0, 1, 1],
            [-2, 0, 0, 1, 1],
            [np.nan, 0, 0, 1, 1],
        ]
    )
    cotangent = normal(1, (12, 2, 2, 2 if name == "ps_roi_align" else 8))
    cotangent[[1, 2, 8, 9]] = np.nan
    options = {"valid": np.arange(12) != 2, "aligned": True, "sampling_ratio": sampling_ratio}
    y, (gradient, _) = check(
        name,
        normal(0, (2, 6, 7, 8)),
        boxes,
        2,
        implementation,
        mode=mode,
        cotangent=cotangent,
        **options,
    )
    assert np.isnan(y).all((1, 2, 3)).tolist() == [False] * 8 + [True] * 4
    assert np.isfinite(gradient).all()


@each_mode
@pytest.mark.costly(1)
def test_awkward_light_head_boxes(implementation, mode):
    rois = np.float32(
        [
            [
                [0.5, 0.5, 0, 1],
                [np.nan, 0, -1, 1],
                [3, 0.5, 1, 1],
                [0.5, 0.5, 1e30, 1e30],
                [0.5, 0.5, 1e-9, 1e-9],
                [0.5, np.inf, 1, 1],
            ]
        ]
    )
    y, _ = check(
        "light_head_roi_align", normal(0, (1, 6, 7, 4)), rois, 2, implementation, mode=mode
    )
    assert not y[0, :3].any()


@each_op
@each_mode
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@pytest.mark.sampled
def test_huge_boxes_take_bounded_work_and_leave_the_others_alone(
    implementation, name, mode, sampling_ratio
):
    huge = [[-r, -r, r, r] for r in (1e6, 1e15, 1e30)] + [
        [0, 1, 1e15, 2],
        [1e15, 0, -1e15, 3],
        [3e38] * 4,
    ]
    boxes, features = np.float32([[[1, 1, 4, 5], *huge]]), normal(0, (1, 6, 7, 9))
    op = functools.partial(
        getattr(jax_ops, name), mode=mode, sampling_ratio=sampling_ratio, aligned=True
    )
    _, got = run(op, features, boxes, 3, implementation=implementation)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(got))
    alone = op(features, boxes[:, :1], 3, implementation=implementation)
    assert_close(got[0][:, :1], expect.alike(alone))
    if sampling_ratio < 0 and mode == "max":
        assert got[0][0, 1, 1, 1].min() > 0  # The middle bin still sees the map.


def test_sample_counts_come_from_the_exact_quotient(implementation):
    lengths = np.arange(1, 9, dtype="float32") * 7
    boxes = np.stack([0 * lengths, 0 * lengths, lengths, 0 * lengths + 1], 1)[None]
    check("roi_align", normal(0, (1, 2, 64, 1)), boxes, (1, 7), implementation)


@pytest.mark.parametrize("value", [0.0, 1.0, -1.0])
def test_the_first_sample_wins_a_tie(implementation, value):
    boxes = np.float32([[[0, 0, 4, 4], [-4, 0, 4, 4], [0, -4, 4, 4], [0, 0, 8, 4], [0, 0, 4, 8]]])
    check(
        "roi_align", np.full((1, 5, 5, 1), value, "float32"), boxes, 1, implementation, mode="max"
    )


@each_mode
def test_a_nan_feature_reaches_only_the_boxes_that_touch_it(implementation, mode):
    features, boxes = normal(0, (1, 12, 12, 4)), np.float32([[[0, 0, 4, 4], [6, 6, 11, 11]]])
    features[0, 1, 1] = np.nan
    y = jax_ops.roi_align(features, boxes, 1, mode=mode, implementation=implementation)
    assert (
        np.isnan(y).all((2, 3, 4)).tolist()
        == np.isnan(y).any((2, 3, 4)).tolist()
        == [[True, False]]
    )


@each_op
@each_mode
@pytest.mark.sampled
def test_half_precision_gradients_are_summed_in_float32(implementation, name, mode):
    features, box = normal(0, (1, 5, 5, 4), "bfloat16"), np.float32([[[0.5, 1, 3.5, 4]]])
    cotangent = normal(1, (1, 1, 2, 2, 1 if name == "ps_roi_align" else 4), "bfloat16")
    options = {
        "cotangent": cotangent.repeat(2000, 1),
        "mode": mode,
        "implementation": implementation,
    }
    _, (_, (gradient, _)) = run(getattr(jax_ops, name), features, box.repeat(2000, 1), 2, **options)
    _, (once, _) = expect.roi(name, features, box, cotangent=cotangent, mode=mode)
    assert_close(gradient, once.map(lambda a: 2000 * a))


@pytest.mark.gpu
@each_op
@each_mode
@pytest.mark.parametrize("side", [20, 200])
def test_deterministic_gradients_repeat_under_thousands_of_boxes(name, mode, side):
    op = functools.partial(getattr(jax_ops, name), output_size=2, mode=mode, deterministic=True)
    arrays = normal(0, (2, side, side, 16)), corners(1, (2, 4000), 20, 20)
    arrays = jax.device_put((normal(2, jax.eval_shape(op, *arrays).shape), *arrays))
    step = jax.jit(with_gradients(op))
    first = step(*arrays)
    for _ in range(10):
        assert_equal(step(*arrays), first)


@pytest.mark.parametrize(("images", "count", "channels"), [(2, 0, 4), (0, 2, 4), (2, 2, 0)])
def test_empty_axes(implementation, images, count, channels):
    boxes = np.float32([[-1, 0, 0, 1, 1], [0, 0, 0, 1, 1]])[:count]
    check("roi_align", normal(0, (images, 3, 3, channels)), boxes, 2, implementation)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"features": np.ones((1, 0, 3, 4))}, ValueError),
        ({"features": np.ones((1, 3, 3, 5))}, ValueError),
        ({"features": np.ones((1, 3, 3, 4), "uint8")}, TypeError),
        ({"boxes": np.ones((2, 1, 4))}, ValueError),
        ({"boxes": np.ones((1, 5), "float16")}, TypeError),
        ({"output_size": (1, 2, 3)}, ValueError),
        ({"output_size": 0}, ValueError),
        ({"spatial_scale": -1}, ValueError),
        ({"sampling_ratio": 2**20}, ValueError),
        ({"mode": "sum"}, ValueError),
        ({"valid": np.ones(2, bool)}, ValueError),
        ({"valid": np.ones(1)}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_mistakes(change, error):
    arguments = {"features": np.ones((1, 3, 3, 4)), "boxes": np.ones((1, 5)), "output_size": 2}
    with pytest.raises(error, match=f"^{next(iter(change))} must"):
        jax_ops.ps_roi_align(**arguments | change)


@pytest.mark.parametrize(
    "change",
    [
        {"pyramid": [np.ones((1, 4, 4, 2)), np.ones((1, 2, 2, 3))]},
        {"spatial_scales": (0.5, 1)},
        {"spatial_scales": (1,)},
        {"levels": np.ones(2, int)},
    ],
)
def test_mistakes_in_a_pyramid(change):
    arguments = {
        "pyramid": [np.ones((1, 4, 4, 2))] * 2,
        "boxes": np.ones((1, 5)),
        "spatial_scales": (1, 0.5),
    }
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        jax_ops.multiscale_roi_align(output_size=2, **arguments | change)


def test_a_pyramid_does_not_mix_bytes_with_floats():
    maps = np.ones((1, 4, 4, 2), "uint8"), np.ones((1, 2, 2, 2), "float32")
    with pytest.raises(TypeError, match=r"^pyramid must .* got uint8 and float32"):
        jax_ops.multiscale_roi_align(maps, np.ones((1, 5)), 2, spatial_scales=(1, 0.5))


@pytest.mark.parametrize("name", ["boxes", "levels", "valid"])
@pytest.mark.costly(1)
def test_vmap_over_one_sharded_argument_of_flat_boxes(name):
    arrays = {
        "boxes": with_images(1, corners(1, (3,), 4, 5), 2),
        "levels": np.int32([0, 1, 0]),
        "valid": np.array([True, False, True]),
    }
    options = {"pyramid": [normal(0, (2, 4, 5, 3))] * 2, "spatial_scales": (1, 0.5)}

    def op(array):
        return jax_ops.multiscale_roi_align(output_size=2, **options, **arrays | {name: array})

    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        got = jax.vmap(op)(jax.device_put(np.stack([arrays[name]] * 4), jax.P("data")))
    assert_close(got, expect.alike(np.stack([op(arrays[name])] * 4)))


@each_mode
@pytest.mark.slow
def test_samples_that_round_to_either_side_of_a_pixel(implementation, mode):
    """Unoptimised CPU code fuses only some multiply-adds, which can move a term by a pixel."""
    features, rois = normal(0, (3, 32, 64, 12)), fractions(1, (3, 300))
    check("light_head_roi_align", features, rois, 2, implementation, mode=mode)


def test_light_head_takes_corners_and_flags_as_nms_gives_them(implementation):
    boxes = np.float32([[[8, 4, 40, 20], [np.nan, 0, 9, 9], [0, 0, 64, 32]]])
    rois = jax_ops.light_head_rois(boxes.astype("float16"), (32, 64))
    assert_equal(rois[0, ::2], np.float32([[0.375, 0.375, 0.5, 0.5], [0.5, 0.5, 1, 1]]))
    features, valid = normal(0, (1, 6, 7, 4)), np.array([[True, False, False]])
    options = {"valid": valid, "implementation": implementation}
    cotangent, got = run(jax_ops.light_head_roi_align, features, rois, 2, **options)
    padded = np.where(valid[..., None], rois, 0)
    assert_close(got, expect.roi("light_head_roi_align", features, padded, cotangent=cotangent))
    for name, arguments in ("boxes", (boxes[..., :3], 32)), ("image_size", (boxes, (0, 3))):
        with pytest.raises(ValueError, match=f"^{name} must"):
            jax_ops.light_head_rois(*arguments)


def test_a_light_head_box_too_far_for_float32_misses_the_map(implementation):
    rois = np.float32([[[3e38, 0.5, 1, 1], [0.5, -3e38, 1, 1]]])
    y, _ = check("light_head_roi_align", normal(0, (1, 4, 5, 4)), rois, 2, implementation)
    assert not y.any()
