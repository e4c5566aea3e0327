"""Classifies a photograph with a pretrained ResNet in plain Flax, with and without `accelerate`.

    python -m examples.pretrained

The weights come from Hugging Face. Nothing in the model knows of jax_ops.
"""

import argparse
import collections
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data, transform

import jax_ops
from jax_ops.diagnostics import explain

# The number of blocks in each stage, and whether they are bottlenecks.
MODELS = {
    "timm/resnet50.a1_in1k": ((3, 4, 6, 3), True),
    "timm/resnet18.a1_in1k": ((2, 2, 2, 2), False),
}
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")


class ResNet(nn.Module):
    """Its layers have the names that timm gives them."""

    stages: tuple[int, ...]
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normed(x: jax.Array, conv: str, norm: str, width: int, size: int, stride: int) -> Any:
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
            return nn.BatchNorm(use_running_average=True, name=norm)(x)

        x = nn.relu(normed(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                name, width = f"layer{stage + 1}.{block}", 64 << stage
                stride = 2 if stage and not block else 1
                layers = [(width, 3, stride), (width, 3, 1)]
                if self.bottleneck:
                    layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                y = x
                for n, layer in enumerate(layers, 1):
                    y = normed(
                        nn.relu(y) if n > 1 else y, f"{name}.conv{n}", f"{name}.bn{n}", *layer
                    )
                if x.shape != y.shape:
                    names = f"{name}.downsample.0", f"{name}.downsample.1"
                    x = normed(x, *names, y.shape[-1], 1, stride)
                x = nn.relu(y + x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def load(model: str) -> dict[str, Any]:
    """Torch's arrays as Linen's variables."""
    variables = {}
    for key, array in load_file(hf_hub_download(model, "model.safetensors")).items():
        layer, _, kind = key.rpartition(".")
        if kind.startswith("running_"):
            variables["batch_stats", layer, kind.removeprefix("running_")] = array
        elif array.ndim > 1:
            variables["params", layer, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif kind in ("weight", "bias"):
            variables["params", layer, "scale" if kind == "weight" else "bias"] = array
    return jax.device_put(traverse_util.unflatten_dict(variables))


def photograph() -> np.ndarray:
    """The middle of a picture of a cat."""
    square = transform.resize(data.chelsea()[:, 75:375], (224, 224))
    return (square.astype("float32") - MEAN) / DEVIATION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--batch", type=int, default=32, help="copies of the photograph")
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()

    apply, variables = ResNet(*MODELS[options.model]).apply, load(options.model)
    images = jnp.broadcast_to(photograph(), (options.batch, 224, 224, 3))
    found = collections.Counter(e.rule for e in explain(apply, variables, images) if e.call)
    print("Replaced:", ", ".join(f"{count} {rule}" for rule, count in found.items()))
    for name, function in ("plain", apply), ("accelerated", jax_ops.accelerate(apply)):
        compiled = jax.jit(function)
        classes = np.argsort(-np.asarray(compiled(variables, images))[0])[:5].tolist()
        start = time.perf_counter()
        jax.block_until_ready([compiled(variables, images) for _ in range(options.repeats)])
        ms = 1e3 * (time.perf_counter() - start) / options.repeats
        print(f"{name:<12} classes {classes}  {ms:.1f} ms")


if __name__ == "__main__":
    main()
