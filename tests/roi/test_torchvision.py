"""Random cases against torchvision, where it is installed."""

import functools

import jax
import numpy as np
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, with_gradients

DRAWS = 10  # Of data, for each compiled program.


@pytest.fixture(autouse=True)
def reference_on_the_cpu(implementation):
    """Its loops would wait for a GPU that the workers share."""
    with jax.default_device("cpu" if implementation == "xla" else None):
        yield


def boxes_on(rng, count, height, width):
    ends = np.sort(rng.uniform(-0.2, 1.2, (count, 2, 2)), 1) * (width, height)
    return ends.reshape(count, 4)


def compare(torch, rng, step, theirs, maps, boxes):
    tensors = [torch.tensor(m, requires_grad=True) for m in maps]
    expected = theirs(tensors, torch.tensor(boxes))
    cotangent = rng.standard_normal(expected.shape)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(cotangent))
    y, (*got, _) = step(cotangent, *maps, boxes)
    assert_close(
        (y, got), expect.alike((expected.detach().numpy(), [g.numpy() for g in gradients]))
    )


@pytest.mark.parametrize("seed", range(30))
def test_align(implementation, seed, x64, torch, torchvision):
    rng = np.random.default_rng(seed)
    name, (height, width), bins = (
        ("roi_align", "ps_roi_align")[seed % 2],
        rng.integers(1, 40, 2),
        tuple(map(int, rng.integers(1, 10, 2))),
    )
    options = {
        "spatial_scale": 0.5 ** int(rng.integers(4)),
        "sampling_ratio": int(rng.choice([-1, -1, 1, 2, 3])),
    }
    channels = int(rng.integers(1, 4)) * bins[0] * bins[1]
    if name == "roi_align":
        options["aligned"], channels = bool(rng.integers(2)), int(rng.choice([3, 8, 40]))
    op = functools.partial(
        getattr(jax_ops, name),
        output_size=bins,
        channel_axis=1,
        implementation=implementation,
        **options,
    )
    step, theirs = jax.jit(with_gradients(op)), getattr(torchvision.ops, name)
    for _ in range(DRAWS):
        corners = boxes_on(rng, 12, height, width) / options["spatial_scale"]
        boxes = np.concatenate([rng.integers(3, size=(12, 1)), corners], 1)
        maps = [rng.standard_normal((3, channels, height, width))]
        compare(torch, rng, step, lambda m, b: theirs(m[0], b, bins, **options), maps, boxes)


def test_multiscale(implementation, x64, torch, torchvision):
    rng, scales = np.random.default_rng(0), (1 / 4, 1 / 8, 1 / 16, 1 / 32)
    pool = torchvision.ops.MultiScaleRoIAlign(list("abcd"), 7, 2)

    def ours(*arrays):
        options = {"sampling_ratio": 2, "channel_axis": 1, "implementation": implementation}
        return jax_ops.multiscale_roi_align(
            arrays[:4], arrays[4], 7, spatial_scales=scales, **options
        ).reshape(-1, 4, 7, 7)

    def theirs(maps, boxes):
        return pool(dict(zip("abcd", maps, strict=True)), list(boxes), [(640, 768)] * 2)

    step = jax.jit(with_gradients(ours))
    for _ in range(DRAWS):
        maps = [rng.standard_normal((2, 4, int(640 * s), int(768 * s))) for s in scales]
        compare(torch, rng, step, theirs, maps, boxes_on(rng, 120, 640, 768).reshape(2, 60, 4))
