"""JAX's modes beyond `check_op`: options, utilities, layers, and programs for a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify

import jax_ops
import jax_ops.linen
import jax_ops.nnx
from jax_ops._src.activations.formulas import NAMES
from jax_ops._src.testing.modes import check_needs_no_promotion
from tests import expect
from tests.conventions.table import TABLE, every_op
from tests.helpers import assert_close, lowered_text, normal, of_floats
from tests.hinge.data import trees

X = normal(0, (2, 5, 6, 4))
THRESHOLDS, ORDINALS, WEIGHTS = FOREST = trees(0, (3,), 3, 4)
BAD_ORDINALS = np.where(np.arange(7) == 2, -1, ORDINALS)
CONV_TREES = trees(0, (2, 4), 2, 9)
# Sound boxes, padding, a box of no size, one that runs backwards, and one off the map.
BOXES = np.float32(
    [[0, 0, 1, 4, 3], [-1, 0, 0, 0, 0], [1, 2, 2, 2, 2], [1, 4, 1, 1, 3], [0, 20, 20, 30, 30]]
)
ROIS = np.float32([[[0.5, 0.5, 0.6, 0.4], [0, 0, 0, 0], [3, 3, 0.1, 0.1]]] * 2)


def in_each_layout(op):
    return lambda x, **options: op(jnp.moveaxis(x, -1, 1), channel_axis=1, **options)


def folded(x, **options):
    window = {"kernel_size": 3, "stride": 2, "padding": "SAME"} | options
    return jax_ops.col2im(jax_ops.im2col(x, **window), x.shape[1:3], **window)


def with_arrays(op, *arrays, **options):
    return lambda x, **more: op(x, *arrays, **options, **more)


# What the table's entries leave out, as functions of an image and `implementation`.
VARIANTS = {
    "hinge_conv-same": with_arrays(jax_ops.hinge_conv, *CONV_TREES, 3, stride=2, padding="SAME"),
    "hinge_conv-valid": with_arrays(jax_ops.hinge_conv, *CONV_TREES, 3, kind="tree"),
    "hinge_forest": with_arrays(jax_ops.hinge_forest, *FOREST),
    "hinge_forest-planar": in_each_layout(with_arrays(jax_ops.hinge_forest, *FOREST)),
    "im2col-valid": with_arrays(jax_ops.im2col, 3, stride=2),
    "im2col-long": in_each_layout(with_arrays(jax_ops.im2col, (1, 17), padding="SAME")),
    "col2im-same": folded,
    "max_pool-same": with_arrays(jax_ops.max_pool, 3, stride=2, padding="SAME"),
    "max_pool-valid": in_each_layout(with_arrays(jax_ops.max_pool, 3, stride=2, ceil_mode=True)),
    "max_pool-separable": with_arrays(jax_ops.max_pool, (2, 35), stride=1, padding="SAME"),
    "avg_pool-same": with_arrays(jax_ops.avg_pool, 2, stride=3, padding="SAME"),
    "avg_pool-ceil": with_arrays(jax_ops.avg_pool, 3, stride=2, padding=1, ceil_mode=True),
    "conv-same": with_arrays(
        jax_ops.conv, normal(1, (3, 1, 2, 4)), stride=2, padding="SAME", groups=2
    ),
    "conv-valid": in_each_layout(with_arrays(jax_ops.conv, normal(1, (2, 4, 3, 3)), stride=2)),
    "conv_transpose": with_arrays(
        jax_ops.conv_transpose, normal(1, (3, 1, 2, 4)), normal(2, (2,)), stride=2, padding="SAME"
    ),
    "resize-valid": with_arrays(jax_ops.resize, (3, 8), method="cubic", convention="torch"),
    "resize-shrunk": in_each_layout(with_arrays(jax_ops.resize, (2, 7), align_corners=True)),
    "resize-doubled": lambda x, **options: jax_ops.resize(
        x, (2 * x.shape[1], 2 * x.shape[2]), method="nearest", **options
    ),
    "resized_cross_entropy": lambda x, **options: jax_ops.resized_cross_entropy(
        x,
        jnp.ones((x.shape[0], 3 * x.shape[1], 7), "uint8"),
        label_smoothing=0.1,
        reduction="none",
        **options,
    ),
    "roi_align": with_arrays(jax_ops.roi_align, BOXES, 2, aligned=True),
    "ps_roi_align-max": in_each_layout(
        with_arrays(
            jax_ops.ps_roi_align, BOXES, 2, mode="max", sampling_ratio=2, valid=np.arange(5) != 2
        )
    ),
    "multiscale_roi_align": lambda x, **options: jax_ops.multiscale_roi_align(
        [x, x[:, ::2, ::2]], BOXES, 2, spatial_scales=(1, 0.5), canonical_size=0.2, **options
    ),
    "light_head_roi_align": with_arrays(jax_ops.light_head_roi_align, ROIS, 2),
    "activations": lambda x, **options: sum(jax_ops.activation(x, n, **options) for n in NAMES),
    "gated_activation-pair": lambda x, **options: jax_ops.gated_activation(
        (x, x.astype("float32")), "gelu", **options
    ),
    "scale_bias_activation": with_arrays(jax_ops.scale_bias_activation, None, X[0, 0, 0], "mish"),
    "normalize_channels": jax_ops.normalize_channels,
    "normalize_channels-darknet": with_arrays(jax_ops.normalize_channels, gradient="darknet"),
    "normalize_channels_softmax": with_arrays(
        jax_ops.normalize_channels_softmax, subtract_max=False, gradient="darknet"
    ),
}
UTILITIES = {
    "leaf_map": with_arrays(jax_ops.hinge.leaf_map, THRESHOLDS, BAD_ORDINALS),
    "leaf_map-fern": with_arrays(jax_ops.hinge.leaf_map, THRESHOLDS, ORDINALS, kind="fern"),
    "margin_map": with_arrays(jax_ops.hinge.margin_map, THRESHOLDS, ORDINALS),
    "reachability": with_arrays(jax_ops.hinge.reachability, THRESHOLDS, BAD_ORDINALS),
    # Given one example, a node of the second level sees none.
    "median_thresholds": with_arrays(jax_ops.hinge.median_thresholds, np.zeros((1, 3), "int32")),
    "fix_thresholds": lambda x: jax_ops.hinge.fix_thresholds(THRESHOLDS.astype(x.dtype), ORDINALS),
    "init": lambda x: jax_ops.hinge.init(
        jax.random.key(0), 4, 2, 3, ordinals="sequential", dtype=x.dtype
    ),
}
LAYERS = {
    "HingeConv": {"kernel_size": (3, 3), "depth": 2, "strides": 2},
    "HingeForest": {"depth": 2},
    "FullConv": {"kernel_size": (4, 4), "strides": 2, "padding": 1},
    "Conv": {"kernel_size": (3, 3), "strides": 2},
    "ConvTranspose": {"kernel_size": (3, 3), "strides": (2, 2)},
    "ScaleBiasActivation": {"activation": "mish"},
}
PRODUCTS = ("conv", "conv_transpose", "linear_cross_entropy", "linear_log_probs")


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


each_layer = pytest.mark.parametrize(
    ("api", "name"), [(api, name) for api in ("nnx", "linen") for name in LAYERS]
)


@functools.cache
def layer(api, name, **options):
    """As a function of the image."""
    options = LAYERS[name] | options
    features = () if name == "ScaleBiasActivation" else (2,)
    if api == "nnx":
        module = getattr(jax_ops.nnx, name)(4, *features, **options, rngs=nnx.Rngs(0))
        return lambda x: module(x)
    module = getattr(jax_ops.linen, name)(*features, **options)
    return functools.partial(module.apply, jax.jit(module.init)(jax.random.key(0), X))


def both_passes(function):
    """`arrays -> (result, gradients)`, with a cotangent of ones."""

    def step(*arrays):
        restricted, some = of_floats(function, arrays)
        result, pullback = jax.vjp(restricted, *some)
        return result, pullback(jnp.ones_like(result))

    return step


each_body = pytest.mark.parametrize(
    ("implementation", "platform"), [("xla", "cpu"), ("cuda", "cuda")]
)


@every_op
@pytest.mark.parametrize(("data", "others"), [("bfloat16", "float32"), ("float32", "float64")])
@pytest.mark.sampled
def test_kernels_need_no_promotion(entry, data, others, as_if_built):
    arrays = (entry.arrays(dtype=data)[0], *entry.arrays(dtype=others)[1:])
    with jax.enable_x64(others == "float64"):
        check_needs_no_promotion(both_passes(entry.using("cuda")), *arrays, platform="cuda")


@each(VARIANTS)
@each_body
@pytest.mark.costly(4)
def test_variants_need_no_promotion(case, implementation, platform, as_if_built):
    step = both_passes(functools.partial(case, implementation=implementation))
    check_needs_no_promotion(step, X.astype("bfloat16"), platform=platform)


@each(UTILITIES)
@pytest.mark.costly
def test_utilities_need_no_promotion(case):
    check_needs_no_promotion(case, X.astype("bfloat16"), platform="cpu")


@each_layer
@pytest.mark.costly
def test_layers_need_no_promotion(api, name):
    # The stand-ins promote as Flax's layers do, which strict promotion forbids.
    x = X if name in ("Conv", "ConvTranspose") else X.astype("bfloat16")
    check_needs_no_promotion(both_passes(layer(api, name)), x, platform="cpu")


def check_raises_no_alarm(function, *arrays):
    """Under `debug_nans` eagerly, where it sees every residual, and under all of `checkify`."""
    with jax.debug_nans():
        eager = function(*arrays)
    error, checked = jax.jit(checkify.checkify(function, checkify.all_checks))(*arrays)
    assert error.get() is None
    assert_close(checked, expect.alike(eager))


@each({name: VARIANTS[name] for name in ("multiscale_roi_align", "light_head_roi_align")})
@pytest.mark.costly(1)
def test_idle_boxes_raise_no_alarm(case):
    check_raises_no_alarm(both_passes(case), X)


@each(UTILITIES)
@pytest.mark.costly
def test_utilities_raise_no_alarm(case):
    check_raises_no_alarm(case, X[:1, :1, :1])


@each(UTILITIES | {"roi_align": VARIANTS["roi_align"], "hinge_forest": VARIANTS["hinge_forest"]})
@pytest.mark.costly(1)
def test_debug_nans_passes_each_step_with_jit_disabled(case):
    x = X[:, :2, :1]
    with jax.disable_jit(), jax.debug_nans():
        got = case(x)
    assert_close(got, expect.alike(case(x)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled
def test_layers_raise_no_alarm_and_run_with_jit_disabled(name):
    step = both_passes(layer("nnx", name))
    check_raises_no_alarm(step, X)
    with jax.disable_jit():
        got = step(X)
    assert_close(got, expect.alike(step(X)))


@every_op
@pytest.mark.sampled
def test_debug_nans_finds_a_nan(entry):
    first, *others = entry.arrays()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.block_until_ready(entry.using(None)(np.full_like(first, np.nan), *others))


def precisions(function, *arrays, platform="cuda"):
    """Those of the products in both passes. The narrow kernels' is "TF32"."""
    text = lowered_text(both_passes(function), *arrays, platform=platform)
    products = [line for line in text.splitlines() if re.search("dot_general|convolution", line)]
    found = {(re.findall("HIGHEST|HIGH", line) or ["DEFAULT"])[0] for line in products}
    return found | ({"TF32"} if "narrow_conv" in text else set())


def assert_precision(found, name):
    """On a GPU, both precisions below the highest mean TensorFloat-32."""
    assert found
    assert found <= ({name} if name == "HIGHEST" else {name, "TF32"})


with_products = pytest.mark.parametrize(
    "entry", [entry for entry in TABLE if entry.name in PRODUCTS], ids=lambda entry: entry.name
)


@with_products
@each_body
def test_default_precision_is_that_of_the_call(entry, implementation, platform, as_if_built):
    """The backward pass is traced after the context has ended."""
    for name in ("high", "highest", "default"):
        op = jax.default_matmul_precision(name)(entry.using(implementation))
        with jax.default_matmul_precision("high" if name == "highest" else "highest"):
            assert_precision(precisions(op, *entry.arrays(), platform=platform), name.upper())


@with_products
@pytest.mark.parametrize(
    "precision",
    [
        "tensorfloat32",
        ["highest", "highest"],
        (lax.Precision.HIGH, lax.Precision.HIGH),
        "F32_F32_F32",
        lax.DotAlgorithmPreset.BF16_BF16_F32,
        lax.DotAlgorithm("float32", "float32", "float32"),
    ],
    ids=str,
)
@pytest.mark.costly(4)
def test_precision_takes_what_lax_takes(entry, precision, as_if_built):
    (name,) = precisions(lambda a: lax.dot(a, a, precision=precision), np.eye(2, dtype="float32"))
    if entry.name.startswith("conv") and re.match("F32|DotAlgorithm\\(", str(precision)):
        name = "HIGHEST"  # A convolution takes no algorithm, only a precision that is as exact.
    assert_precision(precisions(entry.using("cuda", precision=precision), *entry.arrays()), name)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "FullConv"])
def test_layers_take_a_dot_algorithm(name):
    given = layer("nnx", name, precision=lax.DotAlgorithmPreset.F32_F32_F32)
    with jax.default_matmul_precision("F32_F32_F32"):
        assert precisions(given, X, platform="cpu") == {"HIGHEST"}
        assert precisions(layer("nnx", name), X, platform="cpu") == {"HIGHEST"}


def kept(function, policy, *arrays):
    """The shapes that `sin(function)` keeps for its backward pass."""

    def pullback(*arrays):
        restricted, some = of_floats(lambda *a: jnp.sin(function(*a)), arrays)
        return jax.vjp(jax.checkpoint(restricted, policy=policy), *some)[1]

    return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(pullback, *arrays))]


POLICIES = jax.checkpoint_policies


@every_op
@pytest.mark.parametrize("implementation", [None, "cuda"])
@pytest.mark.costly(8)
def test_policies_keep_products_and_nothing_else(entry, implementation):
    arrays, op = entry.arrays(), entry.using(implementation)
    nothing, dots = (
        kept(op, p, *arrays) for p in (POLICIES.nothing_saveable, POLICIES.dots_saveable)
    )
    assert set(nothing) <= {a.shape for a in arrays}
    if entry.name.startswith("conv"):
        assert entry.cotangent(arrays).shape in dots and len(dots) == len(nothing) + 1
    elif entry.name not in PRODUCTS:
        assert dots == nothing


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "FullConv"])
@pytest.mark.costly
def test_a_saved_convolution_is_not_computed_again(api, name):
    function = layer(api, name)  # Made inside a trace, the cached layer would hold tracers.

    def convolutions(transform):
        step = both_passes(transform(lambda x: jnp.sin(function(x))))
        return lowered_text(step, X, platform="cpu").count("stablehlo.convolution")

    def under(policy):
        return convolutions(functools.partial(jax.checkpoint, policy=policy))

    plain = convolutions(lambda function: function)
    assert under(POLICIES.dots_saveable) == plain < under(POLICIES.dots_with_no_batch_dims_saveable)


KERNELS = {kernel for entry in TABLE for kernel in entry.kernels}
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_{k}") for k in sorted(KERNELS)]


def exported(function, *platforms, least=3):
    shape = jax.export.symbolic_shape("n, h, w, 4", constraints=[f"h >= {least}", f"w >= {least}"])
    image = jax.ShapeDtypeStruct(shape, "float32")
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=ALLOWED)(image)


def check_export(function, least=3):
    """The image has one odd and one even side."""
    with jax.default_device(jax.devices("cpu")[0]):
        loaded = jax.export.deserialize(exported(function, "cpu", least=least).serialize())
        assert_close(loaded.call(X), expect.alike(jax.jit(function)(X)))


# Its boxes are per image, so they have to follow a symbolic batch.
ANY_BATCH = VARIANTS | {
    "light_head_roi_align": lambda x, **options: jax_ops.light_head_roi_align(
        x, jnp.broadcast_to(ROIS[0], (x.shape[0], 3, 4)), 2, **options
    )
}


@each(ANY_BATCH)
@pytest.mark.sampled
def test_export_for_any_batch_and_image(case):
    check_export(both_passes(case))


@each(ANY_BATCH)
@pytest.mark.costly(4)
def test_export_on_the_kernels_for_any_batch_and_image(case, as_if_built):
    step = both_passes(functools.partial(case, implementation="cuda"))
    assert exported(step, "cuda").mlir_module().count("@jax_ops_") >= 2


@each({name: case for name, case in VARIANTS.items() if name.endswith("valid")})
def test_export_for_an_image_that_may_be_smaller_than_the_window(case):
    check_export(case, least=1)


@each({name: UTILITIES[name] for name in ("leaf_map", "reachability", "median_thresholds")})
@pytest.mark.costly(1)
def test_export_of_utilities(case):
    check_export(case)


@each_layer
@pytest.mark.sampled
def test_export_of_layers(api, name, as_if_built):
    check_export(layer(api, name), least=1)
    assert "@jax_ops_" in exported(layer(api, name, implementation="cuda"), "cuda").mlir_module()


def test_same_padding_gives_one_symbolic_size_for_every_window():
    """As the two branches of a residual block need."""
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 4"), "float32")
    conv = functools.partial(jax_ops.conv, stride=2, padding="SAME")
    small, large = (jax.eval_shape(conv, x, normal(0, (k, k, 4, 2))).shape for k in (1, 3))
    assert small == large
