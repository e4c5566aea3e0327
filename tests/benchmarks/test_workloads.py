"""Each op's contenders agree, on tiny shapes."""

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.harness import results
from benchmarks.harness.run import Run
from benchmarks.ops import (
    activations,
    boxes,
    cross_entropy,
    hinge,
    im2col,
    linear_loss,
    loss_options,
    norm,
    resize,
    roi,
    softmax,
    tables,
)
from benchmarks.ops.conv import rows
from benchmarks.ops.conv.layer import Layer
from tests.benchmarks.rows import on_any_device


def light_head(mode):
    row = roi.Row(f"roi/{mode}", "light_head_roi_align", 2, 98, (15, 17), 9, -1, mode=mode)
    return roi._workload(row)


TINY = [
    hinge._workload(hinge.Row("hinge/conv", 2, 3, 4, (5, 6), 3, 2), -1),
    hinge._workload(hinge.Row("hinge/forest", 5, 3, 4, (), None, 2, "fern", (2,)), -1),
    softmax.workload(softmax.Row("softmax/rows", (3, 4), "float32")),
    cross_entropy._workload(softmax.Row("xent/planes", (2, 3, 4), "float32", axis=1)),
    linear_loss._workload(4, 8, 16),
    loss_options._behind_product((4, 16), 8),
    *(
        linear_loss._tied(f"linear/{loss}", loss, 4, 8, 16, 3.0)
        for loss in ("cross_entropy", "log_probs", "divergence")
    ),
    *(
        loss_options._workload(f"xent/{name}", kind, (4, 9))
        for name, kind in loss_options.KINDS.items()
    ),
    roi._workload(roi.Row("roi/sensitive", "ps_roi_align", 2, 98, (9, 8), 3, axis=1)),
    roi._workload(roi.Row("roi/bytes", "roi_align", 2, 3, (29, 28), 3, bins=10, dtype="uint8")),
    boxes._workload(boxes.Row("nms/classes", 2, 50, 30, 0.5, objects=5, classes=2)),
    light_head("max"),
    light_head("mean"),
    im2col._workload(im2col.Row("im2col/last", 2, 3, (5, 6), 3, 2, 1)),
    im2col._workload(im2col.Row("im2col/planar", 2, 3, (5, 6), 3, 2, 1, axis=1)),
    rows.workload("deconv/line", Layer.of(2, (5,), 3, 4, 4, 2, 1, transposed=True)),
    activations._activation("mish", (3, 5), "float32", None),
    resize.workload("resize/nearest", resize.Resize(2, (3, 4), 2, (6, 12), "nearest", "float32")),
    resize.workload(
        "resize/planar", resize.Resize(2, (3, 4), 2, (6, 12), "linear", "float32", True)
    ),
    resize.workload(
        "xent/resized", resize.Loss(2, (3, 4), 5, (6, 8), dtype="float32", extras=True)
    ),
    resize.upconv("upconv/vae", resize.Resize(2, (3, 4), 2, (6, 8), "nearest", "float32"), 1),
    norm.workload("norm/batch", norm.Norm(3, (4, 5), 6, None, "mish", True, "float32")),
    norm.workload("norm/group", norm.Norm(2, (5,), 6, 2, "silu", dtype="float32")),
    norm.workload("norm/instance", norm.Norm(2, (3, 4), 3, 3, "relie", dtype="float32")),
    norm.workload("norm/planar", norm.Norm(2, (5,), 6, 2, "relu", dtype="float32", planar=True)),
]
TINY = {workload.name: workload for workload in TINY}


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
def test_contenders_agree_and_are_reported(name, tmp_path):
    from benchmarks.report import pages, recorded

    workload = on_any_device(TINY[name])
    assert Run(tmp_path / "run.json", "abc").here([workload]) == {}
    row = results.Row.find(workload, results.read(tmp_path / "run.json"))
    assert row.peers
    assert list(row.contenders) == list(workload.contenders)
    in_bfloat16 = workload.composite or workload.name in ("xent/linear", "deconv/line")
    bound = 2e-2 if in_bfloat16 else 1e-5
    assert all(passes["both"]["error"] < bound for passes in row.contenders.values())
    page = pages.full({"roi": recorded.Table([row])})
    assert workload.name in page
    assert "commit abc" in page


@pytest.mark.parametrize("name", activations.PLAIN)
def test_plain_activations_match_also_at_kinks(name):
    """Many bfloat16 values lie exactly on a kink, where a wrong slope would fail the check."""
    x = np.arange(0.25, 7.25, 0.25, dtype="float32")
    x = np.concatenate([-x, x])  # No random value rounds to 0.
    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f)))(x)
        for f in (activations.PLAIN[name], lambda x: jax_ops.activation(x, name))
    )
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", norm.ACTIVATIONS)
def test_the_norms_peers_have_the_activation_of_that_name(name):
    x = np.linspace(-7, 7, 20, dtype="float32")
    got, expected = jax.jit(lambda x: (norm.ACTIVATIONS[name](x), jax_ops.activation(x, name)))(x)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_the_norms_floors():
    floors = [row.floor[1] for row in norm.workloads()]
    assert floors == pytest.approx([0.042, 0.272, 0.011, 0.313, 0.222, 0.069, 0.187], abs=1e-3)


def test_no_two_rows_share_a_name():
    names = [row.name for workloads in tables.TABLES.values() for row in workloads()]
    assert len(names) == len(set(names))
