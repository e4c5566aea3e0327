"""The GPU's forms of a convolution. Without a GPU, references stand in for the patch kernels."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax import lax

import jax_ops
from jax_ops._src.conv import chunks, cuda, forms, reference, rule
from jax_ops._src.conv.options import Options
from jax_ops._src.conv.passes import Operands, Pass
from jax_ops._src.core.windows import Window
from jax_ops._src.im2col.options import Patches
from tests import expect
from tests.helpers import (
    assert_close,
    assert_equal,
    kernel_calls,
    lowered_text,
    measure,
    normal,
    with_gradients,
)


def check_passes(names, image, size, stride, padding, dilation=1, groups=1):
    window = Window.over(image, size, stride, padding, dilation)
    arrays = Operands(
        normal(0, (3, *image, 2 * groups)),
        normal(1, (*window.size, 2, 3 * groups)),
        normal(2, (3, *window.output(image), 3 * groups)),
    )
    problems = [Pass(arrays, place, window, groups, lax.Precision.HIGHEST) for place in range(3)]
    options = {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
    y, gradients = expect.convolution(
        "conv", *arrays[:2], cotangent=arrays.features, groups=groups, **options
    )
    pairs = [(p, name) for p in problems for name in names or forms.applicable(p)]

    def run(arrays):
        return [forms.FORMS[name](dataclasses.replace(p, arrays=arrays)) for p, name in pairs]

    assert_close(jax.jit(run)(arrays), [(*gradients, y)[p.wanted] for p, _ in pairs])


@pytest.mark.parametrize(
    "geometry",
    [
        ((8, 6), 4, 2, 1),
        ((12,), 7, 3, ((5, 0),)),
        ((16,), 3, 4, ((0, 6),)),
        ((7, 9), (5, 2), (2, 3), ((3, 1), (0, 0))),
        ((4, 5, 4), 2, 2, 0),
        ((3, 5, 6), 3, (1, 2, 3), (1, 1, 0)),
        ((7, 6), 2, 2, 1, 2, 2),
        ((3, 2), 1, 1, 0),
        ((17,), 3, 1, ((4, 1),), 3),
        ((9, 8), 3, 1, 3, (3, 2), 2),
        ((5, 6, 4), 3, 1, ((2, 0), 1, 0), (1, 2, 1)),
        ((5, 6, 4), 3, (2, 1, 2), 1),
        ((5, 6, 4), (3, 1, 1), (2, 1, 1), (1, 0, 0), 1, 2),
    ],
    ids=str,
)
def test_every_form_gives_the_same(patch_ops, geometry):
    check_passes(None, *geometry)


@pytest.mark.parametrize("limit", [5000, 600, 1])
@pytest.mark.parametrize(
    "geometry", [((7, 6), 3, 2, 1, (1, 2), 2), ((9, 8), 2, (2, 3), 1)], ids=str
)
def test_chunks(patch_ops, monkeypatch, limit, geometry):
    monkeypatch.setattr(chunks, "COLUMN_BYTES", limit)
    check_passes(["columns"], *geometry)


@pytest.mark.parametrize("shape", [(4096, 64, 64, 64), (1, 256, 256, 256, 16), (1, 2, 2**24, 16)])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_columns_stay_within_their_bound(name, shape, as_if_built):
    x = jax.ShapeDtypeStruct(shape, "float32")
    kernel = jax.ShapeDtypeStruct(((3,) * (len(shape) - 2)) + shape[-1:] * 2, "float32")
    op = functools.partial(getattr(jax_ops, name), padding=1, implementation="cuda")
    lines = lowered_text(with_gradients(op), x, x, kernel).splitlines()
    calls = [
        line.rpartition(" : ")[2] for line in lines if re.search("@jax_ops_(im2col|col2im)", line)
    ]
    tensors = [part.partition("xf32")[0] for call in calls for part in call.split("tensor<")[1:]]
    largest = max(np.prod([int(n) for n in tensor.split("x")]) for tensor in tensors)
    assert chunks.COLUMN_BYTES / 4 < 4 * largest <= chunks.COLUMN_BYTES


@pytest.mark.parametrize(("size", "channels", "cut"), [(2, 64, False), (4, 16, True)])
def test_columns_count_as_float32_only_if_they_are_summed(size, channels, cut, as_if_built):
    x = jax.ShapeDtypeStruct((2, 512, 512, 32), "bfloat16")  # Its columns hold 2**27 values.
    kernel = jax.ShapeDtypeStruct((size, size, channels, 32), "bfloat16")
    options = {"stride": 2, "dilation": 1 + cut}  # With both it cannot take the narrow kernels.
    op = functools.partial(jax_ops.conv_transpose, **options, implementation="cuda")
    assert ("stablehlo.while" in lowered_text(op, x, kernel)) == cut


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("lengths", [(3, 1), (1, 3)])
def test_the_vmap_axis_becomes_groups_of_the_convolution(patch_ops, transposed, last, lengths):
    patches = Patches(Window.over((5, 4), 2, 2, 1, 1), (5, 4), last)
    options = Options(patches, 2, lax.Precision.HIGHEST, transposed, own_kernels=True)
    shapes = [patches.shape(2, (5, 4), 4), patches.shape(2, patches.positions, 6)]
    x_shape, y_shape = shapes[:: -1 if transposed else 1]
    x, cotangent = normal(0, (lengths[0], *x_shape)), normal(1, (3, *y_shape))
    kernel = normal(2, (lengths[1], *((2, 2, 2, 6) if last else (6, 2, 2, 2))))

    def mapped(*arrays):
        arrays = (jax.numpy.broadcast_to(a, (3, *a.shape[1:])) for a in arrays)
        return jax.vmap(functools.partial(reference.convolve, options))(*arrays)[0]

    def both(x, kernel):
        y = cuda.forward(options, (3,), x, kernel)
        return y, cuda.backward(options, lengths, x, kernel, cotangent)

    assert_close(
        jax.jit(both)(x, kernel), measure(jax.jit(with_gradients(mapped)), cotangent, x, kernel)
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("last", [True, False])
def test_cudnn_gets_its_arrays_and_a_bias_as_it_would_from_flax(transposed, last):
    """XLA then has it add the bias and a residual, with no pass of their own."""
    patches = Patches(Window.over((5, 4), 2, 2, 1, 1), (5, 4), last)
    options = Options(patches, 1, None, transposed, False, True, "bfloat16")
    shapes = [patches.shape(2, (5, 4), 4), patches.shape(2, patches.positions, 4)]
    x_shape, y_shape = shapes[:: -1 if transposed else 1]
    shapes = y_shape, x_shape, (2, 2, 4, 4) if last else (4, 4, 2, 2), (4,)
    # Small integers have exact sums, whether or not cuDNN rounds before it adds the bias.
    *arrays, bias = (normal(i, (1, *shape), "bfloat16").round() for i, shape in enumerate(shapes))
    cotangent, *operands = *arrays, bias.astype("float32")

    def both(cotangent, *operands):
        y = cuda.forward(options, (1,), *operands)[0]
        return y, cuda.backward(options, (1, 1, 1), *operands, cotangent)

    mapped = jax.vmap(lambda *arrays: reference.convolve(options, *arrays)[0])
    assert_equal(*(jax.jit(f)(cotangent, *operands) for f in (both, with_gradients(mapped))))
    steps = jax.make_jaxpr(lambda *a: cuda.forward(options, (1,), *a))(*operands).eqns
    assert [s.outvars[0].aval.dtype for s in steps if s.primitive.name == "add"] == ["bfloat16"]


@pytest.mark.parametrize(
    ("image", "size", "outputs", "options", "expected"),
    [
        ((1, 32, 32, 3), 4, 64, {"stride": 2}, "direct direct direct"),
        ((2**21, 32, 32, 3), 3, 64, {}, "columns columns columns"),
        ((128, 32, 32, 128), 4, 256, {"stride": 2}, "direct direct direct"),
        ((1, 8, 8, 16), 3, 16, {"groups": 16}, "depthwise depthwise depthwise"),
        ((1, 8, 8, 16), 3, 32, {"groups": 16}, "narrow narrow narrow"),
        ((128, 128, 128, 3), 4, 64, {"stride": 2}, "narrow narrow narrow"),
        ((64, 28, 28, 256), 3, 256, {"groups": 32}, "narrow narrow narrow"),
        ((64, 28, 28, 256), 3, 256, {"groups": 2}, "direct direct direct"),
        ((8, 512, 512, 21), 16, 21, {"stride": 8}, "folded blocks blocks"),
        ((128, 224, 224, 3), 16, 64, {"stride": 16}, "columns columns columns"),
        ((128, 56, 56, 96), 1, 24, {}, "direct direct direct"),
        ((128, 56, 56, 54), 1, 24, {}, "columns narrow columns"),
        ((4, 65, 65, 1024), 3, 256, {"dilation": 12}, "direct interleaved direct"),
        ((4, 9, 9, 1024), 3, 256, {"dilation": 36}, "direct direct direct"),
        ((2, 96, 96, 96, 32), 3, 64, {}, "narrow narrow narrow"),
        ((2, 24, 24, 24, 128), 3, 128, {}, "flat flat flat"),
        ((2, 48, 48, 48, 64), 3, 128, {"stride": 2}, "direct flat flat"),
    ],
)
def test_the_rule(image, size, outputs, options, expected):
    stride, dilation, groups = (options.get(name, 1) for name in ("stride", "dilation", "groups"))
    window = Window.over(image[1:-1], size, stride, "SAME", dilation)
    features = (image[0], *window.output(image[1:-1]), outputs)
    shapes = image, (*window.size, image[-1] // groups, outputs), features
    arrays = Operands(*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))
    chosen = [rule.choose(Pass(arrays, place, window, groups, None)) for place in range(3)]
    assert chosen == expected.split()


@pytest.mark.parametrize(
    ("batch", "channels", "stride", "bias", "passes"),
    [
        (16, 32, 1, False, 2),
        (16, 32, 1, True, 1),
        (16, 32, 2, False, 1),
        (16, 64, 1, False, 0),
        (1, 32, 1, False, 0),
    ],
)
def test_which_layers_take_the_resident_kernels(
    batch, channels, stride, bias, passes, as_if_on_hopper
):
    image = batch, 99 * stride, 99 * stride, channels
    shapes = (batch, 99, 99, 64), image, (3, 3, channels, 64), (64,)
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes[: 3 + bias]]
    step = with_gradients(functools.partial(jax_ops.conv, stride=stride, padding=1))
    wanted = ["normed_conv_backward", "normed_conv_forward"][:passes]
    assert [name for name in kernel_calls(step, *arrays) if name.startswith("normed")] == wanted
