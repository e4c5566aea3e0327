"""No form, and no spelling of `precision`, gives fewer digits than were asked for."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jax_ops
import jax_ops.nnx
from jax_ops._src.conv import rule
from jax_ops._src.conv.passes import Operands, Pass
from jax_ops._src.core.windows import Window
from tests.helpers import kernel_calls, lowered_text, normal, with_gradients

X, KERNEL = normal(0, (2, 8, 4)), normal(1, (3, 2, 4))
each_implementation = pytest.mark.parametrize("implementation", [None, "cuda", "xla"])


def precisions(function, *arrays):
    text = lowered_text(function, *arrays).replace("narrow_conv", "TF32")
    return set(re.findall("HIGHEST|HIGH|DEFAULT|TF32", text))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "x", "kernel", "options"),
    [
        (
            "conv_transpose",
            (1, 180, 81, 65),
            (5, 5, 32, 65),
            {"dilation": (3, 2), "padding": (6, 4)},
        ),
        ("conv", (4, 64, 64, 64), (5, 5, 64, 64), {"padding": 2}),
        ("conv", (4, 160, 160, 24), (10, 10, 24, 64), {"stride": 2, "padding": 4}),
        ("conv", (1, 8, 48, 48, 64), (1, 5, 5, 64, 64), {"padding": (0, 2, 2)}),
    ],
    ids=["dilated", "dense", "strided", "volume"],
)
def test_highest_whatever_cudnn_finds_fastest(name, x, kernel, options):
    """Each of these is a 5 x 5 window of stride 1 in its fastest form."""
    op = functools.partial(getattr(jax_ops, name), precision="highest", **options)
    arrays = normal(0, x), normal(1, kernel)
    arrays = normal(2, jax.eval_shape(op, *arrays).shape), *arrays
    got = jax.jit(with_gradients(op), compiler_options={"xla_gpu_autotune_level": 4})(*arrays)
    with jax.enable_x64():
        step = jax.jit(with_gradients(functools.partial(op, implementation="cuda")))
        expected = jax.device_get(step(*(a.astype("float64") for a in arrays)))
    for a, b in zip(jax.tree.leaves(jax.device_get(got)), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) < 2e-5 * np.linalg.norm(b)


@pytest.mark.parametrize(
    ("image", "size", "stride", "dilation", "fastest", "exact"),
    [
        ((1, 180, 81, 64), 5, 1, 2, "direct interleaved direct", "direct columns direct"),
        ((8, 512, 512, 21), 16, 8, 1, "folded blocks blocks", "columns columns columns"),
        ((2, 24, 24, 24, 128), 3, 1, 1, "flat flat flat", "direct direct direct"),
        ((8, 32, 32, 128), 5, 1, 1, "direct direct direct", "columns columns columns"),
        ((8, 32, 32, 128), 3, 1, 1, "direct direct direct", "direct direct direct"),
    ],
)
def test_highest_avoids_forms_that_invite_winograd(image, size, stride, dilation, fastest, exact):
    window = Window.over(image[1:-1], size, stride, "SAME", dilation)
    shapes = image, (*window.size, image[-1], 128), (image[0], *window.output(image[1:-1]), 128)

    def chosen(dtype, precision):
        arrays = Operands(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        passes = (Pass(arrays, place, window, 1, lax.Precision(precision)) for place in range(3))
        return " ".join(map(rule.choose, passes))

    assert chosen("float32", "default") == chosen("bfloat16", "highest") == fastest
    assert chosen("float32", "highest") == chosen("float16", "highest") == exact


@each_implementation
@pytest.mark.parametrize(
    ("algorithm", "allowed"),
    [
        ("F32_F32_F32", {"HIGHEST"}),
        ("BF16_BF16_F32_X3", {"HIGHEST"}),
        ("TF32_TF32_F32_X3", {"HIGHEST"}),
        ("F64_F64_F64", {"HIGHEST"}),
        (lax.DotAlgorithm("bfloat16", "bfloat16", "float32", 3, 3, 6), {"HIGHEST"}),
        (lax.DotAlgorithm("float32", "float32", "float32"), {"HIGHEST"}),
        ("TF32_TF32_F32", {"HIGH", "TF32"}),
        ("BF16_BF16_F32", {"DEFAULT", "TF32"}),
    ],
    ids=lambda value: "-".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_a_dot_algorithm_gets_what_it_asks_for(implementation, algorithm, allowed, as_if_built):
    op = functools.partial(jax_ops.conv, groups=2, implementation=implementation)
    found = precisions(functools.partial(op, precision=algorithm), X, KERNEL)
    assert found and found <= allowed
    if isinstance(algorithm, str):
        with jax.default_matmul_precision(algorithm):
            assert precisions(op, X, KERNEL) == found


@pytest.mark.parametrize("options", [{}, {"input_dilation": 2, "padding": 0}], ids=["op", "lax"])
def test_an_algorithm_of_float64(options, x64):
    layer = jax_ops.nnx.Conv(
        3, 1, 1, precision="F64_F64_F64", use_bias=False, **options, rngs=nnx.Rngs(0)
    )
    layer.kernel[...] = np.ones((1, 3, 1), "float32")
    y = layer(np.array([[[2**30, 1, -(2**30)]]], "float32"))
    assert (y.dtype, y.item()) == ("float32", 1)


def test_what_goes_to_lax_gets_the_algorithm_too():
    options = {"precision": "F32_F32_F32", "rngs": nnx.Rngs(0)}
    dilated = jax_ops.nnx.Conv(4, 2, 3, input_dilation=2, padding=1, **options)
    widened = jax_ops.nnx.ConvTranspose(
        4, 2, 3, dtype="bfloat16", preferred_element_type="float32", **options
    )
    assert precisions(lambda x: (dilated(x), widened(x)), X) == {"HIGHEST"}


@pytest.mark.parametrize("implementation", [None, "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("override", ["0", "1"])
def test_nvidias_override(implementation, dtype, override, monkeypatch, as_if_built):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    op = functools.partial(
        jax_ops.conv, groups=2, precision="default", implementation=implementation
    )
    calls = kernel_calls(op, X.astype(dtype), KERNEL.astype(dtype))
    assert ("narrow_conv" in calls) == ((dtype, override) != ("float32", "0"))
