"""The whole models."""

from concurrent.futures import ThreadPoolExecutor

import jax
import optax
import pytest
from flax import nnx

from benchmarks.harness import device, results, workers
from benchmarks.harness.workload import ACCELERATED, FLAX, OURS
from benchmarks.models import networks, training
from benchmarks.models import run as models
from benchmarks.models.results import Sides

PARAMETERS = {
    "model/hifigan": 13_936_130,
    "model/convnext-t": 28_589_128,
    "model/mobilenet-v2": 3_504_872,
    "model/resnet50": 25_557_032,
    "model/gpt2": 124_439_808,
    "model/equinox": 25_557_032,
    "model/sd-vae": 49_490_179 - 1_051_648,  # Less the attention layer.
    "model/resnet34": 21_797_672,
    "model/se-resnet50": 28_088_024,
    "model/mobilenet-v2-1.4": 6_108_776,
    "model/efficientnet-b0": 5_288_548,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_model_has_its_published_size(name):
    parameters = training.Step(training.MODELS[name], FLAX).state[0]
    assert sum(array.size for array in jax.tree.leaves(parameters)) == PARAMETERS[name]


@pytest.mark.costly(count=1)
@pytest.mark.parametrize("name", ["model/unet3d", "model/yolov4", "model/sd-vae"])
def test_both_sides_have_the_same_state_in_the_same_order(name):
    """Or they would start from different random parameters."""
    flax, ours = (training.Step(training.MODELS[name], side) for side in (FLAX, OURS))
    assert jax.tree.leaves(flax.state) == jax.tree.leaves(ours.state)
    assert flax.result == ours.result


def test_all_sides_of_a_model_learn_alike(monkeypatch, tmp_path, capsys):
    def build(layers):
        parts = networks.Parts(layers, 1)
        block = networks.NormedResidual(parts.normed("relu", 4, 4, 1))
        group = parts.norm("GroupNorm", 4, "silu", num_groups=2)
        return nnx.Sequential(
            parts.normed("mish", 2, 4, 3),
            block,
            group,
            networks.WeightNorm(parts.upsample(4, 4, 2)),
        )

    kernels = [device.Kernel("fusion", 0, device.CALLS * 1e3)]
    monkeypatch.setattr(device, "trace", lambda calls, _: dict.fromkeys(calls, kernels))
    monkeypatch.setattr(workers, "process", lambda *_, frugal: ThreadPoolExecutor(1))
    monkeypatch.setattr(models, "QUEUE_SECONDS", 1e-4)
    model = training.Model("Tiny", build, (2, 5, 2), optax.sgd(0.1), 1)
    monkeypatch.setitem(training.MODELS, "tiny", model)
    for side in training.SIDES:  # One at a time, since a process holds one side.
        assert models.time_models(tmp_path / "run.json", [("tiny", side)], "abc", 1) == {}
    sides = Sides.find("tiny", "Tiny", results.read(tmp_path / "run.json"))
    assert sides.agree
    assert Sides.find("tiny", "Tiny", results.read(tmp_path / "run.json"), ACCELERATED).agree
    assert sides.ours["losses"][-1] < sides.ours["losses"][0]
    assert sides.ours["device_ms"] == 0.001
    assert "fusion" in capsys.readouterr().out
