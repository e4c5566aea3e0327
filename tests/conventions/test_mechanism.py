"""Programs that once defeated the mechanism that all ops share."""

import functools
import operator

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.core import checks
from tests import expect
from tests.cross_entropy import data
from tests.helpers import assert_close, kernel_calls, normal, with_gradients
from tests.hinge.data import trees
from tests.meshes import EXPLICIT, make_mesh, run


def mapped_losses(soft):
    logits, weights = normal(0, (2, 3, 4)), data.positive(1, (2, 3))
    return (
        (logits, data.positive(2, (2, 3, 4)))
        if soft
        else (logits, data.classes(2, (2, 3), 4), weights)
    )


@pytest.mark.parametrize("soft", [False, True], ids=["weights", "probabilities"])
def test_grad_of_vmap_of_a_mean_loss(route, soft):
    arrays, cotangent = mapped_losses(soft), np.float32([1, -2])
    op = jax.vmap(functools.partial(data.cross_entropy, implementation=route))
    each = [
        expect.cross_entropy(*example, cotangent=c)
        for c, *example in zip(cotangent, *arrays, strict=True)
    ]
    got = jax.jit(with_gradients(op))(cotangent, *arrays)
    assert_close([jax.tree.map(operator.itemgetter(i), got) for i in range(2)], each)


@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_grad_of_vmap_of_a_mean_loss_holds_the_backward_kernel(implementation, as_if_built):
    op = jax.vmap(functools.partial(data.cross_entropy, implementation=implementation))
    step = with_gradients(op), np.float32([1, -2]), *mapped_losses(False)
    assert kernel_calls(*step) == ["cross_entropy"] * 2


def gradient_on_a_grid(op, manual, specs, out_spec, cotangent, *arrays):
    """With a `shard_map` over one axis of an explicit mesh, and the other axis left sharded."""

    def only_manual(spec):
        return P(*(name if name == manual else None for name in spec))

    def step(cotangent, *arrays):
        mapped = jax.shard_map(
            op,
            in_specs=tuple(map(only_manual, specs)),
            out_specs=only_manual(out_spec),
            axis_names={manual},
        )
        return with_gradients(mapped)(cotangent, *arrays)

    return run(step, make_mesh(EXPLICIT, EXPLICIT), (out_spec, *specs), (cotangent, *arrays))[0]


@pytest.mark.parametrize("manual", ["data", "model"])
def test_cross_entropy_in_a_shard_map_over_rows_or_classes_alone(route, manual):
    arrays, cotangent = (normal(0, (4, 8)), data.classes(1, (4,), 8)), normal(2, (4,))
    op = functools.partial(
        jax_ops.cross_entropy,
        reduction="none",
        axis_name=None if manual == "data" else manual,
        implementation=route,
    )
    specs = P("data", "model"), P("data")
    got = gradient_on_a_grid(op, manual, specs, P("data"), cotangent, *arrays)
    assert_close(got, expect.cross_entropy(*arrays, cotangent=cotangent, reduction="none"))


@pytest.mark.parametrize("log", [False, True])
def test_softmax_in_a_shard_map_over_rows_alone(route, log):
    x, cotangent, spec = normal(0, (4, 8)), normal(1, (4, 8)), P("data", "model")
    op = functools.partial(jax_ops.log_softmax if log else jax_ops.softmax, implementation=route)
    got = gradient_on_a_grid(op, "data", [spec], spec, cotangent, x)
    assert_close(got, expect.softmax(x, log=log, cotangent=cotangent))


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("\n  --ON\n", True),
        ("--ON=TRUE", True),
        ("--ON=1", True),
        ("--ON='True'", True),
        ('--xla_dump_to="a b"\t--ON="true"', True),
        ("--ON --ON=0", False),
        ('--ON="False"', False),
        ('--xla_dump_to="a --ON b"', False),
        (r'--xla_dump_to="a\" --ON b"', False),
        (r"--xla_dump_to='a\' --ON", True),
        ("--xla_dump_to=a'b --ON", True),
        ("--xla_dump_to=a word --ON", False),
    ],
)
def test_xla_flags_are_read_as_xla_reads_them(flags, expected, in_a_file, monkeypatch, tmp_path):
    jax.devices()  # XLA reads the variable once, and must not see these.
    flags, file = flags.replace("ON", "xla_gpu_deterministic_ops"), tmp_path / "flags"
    file.write_text(flags)
    monkeypatch.setenv("XLA_FLAGS", str(file) if in_a_file else flags)
    assert checks.deterministic(None) == expected


MAP, BOXES = np.ones((1, 4, 4, 4), "float32"), np.float32([[[0, 0, 2, 2]]])
PYRAMID = functools.partial(jax_ops.multiscale_roi_align, [MAP], BOXES, 2, spatial_scales=[1])
LOSS = functools.partial(jax_ops.cross_entropy, MAP[0, 0], np.zeros(4, "int32"))


@pytest.mark.parametrize("value", [1e39, 1e300, 10**400], ids=["1e39", "1e300", "10**400"])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        (functools.partial(jax_ops.roi_align, MAP, BOXES, 2), "spatial_scale"),
        (functools.partial(jax_ops.ps_roi_align, MAP, BOXES, 2), "spatial_scale"),
        (lambda spatial_scales: PYRAMID(spatial_scales=[spatial_scales]), "spatial_scales"),
        (PYRAMID, "canonical_size"),
        (PYRAMID, "canonical_level"),
        (LOSS, "z_loss"),
        (LOSS, "softcap"),
        (functools.partial(jax_ops.softmax_with_loss, *LOSS.args), "scale"),
    ],
)
def test_a_number_too_large_for_the_arithmetic_is_named(op, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be finite and between"):
        op(**{name: value})


def test_the_largest_scale_keeps_the_largest_box_finite(implementation):
    boxes = np.float32([[[-1e15, -1e15, 1e15, 1e15], [0, 0, 1e15, 1]]])
    y = jax_ops.roi_align(MAP, boxes, 2, spatial_scale=1e20, implementation=implementation)
    assert np.isfinite(y).all()
    with pytest.raises(ValueError, match=r"^spatial_scale must"):
        jax_ops.roi_align(MAP, boxes, 2, spatial_scale=1e30)


IMAGE, KERNEL = np.ones((6, 6, 4), "float32"), np.ones((3, 3, 4, 4), "float32")
PLANES, TREES = IMAGE.T, trees(0, (2, 4), 2, 9)
WITHOUT_A_BATCH = {
    "conv": lambda: jax_ops.conv(IMAGE, KERNEL),
    "conv-1d": lambda: jax_ops.conv(IMAGE[0], KERNEL[0]),
    "conv-planar": lambda: jax_ops.conv(PLANES, KERNEL.T[:, :1], groups=4, channel_axis=1),
    "conv_transpose": lambda: jax_ops.conv_transpose(IMAGE, KERNEL),
    "im2col": lambda: jax_ops.im2col(IMAGE, (3, 3)),
    "im2col-stride": lambda: jax_ops.im2col(IMAGE, 3, stride=(2, 2)),
    "col2im": lambda: jax_ops.col2im(np.ones((4, 4, 36)), (6, 6), 3),
    "col2im-flat": lambda: jax_ops.col2im(np.ones((16, 36)), (6, 6), 3),
    "hinge_conv": lambda: jax_ops.hinge_conv(IMAGE, *TREES, (3, 3)),
    "hinge_conv-planar": lambda: jax_ops.hinge_conv(PLANES, *TREES, 3, channel_axis=1),
    "roi_align": lambda: jax_ops.roi_align(IMAGE, BOXES, 2),
    "roi_align-boxes": lambda: jax_ops.roi_align(MAP, BOXES[0], 2),
    "ps_roi_align": lambda: jax_ops.ps_roi_align(IMAGE, BOXES, 2),
    "multiscale": lambda: jax_ops.multiscale_roi_align([IMAGE], BOXES, 2, spatial_scales=[1]),
    "light_head": lambda: jax_ops.light_head_roi_align(IMAGE, BOXES, 2),
}


@pytest.mark.parametrize("call", WITHOUT_A_BATCH.values(), ids=WITHOUT_A_BATCH)
def test_a_missing_batch_axis_is_suggested(call):
    with pytest.raises(ValueError, match="lacks its batch axis"):
        call()
