"""One training step of each whole model, as it is written or with the library's ops."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_ops.nnx
from benchmarks.harness.workload import ACCELERATED, FLAX, OURS
from benchmarks.models import in_equinox, networks, relatives

SIDES = {FLAX: nnx, OURS: jax_ops.nnx, ACCELERATED: nnx}
RATE = 1e-4  # So small that rounding does not drive the two sides apart in a few steps.


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _with_dice(logits: jax.Array, labels: jax.Array) -> jax.Array:
    found, true = jax.nn.softmax(logits), jax.nn.one_hot(labels, logits.shape[-1])
    dice = 2 * jnp.sum(found * true, (1, 2, 3)) / jnp.sum(found + true, (1, 2, 3))
    return optax.softmax_cross_entropy(logits, true).mean() + 1 - dice.mean()


def _distance(samples: jax.Array, wanted: jax.Array) -> jax.Array:
    """Also in the place of discriminators, and of a detector's matching of boxes."""
    return jnp.abs(samples - wanted).mean()


@dataclasses.dataclass(frozen=True)
class Model:
    """
    Attributes:
      shape: That of a batch of inputs.
      target: The speed-up over Flax's layers to reach with the library's, in time on the device.
        None if it has no layer that the library stands in for.
      accelerated: The same for `accelerate`, if that is another.
      labelled: Whether the loss takes class labels, or else an array like the result.
      dtype: That of the inputs, and if it is float32 that of the layers. Integers are tokens.
      layers: Which of them are the library's on its side.
      trains: Whether a step is one of training, or else of inference with its loss.
    """

    description: str
    build: Callable[[ModuleType], nnx.Module]
    shape: tuple[int, ...]
    optimiser: optax.GradientTransformation
    target: float | None
    loss: Callable[[jax.Array, jax.Array], jax.Array] = _cross_entropy
    labelled: bool = True
    layers: str = "Convolutions, norms"
    accelerated: float | None = None
    dtype: str = "bfloat16"
    trains: bool = True

    @property
    def targets(self) -> dict[str, float]:
        """For each side but Flax's."""
        targets = {OURS: self.target, ACCELERATED: self.accelerated or self.target}
        return {side: target for side, target in targets.items() if target}


IMAGES = 64, 224, 224, 3
MAIN = {
    "model/unet3d": Model(
        "3-D U-Net, 2 x 96³",
        networks.unet3d,
        (2, 96, 96, 96, 1),
        optax.sgd(RATE, 0.99, nesterov=True),
        17,
        _with_dice,
    ),
    "model/hifigan": Model(
        "HiFi-GAN V1 generator, 16 x 32 frames",
        networks.hifigan,
        (16, 32, 80),
        optax.adamw(RATE, 0.8, 0.99),
        1.5,
        _distance,
        labelled=False,
        layers="Convolutions",
    ),
    "model/convnext-t": Model(
        "ConvNeXt-T, 64 x 224²",
        networks.convnext_t,
        IMAGES,
        optax.adamw(RATE),
        1.1,
        layers="Convolutions",
    ),
    "model/mobilenet-v2": Model(
        "MobileNet-V2, 64 x 224²",
        networks.mobilenet_v2,
        IMAGES,
        optax.rmsprop(RATE, eps=1.0, momentum=0.9),
        1.51,
        accelerated=2.0,
    ),
    "model/resnet50": Model(
        "ResNet-50, 64 x 224²",
        networks.resnet,
        IMAGES,
        optax.sgd(RATE, 0.9),
        1.23,
        accelerated=1.5,
    ),
    "model/yolov4": Model(
        "YOLOv4's backbone and pools, 16 x 608²",
        networks.yolov4,
        (16, 608, 608, 3),
        optax.sgd(RATE, 0.949),
        1.34,
        _distance,
        accelerated=1.75,
        labelled=False,
    ),
    "model/sd-vae": Model(
        "Stable Diffusion's decoder, 8 x 256²",
        networks.sd_vae,
        (8, 32, 32, 4),
        optax.adam(RATE / 100),  # At first Adam moves every weight by its whole rate.
        1.36,
        _distance,
        labelled=False,
        accelerated=1.55,
    ),
    "model/gpt2": Model(
        "GPT-2, 16 x 1024 tokens",
        networks.Gpt2,
        (16, 1024),
        optax.adamw(RATE),
        None,
        accelerated=1.2,
        dtype="int32",
    ),
    "model/equinox": Model(
        "ResNet-50 with group norm in Equinox, 64 x 224²",
        in_equinox.GroupNormResNet50,
        (64, 3, 224, 224),
        optax.sgd(RATE, 0.9),
        None,
        accelerated=1.0,
    ),
}


def _like(name: str, description: str, **changes: Any) -> Model:
    """It is timed under `accelerate` alone, which must not make it slower."""
    changes |= {"description": description, "target": None, "accelerated": 1.0}
    return dataclasses.replace(MAIN[f"model/{name}"], **changes)


def _variants(*names: str) -> dict[str, Model]:
    kinds: dict[str, Any] = {"float32": {"dtype": "float32"}, "inference": {"trains": False}}
    return {
        f"model/{name}-{kind}": _like(name, f"{MAIN[f'model/{name}'].description}, {kind}", **more)
        for kind, more in kinds.items()
        for name in names
    }


RELATIVES = {
    "model/resnet34": _like("resnet50", "ResNet-34, 64 x 224²", build=relatives.resnet34),
    "model/se-resnet50": _like("resnet50", "SE-ResNet-50, 64 x 224²", build=relatives.se_resnet50),
    "model/preact-resnet50": _like(
        "resnet50",
        "ResNet-50 with pre-activation, 192 x 160²",
        build=relatives.preactivated_resnet50,
        shape=(192, 160, 160, 3),
    ),
    "model/mobilenet-v2-1.4": _like(
        "mobilenet-v2",
        "MobileNet-V2 at width 1.4, 24 x 224²",
        build=functools.partial(networks.mobilenet_v2, width=1.4),
        shape=(24, 224, 224, 3),
    ),
    "model/efficientnet-b0": _like(
        "mobilenet-v2", "EfficientNet-B0, 64 x 224²", build=relatives.efficientnet_b0
    ),
    **_variants("mobilenet-v2", "resnet50", "yolov4", "sd-vae"),
    "model/gpt2-inference": _like("gpt2", "GPT-2, 16 x 1024 tokens, inference", trains=False),
}
MODELS = MAIN | RELATIVES


class Step:
    """A model's step, as a function of `(state, x, wanted)` that gives the next state and the loss.

    Its arrays come from NumPy, so that nothing but the step is compiled. The state is a flat list,
    since to take Flax's trees apart for each call would cost the host milliseconds.
    """

    def __init__(self, model: Model, side: str) -> None:
        self.model, self.side = model, side
        abstract = nnx.eval_shape(lambda: model.build(SIDES[side]))
        if model.dtype == "float32":
            abstract.set_attributes(dtype=jnp.float32, raise_if_not_found=False)
        if not model.trains:
            abstract.eval()
        parts: Any = nnx.split(abstract, nnx.Param, ...)
        self.graph, parameters, statistics = parts
        moments = jax.eval_shape(model.optimiser.init, parameters)
        self.state = parameters, statistics, moments
        self.x = jax.ShapeDtypeStruct(model.shape, model.dtype)
        self.result = jax.eval_shape(self._apply, parameters, statistics, self.x)[0]
        labels = jax.ShapeDtypeStruct(self.result.shape[:-1], "int32")
        self.wanted = labels if model.labelled else self.result

    def _apply(self, parameters: Any, statistics: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        network: Any = nnx.merge(self.graph, parameters, statistics, copy=True)
        return network(x).astype("float32"), nnx.state(network, nnx.Not(nnx.Param))

    def _step(self, state: list, x: jax.Array, wanted: jax.Array) -> tuple[list, jax.Array]:
        parameters, statistics, moments = jax.tree.unflatten(jax.tree.structure(self.state), state)

        def loss(parameters: Any) -> tuple[jax.Array, Any]:
            result, renewed = self._apply(parameters, statistics, x)
            return self.model.loss(result, wanted), renewed

        function = jax_ops.accelerate(loss) if self.side == ACCELERATED else loss
        if not self.model.trains:
            return state, function(parameters)[0]
        (value, renewed), gradients = jax.value_and_grad(function, has_aux=True)(parameters)
        updates, moments = self.model.optimiser.update(gradients, moments, parameters)
        return jax.tree.leaves((optax.apply_updates(parameters, updates), renewed, moments)), value

    def lower(self) -> jax.stages.Lowered:
        state = jax.tree.leaves(self.state)
        return jax.jit(self._step, donate_argnums=0).lower(state, self.x, self.wanted)

    def arguments(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """The same on all sides. Every layer has a share in the loss, and no bias is zero."""
        rng = np.random.default_rng(0)

        def normal(like: Any, scale: float = 1) -> np.ndarray:
            return (scale * rng.standard_normal(like.shape, "float32")).astype(like.dtype)

        def initial(path: tuple, like: Any) -> np.ndarray:
            name = jax.tree_util.keystr(path)
            if "'kernel'" in name:
                return normal(like, (like.shape[-1] / like.size) ** 0.5)
            if "'embedding'" in name or ("'weight'" in name and like.ndim > 1):
                return normal(like, (like.shape[0] / like.size) ** 0.5)
            small = "'bias'" in name or ("'mean'" in name and not self.model.trains)
            return normal(like, 0.1) if small else np.ones(like.shape, like.dtype)

        state = jax.tree.leaves(jax.tree.map_with_path(initial, self.state[:2]))
        state += [np.zeros(like.shape, like.dtype) for like in jax.tree.leaves(self.state[2])]
        if not self.model.labelled:
            return state, normal(self.x), normal(self.wanted, 0.1)

        def labels(like: Any) -> np.ndarray:
            return rng.integers(0, self.result.shape[-1], like.shape, "i4")

        return state, (labels if self.x.dtype == "int32" else normal)(self.x), labels(self.wanted)
