"""The hinge workloads, and their peer in `jnp`."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops
from benchmarks.harness.workload import (
    COPY_BYTES_PER_MS,
    OURS,
    REFERENCE,
    SHARED_ACCESSES_PER_MS,
    Pair,
    Target,
    Workload,
    near,
)


@dataclasses.dataclass(frozen=True)
class Row:
    """A float32 convolution with stride 1 and padding `size // 2`, or without `size` a forest.

    Attributes:
      mean: Whether the forest's trees are averaged, through `mix`.
    """

    name: str
    batch: int
    channels: int
    outputs: int
    image: tuple[int, ...]
    size: int | None
    depth: int
    kind: str = "tree"
    extra: tuple[int, ...] = ()
    groups: int = 1
    mean: bool = False
    target: Target | None = None


ROWS = [
    Row("hinge/2d", 64, 64, 64, (32, 32), 3, 6, target=(1.0, 3.5)),
    Row("hinge/2d-fern", 64, 64, 64, (32, 32), 3, 6, "fern", target=(0.9, 3.5)),
    Row("hinge/stem", 32, 3, 32, (224, 224), 5, 6, target=(0.7, 2.4)),
    Row("hinge/1d", 64, 32, 64, (4096,), 9, 6, target=(2.0, 7.0)),
    Row("hinge/3d", 2, 16, 16, (64, 64, 64), 3, 5, target=(0.6, 2.2)),
    Row("hinge/forest", 8192, 784, 1000, (), None, 10, extra=(10,)),
]

# The first six walk the same number of trees.
SIZES = [
    Row("hinge/base", 32, 32, 64, (32, 32), 3, 6),
    Row("hinge/depth10", 32, 32, 64, (32, 32), 3, 10, target=(None, 2.4)),
    Row("hinge/extra2", 32, 32, 64, (32, 32), 3, 6, extra=(2,), target=(None, 1.4)),
    Row("hinge/3d-k5", 1, 32, 64, (32, 32, 32), 5, 6, target=(None, 1.8)),
    Row("hinge/depthwise", 32, 2048, 2048, (32, 32), 3, 6, groups=2048, target=(None, 2.0)),
    Row("hinge/late", 32, 256, 512, (4, 4), 3, 6, target=(None, 1.4)),
    dataclasses.replace(ROWS[-1], name="hinge/forest-mean", mean=True, target=(None, 0.8)),
]


def sizes() -> Iterator[Workload]:
    return (_workload(row, -1) for row in SIZES)


def workloads() -> Iterator[Workload]:
    for row in ROWS:
        yield _workload(row, -1)
        if row.image:
            yield _workload(dataclasses.replace(row, name=f"{row.name}-planar"), 1)


def nearby() -> Iterator[Workload]:
    rng = random.Random(0)
    return (_random(rng, index) for index in range(12))


def _random(rng: random.Random, index: int) -> Workload:
    row = ROWS[index % len(ROWS)]
    row = dataclasses.replace(
        row,
        name=f"{row.name}~{index}",
        batch=near(rng, row.batch),
        channels=near(rng, row.channels),
        outputs=near(rng, row.outputs),
        image=tuple(near(rng, n) for n in row.image),
        depth=row.depth + rng.randint(-1, 1),
        extra=tuple(near(rng, n) for n in row.extra),
        target=None,
    )
    return _workload(row, rng.choice((-1, 1)) if row.image else -1)


def _workload(row: Row, channel_axis: int) -> Workload:
    window = None if row.size is None else (row.size,) * len(row.image)

    def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
        shape = (row.channels, *row.image) if channel_axis == 1 else (*row.image, row.channels)
        data, model = jax.random.split(key)
        parameters = jax_ops.hinge.init(
            model,
            row.channels,
            row.outputs,
            row.depth,
            kernel_size=window,
            kind=row.kind,
            groups=row.groups,
            extra=row.extra,
        )
        return jax.random.normal(data, (row.batch, *shape)), *parameters

    op: Callable[..., jax.Array] = jax_ops.hinge_forest
    if row.size is not None:
        op = functools.partial(jax_ops.hinge_conv, kernel_size=row.size, padding=row.size // 2)
    if row.mean:
        op = functools.partial(op, mix=np.full((row.outputs, 1), 1 / row.outputs, "float32"))
    op = functools.partial(op, kind=row.kind, channel_axis=channel_axis)
    details = [
        f"{row.batch}, {row.channels} → {row.outputs}",
        "x".join(map(str, row.image)) + f", k {row.size}" if row.image else f"extra {row.extra[0]}",
        f"{row.kind} of depth {row.depth}" + (", planar" if channel_axis == 1 else ""),
    ]
    details += [f"extra {row.extra[0]}"] if row.image and row.extra else []
    details += [f"{row.groups} groups"] if row.groups > 1 else []
    details += ["the mean of the trees"] if row.mean else []
    return Workload(
        name=row.name,
        description=", ".join(details),
        arrays=arrays,
        differentiate=(0, 1, 3),
        contenders={
            OURS: op,
            f"{OURS} deterministic": functools.partial(op, deterministic=True),
            REFERENCE: functools.partial(op, implementation="xla"),
            "jnp": functools.partial(_all_at_once, row, channel_axis),
        },
        floor=_floor(row),
        target=row.target,
    )


def _floor(row: Row) -> Pair:
    """The time of the bytes, or for a convolution that of the words that it reads on chip."""
    pixels = row.batch * math.prod(row.image)
    leaf, trees = math.prod(row.extra), row.channels // row.groups * row.outputs
    values = pixels * (row.channels + (1 if row.mean else row.outputs) * leaf)
    if row.size is None:
        values += row.outputs * 2**row.depth * (leaf + 2)
    moved = 4 * values / COPY_BYTES_PER_MS
    if row.size is None:
        return moved, 2 * moved
    # A feature a level and the leaf; below level 1, a tree's threshold and ordinal too.
    forward = row.depth + leaf + (2 * max(row.depth - 2, 0) if row.kind == "tree" else 0)
    # The cotangent, and a load and a store for each gradient.
    backward = forward + leaf + (2 + leaf) * 2
    per_word = pixels * trees / 32 / SHARED_ACCESSES_PER_MS
    return max(forward * per_word, moved), max((forward + backward) * per_word, 2 * moved)


def _all_at_once(
    row: Row,
    channel_axis: int,
    x: jax.Array,
    thresholds: jax.Array,
    ordinals: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Every walk in one expression, without checks or a bound on memory, for XLA to fuse."""
    if row.size is None:
        count: tuple[int, ...] = (row.outputs,)
        start, offsets = jnp.arange(row.batch)[:, None] * row.channels, ordinals
    else:
        count = (row.groups, row.outputs // row.groups, row.channels // row.groups, 1)
        x = jnp.moveaxis(x, channel_axis, 1)
        x = jnp.pad(x, [(0, 0)] * 2 + [(row.size // 2,) * 2] * len(row.image))
        plane = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
        planes = jnp.arange(row.batch * row.channels).reshape(row.batch, row.groups, 1, -1, 1)
        start = planes * plane.size + plane[tuple(map(slice, row.image))].ravel()
        offsets = jnp.asarray(plane[(slice(row.size),) * len(row.image)].ravel())[ordinals]
    tree = jnp.arange(math.prod(count)).reshape(count)

    def take(array: jax.Array, index: jax.Array) -> jax.Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def margin(node: jax.Array | int) -> jax.Array:
        at = tree * thresholds.shape[-1] + node
        return take(x.ravel(), start + take(offsets.ravel(), at)) + take(-thresholds.ravel(), at)

    node = leaf = hinge = jnp.int32(0)
    least = jnp.float32(jnp.inf)
    for level in range(row.depth):
        m = lax.stop_gradient(margin(node))
        hinge, least = jnp.where(abs(m) < least, node, hinge), jnp.minimum(abs(m), least)
        leaf += (m > 0) * 2**level
        node = node + 1 if row.kind == "fern" else 2 * node + 1 + (m > 0)
    values = take(weights.reshape(-1, *row.extra), tree * 2**row.depth + leaf)
    m = margin(hinge)
    y = values * (m * jnp.sign(m)).reshape(*m.shape, *(1 for _ in row.extra))
    if row.size is None:
        return y.mean(1, keepdims=True) if row.mean else y
    y = y.sum(3).reshape(row.batch, row.outputs, *row.image, *row.extra)
    return y if channel_axis == 1 else jnp.moveaxis(y, 1, 1 + len(row.image))
