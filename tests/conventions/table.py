"""The ops that the conventions suite covers. A new op needs one entry here."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from tests import oracles
from tests.boxes.data import detections, ranked
from tests.causal_conv import data as sequences
from tests.cross_entropy import data
from tests.helpers import measure, normal
from tests.hinge.data import mixed_forest, trees
from tests.norm import data as norms
from tests.oracles import activations, hinge, roi
from tests.resized_loss.data import resized_cross_entropy
from tests.roi.data import corners, fractions


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    op: Callable  # (*arrays, implementation) -> one array
    make: Callable  # (seed, batch, dtype) -> arrays
    oracle: Callable  # (*arrays, cotangent) -> result, gradients of the floating arrays
    names: tuple[str, ...]  # of the arrays
    batched: tuple[bool, ...]  # which arrays have the batch as their first axis
    kernels: tuple[str, ...]  # of both passes, the forward one first
    takes_deterministic: bool = False
    constant: tuple[int, ...] = ()  # Floating arrays whose gradient is defined as 0.
    loss: bool = False  # The result is at least float32.
    kept: int = 4  # The numbers for each row that a loss may keep for the backward pass.
    statistics: int = 0  # The numbers that a norm may keep, for a batch of 64.
    reduced: bool = False  # The result has no batch axis.
    forward_mode: bool = False  # "cuda" has first derivatives in forward mode too.
    rounds_products: bool = False  # In a half type, it rounds values in between.
    linear: bool = False  # "cuda" has every derivative, and keeps nothing for the backward pass.
    picks: bool = False  # By default it takes XLA's own code where that is faster.

    def arrays(self, seed=0, batch=4, dtype="float32"):
        return self.make(seed, batch, dtype)

    def types(self, batch):
        pairs = zip(self.arrays(), self.batched, strict=True)
        return [
            jax.ShapeDtypeStruct((batch, *a.shape[1:]) if b else a.shape, a.dtype) for a, b in pairs
        ]

    def using(self, implementation, **options):
        return lambda *arrays: self.op(*arrays, implementation=implementation, **options)

    def cotangent(self, arrays, seed=99):
        result = jax.eval_shape(self.using("xla"), *arrays)
        return normal(seed, result.shape, result.dtype)

    def expected(self, cotangent, *arrays):
        return measure(lambda c, *a: self.oracle(*a, cotangent=c), cotangent, *arrays)


def _hinge(name, op, oracle, shape, count, features, extra, **options):
    def make(seed, batch, dtype):
        parameters = trees(seed, count, 3, features, kind=options["kind"], extra=extra, dtype=dtype)
        return normal(seed + 1000, (batch, *shape), dtype), *parameters

    return Entry(
        name=name,
        op=functools.partial(op, **options),
        make=make,
        oracle=functools.partial(oracle, **options),
        names=("x", "thresholds", "ordinals", "weights"),
        batched=(True, False, False, False),
        kernels=("hinge_forward", "hinge_backward"),
        takes_deterministic=True,
    )


def _mixed_forest_arrays(seed, batch, dtype):
    parameters = trees(seed, (4,), 2, 6, extra=(2,), dtype=dtype)
    return normal(seed + 1000, (batch, 6), dtype), *parameters, normal(seed + 1, (4, 2), dtype)


def _softmax(name, shape, axis):
    return Entry(
        name=name,
        op=functools.partial(getattr(jax_ops, name), axis=axis),
        make=lambda seed, batch, dtype: (normal(seed, (batch, *shape), dtype),),
        oracle=functools.partial(oracles.softmax.softmax, axis=axis, log=name == "log_softmax"),
        names=("x",),
        batched=(True,),
        kernels=("softmax_forward", "softmax_backward"),
        rounds_products=name == "softmax",  # Its backward pass reads its result.
    )


def _cross_entropy(reduction):
    reduced = reduction != "none"

    def make(seed, batch, dtype):
        logits, labels = normal(seed, (batch, 2, 6), dtype), data.classes(seed, (batch, 2), 6)
        weights = data.positive(seed, (batch, 2), dtype), data.positive(seed, (6,), dtype)
        return logits, labels, *(() if reduced else weights)

    return Entry(
        name=f"cross_entropy_{reduction}",
        op=functools.partial(data.cross_entropy, reduction=reduction, z_loss=0.1),
        make=make,
        oracle=functools.partial(
            oracles.cross_entropy.cross_entropy, reduction=reduction, z_loss=0.1
        ),
        names=("logits", "labels", "weights", "class_weights")[: 2 if reduced else 4],
        batched=(True, True, True, False)[: 2 if reduced else 4],
        kernels=("cross_entropy",) * (1 if reduced else 2),
        loss=True,
        reduced=reduced,
        forward_mode=reduced,
    )


def _resized_cross_entropy(reduction):
    def make(seed, batch, dtype):
        logits, labels = normal(seed, (batch, 2, 2, 3), dtype), data.classes(seed, (batch, 3, 4), 3)
        weights = data.positive(seed, labels.shape, dtype), data.positive(seed, (3,), dtype)
        return logits, labels, *(weights if reduction == "none" else ())

    plain = _cross_entropy(reduction)
    return dataclasses.replace(
        plain,
        name=f"resized_{plain.name}",
        op=functools.partial(resized_cross_entropy, reduction=reduction),
        make=make,
        oracle=functools.partial(oracles.resize.resized_cross_entropy, reduction=reduction),
        kernels=tuple(f"resized_{kernel}" for kernel in plain.kernels),
    )


def _linear_arrays(seed, batch, dtype, picks=()):
    hidden, labels = normal(seed, (batch, 2, 4), dtype), data.classes(seed, (batch, 2, *picks), 6)
    return hidden, normal(seed + 1, (4, 6), dtype), labels, normal(seed + 2, (6,), dtype)


def _roi(name, boxes, names, **options):
    def make(seed, batch, dtype):
        return normal(seed, (batch, 4, 5, 4), dtype), boxes(seed, (batch, 2)).astype(
            jnp.dtype(dtype)
        )

    return Entry(
        name=name,
        op=functools.partial(getattr(jax_ops, name), output_size=(1, 2), **options),
        make=make,
        oracle=functools.partial(getattr(roi, name), **options),
        names=("features", names),
        batched=(True, True),
        kernels=("roi_forward", "roi_backward"),
        takes_deterministic=True,
        constant=(1,),
    )


def _pyramid(boxes):
    """One array is both of its maps."""
    options = {"spatial_scales": (1, 0.5), "canonical_size": 0.18}

    def op(features, *args, **more):
        return jax_ops.multiscale_roi_align([features] * 2, *args, (1, 2), **options, **more)

    def oracle(features, *args, **more):
        y, (fine, coarse, zeros) = roi.align([features] * 2, *args, **options, **more)
        return y, (fine + coarse, zeros)

    changes = {"name": "multiscale_roi_align", "names": ("pyramid", "boxes")}
    changes["rounds_products"] = True  # JAX adds the two maps' rounded gradients.
    return dataclasses.replace(_roi("roi_align", boxes, "boxes"), op=op, oracle=oracle, **changes)


_BOXES = functools.partial(corners, height=4, width=5, beyond=0.1)
_WINDOW = {"stride": (1, 2), "padding": ((1, 0), (1, 1)), "dilation": (1, 1)}


def _im2col(name, shape, **options):
    return Entry(
        name=name,
        op=functools.partial(getattr(jax_ops, name), kernel_size=(2, 3), **_WINDOW, **options),
        make=lambda seed, batch, dtype: (normal(seed, (batch, *shape), dtype),),
        oracle=functools.partial(getattr(oracles.im2col, name), size=(2, 3), **_WINDOW),
        names=("x" if name == "im2col" else "cols",),
        batched=(True,),
        kernels=("im2col", "col2im")[:: 1 if name == "im2col" else -1],
        linear=True,
    )


def _pool(name, **options):
    window = {"stride": (1, 2), "padding": ((1, 0), (1, 1)), "ceil_mode": True, **options}
    return Entry(
        name=name,
        op=functools.partial(getattr(jax_ops, name), kernel_size=(2, 3), **window),
        make=lambda seed, batch, dtype: (normal(seed, (batch, 3, 4, 2), dtype),),
        oracle=functools.partial(getattr(oracles.pool, name), size=(2, 3), **window),
        names=("x",),
        batched=(True,),
        kernels=(f"{name}_forward", f"{name}_backward"),
        linear=name == "avg_pool",
    )


def _activation(op, oracle, shapes, names, kernel="activation", **options):
    def make(seed, batch, dtype):
        sizes = (batch, *shapes[0]), *shapes[1:]
        return tuple(normal(3 * seed + i, shape, dtype) for i, shape in enumerate(sizes))

    return Entry(
        name=op,
        op=functools.partial(getattr(jax_ops, op), **options),
        make=make,
        oracle=functools.partial(oracle, **options),
        names=names,
        batched=(True, False, False)[: len(shapes)],
        kernels=(kernel,) * 2,
        picks=op != "normalize_channels_softmax",
    )


def _norm(name, count, **options):
    """With a small epsilon, so few values would have gradients that nearly cancel."""
    return Entry(
        name=name,
        op=functools.partial(norms.norm, **options),
        make=lambda seed, batch, dtype: norms.arrays(seed, (batch, 2, 4), dtype, -1, count, dtype),
        oracle=functools.partial(norms.oracle, **options),
        names=("x", "scale", "bias", "residual")[:count],
        batched=(True, False, False, True)[:count],
        kernels=("norm_forward", "norm_backward"),
        statistics=2 * 64 * 2,
        picks=name == "group_norm",
    )


def _shifted(norm):
    """A group norm with a shift for each example. It keeps a mean for each of those values."""

    def make(seed, batch, dtype):
        *arrays, fourth = norms.arrays(seed, (batch, 2, 4), dtype, -1, 4, dtype)
        return *arrays, fourth[:, 0]

    return dataclasses.replace(
        norm,
        name="shifted_group_norm",
        op=norms.shifted(norm.op),
        make=make,
        oracle=norms.shifted(norm.oracle),
        names=(*norm.names, "shift"),
        batched=(*norm.batched, True),
        statistics=norm.statistics + 64 * 4,
    )


GROUP_NORM = _norm("group_norm", 3, groups=2, activation="swish", epsilon=0.5)


def _convolution(name, kernel, kernels):
    def make(seed, batch, dtype):
        shapes = (batch, 2, 4, 4), kernel, (2,)
        return tuple(normal(3 * seed + i, shape, dtype) for i, shape in enumerate(shapes))

    return Entry(
        name=name,
        op=functools.partial(getattr(jax_ops, name), **_WINDOW),
        make=make,
        oracle=functools.partial(getattr(oracles.conv, name), groups=1, **_WINDOW),
        names=("x", "kernel", "bias"),
        batched=(True, False, False),
        kernels=kernels,
        rounds_products=True,
        picks=True,
    )


TABLE = [
    _hinge(
        "hinge_conv",
        functools.partial(jax_ops.hinge_conv, kernel_size=(2, 3)),
        functools.partial(hinge.conv, size=(2, 3)),
        shape=(4, 5, 2),
        count=(4, 2),
        features=6,
        extra=(),
        kind="tree",
        **_WINDOW,
    ),
    _hinge(
        "hinge_forest",
        jax_ops.hinge_forest,
        hinge.forest,
        shape=(6,),
        count=(4,),
        features=6,
        extra=(2,),
        kind="fern",
    ),
    Entry(
        name="hinge_forest_mix",
        op=mixed_forest,
        make=_mixed_forest_arrays,
        oracle=hinge.mixed_forest,
        names=("x", "thresholds", "ordinals", "weights", "mix"),
        batched=(True, False, False, False, False),
        kernels=("hinge_mix_forward", "hinge_mix_backward"),
        takes_deterministic=True,
    ),
    _softmax("softmax", (10,), -1),
    _softmax("log_softmax", (5, 2), 1),
    _cross_entropy("none"),
    _cross_entropy("mean"),
    Entry(
        name="linear_cross_entropy",
        op=functools.partial(data.linear_cross_entropy, chunk_size=4),
        make=_linear_arrays,
        oracle=oracles.linear_loss.linear_cross_entropy,
        names=("hidden", "kernel", "labels", "bias"),
        batched=(True, False, True, False),
        kernels=("cross_entropy",),
        loss=True,
        reduced=True,
        forward_mode=True,
        rounds_products=True,
    ),
    Entry(
        name="log_probs",
        op=functools.partial(data.log_probs, temperature=0.7),
        make=lambda seed, batch, dtype: (
            normal(seed, (batch, 6), dtype),
            data.classes(seed, (batch, 2), 6),
        ),
        oracle=functools.partial(oracles.log_probs.log_probs, temperature=0.7),
        names=("logits", "indices"),
        batched=(True, True),
        kernels=("log_probs",) * 2,
        loss=True,
    ),
    Entry(
        name="divergence",
        op=data.divergence,
        make=lambda seed, batch, dtype: tuple(
            normal(2 * seed + i, (batch, 6), dtype) for i in (0, 1)
        ),
        oracle=oracles.divergence.divergence,
        names=("logits", "teacher_logits"),
        batched=(True, True),
        kernels=("divergence",),
        constant=(1,),
        loss=True,
        reduced=True,
        forward_mode=True,
    ),
    Entry(
        name="linear_log_probs",
        op=functools.partial(data.linear_log_probs, chunk_size=3, chunk_axis="classes"),
        make=functools.partial(_linear_arrays, picks=(1,)),
        oracle=oracles.linear_loss.linear_log_probs,
        names=("hidden", "kernel", "indices", "bias"),
        batched=(True, False, True, False),
        kernels=("log_probs",) * 2,
        loss=True,
        kept=5 * 3,  # The results of two chunks, and of both together.
        rounds_products=True,
    ),
    Entry(
        name="resize",
        op=functools.partial(jax_ops.resize, size=(5, 2)),
        make=lambda seed, batch, dtype: (normal(seed, (batch, 3, 4, 2), dtype),),
        oracle=oracles.resize.resize,
        names=("x",),
        batched=(True,),
        kernels=("resize",) * 2,
        linear=True,
    ),
    _resized_cross_entropy("none"),
    _resized_cross_entropy("mean"),
    _roi("roi_align", _BOXES, "boxes"),
    _roi("ps_roi_align", _BOXES, "boxes"),
    _pyramid(_BOXES),
    _roi("light_head_roi_align", fractions, "rois"),
    Entry(
        name="nms",
        op=functools.partial(ranked, max_output=3),
        make=lambda seed, batch, dtype: detections(seed, (batch, 6), 2, dtype, classes=2),
        oracle=functools.partial(oracles.boxes.ranked, max_output=3),
        names=("boxes", "scores", "classes"),
        batched=(True, True, True),
        kernels=("nms",),
        constant=(1,),
    ),
    _im2col("im2col", (3, 4, 2)),
    _im2col("col2im", (3, 2, 12), output_size=(3, 4)),
    _convolution("conv", (2, 3, 4, 2), ("im2col", "col2im", "im2col", *["mend_conv"] * 2)),
    _convolution(
        "conv_transpose", (2, 3, 2, 4), ("col2im", "im2col", "im2col", *["mend_conv"] * 2)
    ),
    _pool("max_pool", dilation=(2, 1)),
    _pool("avg_pool", count_include_pad=False),
    Entry(
        name="causal_conv",
        op=functools.partial(sequences.causal_conv, activation="swish"),
        make=functools.partial(sequences.arrays, steps=4, channels=2),
        oracle=functools.partial(oracles.causal_conv.causal_conv, activation="swish"),
        names=("x", "kernel", "bias", "segment_ids", "state"),
        batched=(True, False, False, True, True),
        kernels=("causal_conv_forward", "causal_conv_backward"),
    ),
    _norm("batch_norm", 4, activation="leaky", epsilon=0.5),
    GROUP_NORM,
    _shifted(GROUP_NORM),
    _activation("activation", activations.activation, [(6,)], ("x",), name="mish"),
    _activation("gated_activation", activations.gated, [(3, 4)], ("x",), name="swish"),
    _activation(
        "scale_bias_activation",
        activations.scale_bias,
        [(3, 2), (2,), (2,)],
        ("x", "scale", "bias"),
        "scale_bias_activation",
        name="logistic",
    ),
    _activation(
        "normalize_channels_softmax",
        functools.partial(activations.normalize, softmax=True),
        [(3, 2)],
        ("x",),
        "normalize_channels",
        channel_axis=1,
    ),
]


def ops_where(condition):
    entries = list(filter(condition, TABLE))
    assert entries
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


every_op = ops_where(lambda entry: True)
