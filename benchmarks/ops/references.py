"""Times each op's reference on the CPU, beside the plain code that it replaces.

A reference may take 1.5 times the time and the scratch space of the fastest plain form. Times
are the process's CPU time in interleaved runs, so other load on the machine matters little. On a
small input they are mostly the cost of a call, and vary by about 0.05 ms.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax

import jax_ops
from jax_ops import hinge

LIMIT = 1.5
ROUNDS, ROUND_SECONDS = 7, 0.01
BINS, SAMPLES, DEPTH = 7, 2, 6

# A name, the operands, how many of the first are differentiated, the op, and its plain forms.
Case = tuple[Any, ...]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def _activations(large: bool) -> Iterator[Case]:
    x, row = (_normal(8, 64, 64, 64) if large else _normal(2, 8, 8, 64)), _normal(64)
    for name, plain in {
        "relu": jax.nn.relu,
        "leaky": partial(jax.nn.leaky_relu, negative_slope=0.1),
        "hard_swish": jax.nn.hard_swish,
        "logistic": jax.nn.sigmoid,
        "tanh": jnp.tanh,
        "elu": jax.nn.elu,
        "swish": jax.nn.silu,
        "mish": jax.nn.mish,
        "gelu": jax.nn.gelu,
        "gelu_exact": partial(jax.nn.gelu, approximate=False),
    }.items():
        yield f"activation {name}", (x,), 1, partial(jax_ops.activation, name=name), plain
        if name in ("leaky", "mish"):
            op = partial(jax_ops.scale_bias_activation, name=name)
            yield f"scale_bias {name}", (x, row, row), 3, op, lambda x, s, b, f=plain: f(x * s + b)
    op = partial(jax_ops.gated_activation, name="swish")
    yield "gated_activation", (x,), 1, op, lambda x: jax.nn.silu(x[..., :32]) * x[..., 32:]

    def shares(parts: jax.Array) -> jax.Array:
        return parts / (1e-4 + parts.sum(-1, keepdims=True))

    for function, parts in (
        (jax_ops.normalize_channels, jax.nn.relu),
        (jax_ops.normalize_channels_softmax, lambda x: jnp.exp(x - x.max(-1, keepdims=True))),
    ):
        yield function.__name__, (x,), 1, function, lambda x, f=parts: shares(f(x))


def _images(large: bool) -> Iterator[Case]:
    x = _normal(8, 64, 64, 64) if large else _normal(2, 8, 8, 64)
    for name, (size, stride) in itertools.product(("max_pool", "avg_pool"), ((2, 2), (3, 2))):
        op = partial(getattr(jax_ops, name), kernel_size=size, stride=stride)
        plain = partial(getattr(linen, name), window_shape=(size,) * 2, strides=(stride,) * 2)
        yield f"{name} {size}", (x,), 1, op, plain
    batch, side, _, channels = x.shape
    enlarge = partial(jax.image.resize, shape=(batch, 2 * side, 2 * side, channels))
    for method in ("nearest", "linear", "cubic"):
        op = partial(jax_ops.resize, size=2 * side, method=method)
        yield f"resize {method}", (x,), 1, op, partial(enlarge, method=method)

    def loss(x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = enlarge(x, method="linear")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    labels = np.random.default_rng(0).integers(0, channels, (batch, 2 * side, 2 * side), "int32")
    yield "resized_cross_entropy", (x, labels), 1, jax_ops.resized_cross_entropy, loss


def _norms(large: bool) -> Iterator[Case]:
    x, row = (_normal(8, 64, 64, 64) if large else _normal(2, 8, 8, 64)), _normal(64)

    def ours(op: Callable, x: Any, scale: Any, bias: Any, residual: Any = None, **more: Any) -> Any:
        y = op(x, scale, bias, activation="relu", residual=residual, **more)
        return jax.tree.leaves(y)[0]

    def plain(layer: linen.Module, x: Any, scale: Any, bias: Any, residual: Any = 0) -> jax.Array:
        y, _ = layer.apply({"params": {"scale": scale, "bias": bias}}, x, mutable="batch_stats")
        return jax.nn.relu(y + residual)

    for name, op, layer in (
        ("batch_norm", jax_ops.batch_norm, linen.BatchNorm(use_running_average=False)),
        ("group_norm", partial(jax_ops.group_norm, groups=8), linen.GroupNorm(8, epsilon=1e-5)),
    ):
        functions = partial(ours, op), partial(plain, layer)
        yield name, (x, row, row), 3, *functions
        yield f"{name} residual", (x, row, row, np.roll(x, 1)), 4, *functions


def _losses(large: bool) -> Iterator[Case]:
    rows, width, classes = (256, 64, 32000) if large else (32, 16, 100)
    x, labels = _normal(rows, classes), np.arange(rows, dtype="int32") % classes
    layer, teacher = (_normal(rows, width), _normal(width, classes) / 8), np.roll(x, 1)
    other = tuple(np.roll(array, 1) for array in layer)

    def entropy(x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()

    def picked(x: jax.Array, labels: jax.Array) -> jax.Array:
        return -optax.softmax_cross_entropy_with_integer_labels(x, labels)

    def kl(x: jax.Array, teacher: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax(x), jax.nn.log_softmax(teacher)
        return optax.losses.kl_divergence_with_log_targets(*logs).mean()

    def first(op: Callable) -> Callable:
        return lambda *arrays, **options: op(*arrays, **options)[0]

    yield "softmax", (x,), 1, jax_ops.softmax, jax.nn.softmax
    yield "log_softmax", (x,), 1, jax_ops.log_softmax, jax.nn.log_softmax
    yield "cross_entropy", (x, labels), 1, jax_ops.cross_entropy, entropy
    soft = x, jax.nn.softmax(teacher)
    op = jax_ops.losses.softmax_cross_entropy
    yield "softmax_cross_entropy", soft, 1, op, optax.softmax_cross_entropy
    yield "log_probs", (x, labels), 1, first(jax_ops.log_probs), picked
    yield "divergence", (x, teacher), 1, jax_ops.divergence, kl
    for name, rest, fused, plain in (
        ("cross_entropy", (labels,), jax_ops.linear_cross_entropy, entropy),
        ("log_probs", (labels,), first(jax_ops.linear_log_probs), picked),
        ("divergence", other, jax_ops.linear_divergence, lambda x, h, w: kl(x, h @ w)),
    ):
        yield f"linear_{name}", (*layer, *rest), 2, fused, lambda h, w, *a, f=plain: f(h @ w, *a)

    def caffe2(x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.softmax(x), entropy(x, labels)

    yield "softmax_with_loss", (x, labels), 1, jax_ops.softmax_with_loss, caffe2
    image = _normal(4, 128, 128, 21) if large else _normal(2, 8, 8, 21)
    pixels = image, np.roll(image, 1).argmax(-1).astype("int32")
    yield "spatial_softmax_with_loss", pixels, 1, jax_ops.spatial_softmax_with_loss, caffe2


def _patches(large: bool) -> Iterator[Case]:
    batch, side, channels = (8, 56, 32) if large else (2, 12, 8)
    x, dense = _normal(batch, side, side, channels), _normal(3, 3, channels, channels)
    axes: Any = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def slices(x: Any) -> jax.Array:
        x, taps = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), np.ndindex(3, 3)
        return jnp.concatenate([x[:, i : i + side, j : j + side] for i, j in taps], -1)

    window: Any = {"kernel_size": 3, "padding": 1}
    yield "im2col", (x,), 1, partial(jax_ops.im2col, **window), slices
    op = partial(jax_ops.col2im, output_size=(side, side), **window)
    yield "col2im", (slices(x),), 1, op, lambda c: jax.linear_transpose(slices, x)(c)[0]
    for name, kernel, groups in ("conv", dense, 1), ("conv depthwise", dense[:, :, :1], channels):
        same: Any = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": groups}
        op = partial(jax_ops.conv, padding=1, groups=groups)
        yield name, (x, kernel), 2, op, partial(lax.conv_general_dilated, **same, **axes)
    op = partial(jax_ops.conv_transpose, stride=2, padding="SAME")
    plain = partial(lax.conv_transpose, strides=(2, 2), padding="SAME", transpose_kernel=True)
    yield "conv_transpose", (x, dense), 2, op, plain

    def causal(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        padded = jnp.pad(x, ((0, 0), (3, 0), (0, 0)))
        return jax.nn.silu(sum((kernel[j] * padded[:, j : j + x.shape[1]] for j in range(4)), bias))

    x = _normal(4, 1024, 512) if large else _normal(2, 64, 32)
    arrays = x, _normal(4, x.shape[2]), _normal(x.shape[2])
    yield "causal_conv", arrays, 3, partial(jax_ops.causal_conv, activation="silu"), causal


def _tree(f: jax.Array, thresholds: jax.Array, weights: jax.Array, ordinals: jax.Array) -> Any:
    """One tree on one feature vector."""
    node = leaf = nearest = jnp.int32(0)
    least = jnp.float32(jnp.inf)
    for level in range(DEPTH):
        m = lax.stop_gradient(f[ordinals[node]] - thresholds[node])
        nearest, least = jnp.where(abs(m) < least, node, nearest), jnp.minimum(abs(m), least)
        node, leaf = 2 * node + 1 + (m > 0), leaf + (m > 0) * 2**level
    m = f[ordinals[nearest]] - thresholds[nearest]
    return weights[leaf] * m * jnp.sign(m)


def _hinges(large: bool) -> Iterator[Case]:
    batch, features, trees, side, channels = (
        (1024, 256, 256, 32, 16) if large else (32, 16, 8, 8, 4)
    )
    forest = jax.vmap(jax.vmap(_tree, (None, 0, 0, 0)), (0, None, None, None))

    def ours(op: Callable, **options: Any) -> Callable:
        return lambda x, t, w, o, **more: op(x, t, o, w, **options, **more)

    def convolve(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        windows = jax_ops.im2col(x, 3, padding=1).reshape(-1, 9, channels)
        y = jax.vmap(forest, (2, 1, 1, 1))(windows, *parameters)
        return y.sum(0).reshape(x.shape)

    t, o, w = hinge.init(jax.random.key(0), features, trees, DEPTH)
    arrays = _normal(batch, features), t, w, o
    yield "hinge_forest", arrays, 3, ours(jax_ops.hinge_forest), forest
    mix = _normal(trees, 4)
    op = ours(jax_ops.hinge_forest, mix=mix)
    yield "hinge_forest mix", arrays, 3, op, lambda *arrays: forest(*arrays) @ mix
    t, o, w = hinge.init(jax.random.key(0), channels, channels, DEPTH, kernel_size=(3, 3))
    op = ours(jax_ops.hinge_conv, kernel_size=3, padding=1)
    yield "hinge_conv", (_normal(2, side, side, channels), t, w, o), 3, op, convolve


def _align(
    sensitive: bool, reduce: Callable, image: jax.Array, box: jax.Array, top: Any = 0
) -> jax.Array:
    """One box that lies within its map, with a fixed number of samples. The map starts at `top`."""
    side, bins = image.shape[1], jnp.arange(BINS)
    image = image.reshape(len(image), side, -1, *(BINS if sensitive else 1,) * 2)
    own = (bins[:, None], bins) if sensitive else (0, 0)

    def taps(axis: int, s: int) -> list[tuple[jax.Array, jax.Array]]:
        at = box[axis] - 0.5 + (box[axis + 2] - box[axis]) / BINS * (bins + (s + 0.5) / SAMPLES)
        pixel = at.astype("int32")
        return [(pixel, 1 - at % 1), (jnp.minimum(pixel + 1, side - 1), at % 1)]

    def sample(i: int, j: int) -> Any:
        corners = itertools.product(taps(1, i), taps(0, j))
        return sum(
            image[top + y[:, None], x, :, *own] * jnp.outer(u, v)[..., None]
            for (y, u), (x, v) in corners
        )

    return reduce([sample(i, j) for i, j in np.ndindex(SAMPLES, SAMPLES)])


def _light_head(most: int, image: jax.Array, roi: jax.Array) -> jax.Array:
    """One box that lies within its map, and has at most `most` samples along a bin."""
    side, bins = len(image), jnp.arange(BINS)
    image = image.reshape(side, side, BINS, BINS, -1)
    start, size = (roi[:2] - roi[2:] / 2) * side, roi[2:] * side / BINS
    counts = jnp.floor(size) + 1

    def taps(axis: int) -> list[tuple[jax.Array, jax.Array]]:
        s = jnp.minimum(jnp.arange(most), counts[axis] - 1)[:, None]  # The last sample repeats.
        at = start[axis] + size[axis] * (bins + (s + 0.5) / counts[axis])
        pixel = at.astype("int32")
        return [(pixel, 1 - at % 1), (jnp.minimum(pixel + 1, side - 1), at % 1)]

    samples: Any = sum(
        image[y[:, None, :, None], x[:, None], bins[:, None], bins]
        * (u[:, None, :, None] * v[:, None])[..., None]
        for (y, u), (x, v) in itertools.product(taps(0), taps(1))
    )
    return samples.max((0, 1))


def _greedy(kept: int, boxes: jax.Array, scores: jax.Array) -> jax.Array:
    def keep_best(scores: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        best = scores.argmax()
        index = jnp.where(scores[best] > -jnp.inf, best, -1)
        return jnp.where(_iou(boxes[best], boxes) > 0.5, -jnp.inf, scores), index

    return lax.scan(keep_best, scores, length=kept)[1]


def _iou(a: jax.Array, b: jax.Array) -> jax.Array:
    def area(low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.multiply(*jnp.unstack(jnp.maximum(high - low, 0), axis=-1))

    both = area(jnp.maximum(a[..., :2], b[..., :2]), jnp.minimum(a[..., 2:], b[..., 2:]))
    return both / (area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - both)


def _regions(large: bool) -> Iterator[Case]:
    side, channels, count, candidates = (64, 98, 128, 5000) if large else (16, 49, 8, 200)
    corners = np.random.default_rng(0).uniform(1, side / 2 - 1, (candidates, 2, 2))
    boxes = corners.cumsum(1, "float32").reshape(-1, 4)
    arrays = _normal(2, side, side, channels), boxes[: 2 * count].reshape(2, count, 4)
    modes: dict = {"mean": lambda s: sum(s) / len(s), "max": partial(functools.reduce, jnp.maximum)}
    for pool, mode in itertools.product((jax_ops.roi_align, jax_ops.ps_roi_align), modes):
        op = partial(pool, output_size=BINS, sampling_ratio=SAMPLES, aligned=True, mode=mode)
        plain = partial(_align, pool is jax_ops.ps_roi_align, modes[mode])
        yield f"{pool.__name__} {mode}", arrays, 1, op, jax.vmap(jax.vmap(plain, (None, 0)))

    def from_pyramid(maps: Sequence[jax.Array], boxes: jax.Array) -> jax.Array:
        """Two maps of one image, one above the other, so that a box is pooled only once."""
        table = jnp.concatenate([maps[0], jnp.pad(maps[1], ((0, 0), (0, side // 2), (0, 0)))])
        coarse = (boxes[:, 2:] - boxes[:, :2]).prod(1) >= (side / 4) ** 2
        pool = jax.vmap(partial(_align, False, modes["mean"], table))
        return pool(boxes / (1 + coarse[:, None]), coarse * side)

    image, rois = arrays
    pyramid = [image, image[:, ::2, ::2]], np.clip(rois, 2, side - 2)
    levels: Any = {"spatial_scales": (1, 0.5), "canonical_size": side // 4, "canonical_level": 1}
    op = partial(
        jax_ops.multiscale_roi_align, output_size=BINS, sampling_ratio=SAMPLES, aligned=True
    )
    yield "multiscale_roi_align", pyramid, 1, partial(op, **levels), jax.vmap(from_pyramid)
    low, high = np.split(rois / side, 2, -1)
    arrays = image, np.concatenate([(low + high) / 2, high - low], -1)
    op = partial(jax_ops.light_head_roi_align, output_size=BINS)
    plain = partial(_light_head, side // 2 // BINS + 1)
    yield "light_head_roi_align", arrays, 1, op, jax.vmap(jax.vmap(plain, (None, 0)))

    def nms(boxes: jax.Array, scores: jax.Array, **options: Any) -> jax.Array:
        return jax_ops.nms(boxes, scores, count, **options).indices

    yield "nms", (boxes, _normal(candidates)), 0, nms, partial(_greedy, count)
    pair = boxes[:count], boxes[count:]
    yield (
        "box_iou",
        pair,
        2,
        lambda a, b, **_: jax_ops.box_iou(a, b),
        lambda a, b: _iou(a[:, None], b),
    )


def _with_gradients(function: Callable, count: int, cotangent: jax.Array, *arrays: Any) -> Any:
    """Only the last result is differentiated: of probabilities and a loss, the loss."""

    def last(*some: Any) -> tuple[jax.Array, list[jax.Array]]:
        *others, y = jax.tree.leaves(function(*some, *arrays[count:]))
        return y, others

    y, pullback, others = jax.vjp(last, *arrays[:count], has_aux=True)
    return others, y, pullback(cotangent)


def _measure(functions: Sequence[Callable], arrays: Sequence[Any]) -> list[tuple[float, int]]:
    """The least seconds of a call, and the bytes of scratch space, of functions that must agree."""
    arrays = jax.device_put(arrays)
    programs: list[Any] = [jax.jit(f).lower(*arrays).compile() for f in functions]
    ours, *others = (jax.tree.leaves(program(*arrays)) for program in programs)
    for a, b in (pair for other in others for pair in zip(ours, other, strict=True)):
        if not np.linalg.norm(a - b) <= 1e-2 * np.linalg.norm(b):
            raise AssertionError("a plain form does not compute what the op does")

    def seconds(program: Callable) -> float:
        start, calls = time.process_time(), 0
        while (spent := time.process_time() - start) < ROUND_SECONDS:
            jax.block_until_ready(program(*arrays))
            calls += 1
        return spent / calls

    times = np.min([list(map(seconds, programs)) for _ in range(ROUNDS)], 0)
    sizes = [program.memory_analysis().temp_size_in_bytes for program in programs]
    return list(zip(times, sizes, strict=True))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks references", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="time only the cases whose name holds one of these"
    )
    names = parser.parse_args(arguments).names
    print("| Op | Input | Pass | ms | Plain | Ratio | Scratch, kB | Plain | Over the limit in |")
    print("| --- " * 9 + "|")
    families = _activations, _norms, _images, _losses, _patches, _hinges, _regions
    with jax.default_device(jax.devices("cpu")[0]):
        for family, large in itertools.product(families, (False, True)):
            for name, arrays, count, op, plain in family(large):
                if names and not any(part in name for part in names):
                    continue
                functions = partial(op, implementation="xla"), plain
                passes: dict = {"value": (functions, arrays)}
                if count:
                    cotangent = _normal(*jax.tree.leaves(jax.eval_shape(plain, *arrays))[-1].shape)
                    both = tuple(partial(_with_gradients, f, count) for f in functions)
                    passes["gradient"] = both, (cotangent, *arrays)
                for label, work in passes.items():
                    (ours, space), (theirs, room) = _measure(*work)
                    over = ["time"] * int(ours > LIMIT * theirs) + ["space"] * (
                        space > LIMIT * room
                    )
                    print(
                        f"| {name} | {'large' if large else 'small'} | {label} | {1e3 * ours:.3g} "
                        f"| {1e3 * theirs:.3g} | {ours / theirs:.2f} | {space / 1e3:.0f} "
                        f"| {room / 1e3:.0f} | {', '.join(over)} |",
                        flush=True,
                    )
