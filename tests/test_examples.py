"""The examples, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from skimage import io

from jax_ops.diagnostics import why_no_kernels

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *args):
    return subprocess.check_output(
        [sys.executable, "-m", f"examples.{name}", *args], text=True, cwd=EXAMPLES.parent
    )


@pytest.mark.long
def test_digits():
    output = run("digits")
    assert f"Implementation: {'xla' if why_no_kernels() else 'cuda'}" in output
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 96


def test_letter(tmp_path):
    sizes = "--epochs", "4", "--trees", "20", "--depth", "4"
    output = run("letter", *sizes, "--output", str(tmp_path / "errors.png"))
    forest, hinges = map(float, re.findall(r"test error ([\d.]+)%", output))
    assert forest < 7 and hinges < 40  # A guess is wrong 96% of the time.
    assert io.imread(tmp_path / "errors.png").shape[:2] == (400, 700)


@pytest.mark.slow
def test_language_model():
    output = run("language_model", "--steps", "30")
    curves = np.float32(re.findall(r"loss, step \d+ +(\S+) +(\S+)", output))
    np.testing.assert_allclose(curves[:, 1], curves[:, 0], rtol=5e-3)
    assert curves[-1, 1] < curves[0, 1] - 2
    theirs, ours = map(int, re.search(r"MB +(\d+) +(\d+)", output).groups())
    assert ours < theirs


@pytest.mark.slow
def test_post_training():
    output = run("post_training", "--steps", "60", "--batch", "8", "--vocabulary", "512")
    teacher, new, distilled = map(float, re.findall(r"held-out text: (\S+)", output))
    assert max(teacher, distilled) < new - 1
    rewards = np.float32(re.findall(r"reward (\S+)", output.replace("reward:", "")))
    assert rewards[-1] > rewards[0] + 0.05


@pytest.mark.slow
def test_decoder(tmp_path):
    output = run("decoder", "--steps", "200", "--output", str(tmp_path / "cat.png"))
    assert float(re.search(r"([\d.]+) dB", output)[1]) > 25
    assert io.imread(tmp_path / "cat.png").shape == (300, 896, 3)


@pytest.mark.long
def test_detector(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    sizes = "--steps", "17", "--batch", "2", "--scenes", "4"
    output = run("detector", *sizes, "--output", str(tmp_path / "found.png"))
    losses = np.float32(re.findall(r"loss (\S+) .* ms a step", output))
    assert len(losses) == 9 and np.isfinite(losses).all() and losses[-1] < losses[0] - 1
    assert 0 <= float(re.search(r"Test mAP at IoU 0.5: ([\d.]+),", output)[1]) <= 1
    assert io.imread(tmp_path / "found.png").shape[:2] == (900, 1200)


@pytest.mark.slow
def test_two_processes_train_as_one_does(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    one, two = (
        np.float32(re.findall(r"loss (\S+)", run("distributed", "--steps", "30", "--processes", n)))
        for n in "12"
    )
    np.testing.assert_allclose(two, one, rtol=1e-3)
    assert len(one) == 3 and one[-1] < one[0]


@pytest.mark.slow
def test_pretrained():
    hub, model = pytest.importorskip("huggingface_hub"), "timm/resnet18.a1_in1k"
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached")
    output = run("pretrained", "--model", model, "--batch", "1", "--repeats", "1")
    plain, accelerated = re.findall(r"classes \[(.*)\]", output)
    assert plain == accelerated
    assert 281 <= int(plain.split(",")[0]) <= 285  # ImageNet's house cats.
    assert "Replaced: 20 conv, 20 norm, 1 pool" in output
