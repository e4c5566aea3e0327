"""The workloads of non-maximum suppression, and their peers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

import jax_ops
from benchmarks.harness.workload import COPY_BYTES_PER_MS, OURS, REFERENCE, Workload

IMAGE = 1333, 800
SIDES = 32, 400  # Of an object, in pixels.
JITTER = 0.1  # The deviation of a box's edge, as a fraction of its object's side.
MOST_PAIRS = 2**32  # The peer that holds all pairs runs up to so many.


@dataclasses.dataclass(frozen=True)
class Row:
    """Float32 boxes that are jittered copies of some objects, as a detector gives them."""

    name: str
    images: int
    boxes: int
    kept: int
    threshold: float
    target: float | None = None
    objects: int = 200
    classes: int = 1

    @property
    def description(self) -> str:
        sizes = f"{self.images} x {self.boxes} boxes of {self.objects} objects to {self.kept}"
        return f"{sizes}, IoU {self.threshold}" + f", {self.classes} classes" * (self.classes > 1)

    def arrays(self, key: jax.Array) -> list[jax.Array]:
        keys, shape = jax.random.split(key, 6), (self.images, self.boxes)
        spread, place = (jax.random.uniform(k, (self.images, self.objects, 2)) for k in keys[:2])
        sides = SIDES[0] * (SIDES[1] / SIDES[0]) ** spread
        start = place * (jnp.array(IMAGE) - sides)
        which = jax.random.randint(keys[2], (*shape, 1), 0, self.objects)
        start, sides = (jnp.take_along_axis(a, which, 1) for a in (start, sides))
        noise = JITTER * jnp.tile(sides, 2) * jax.random.normal(keys[3], (*shape, 4))
        boxes = jnp.concatenate([start, start + sides], -1) + noise
        classes = jax.random.randint(keys[4], shape, 0, self.classes)
        return [boxes, jax.random.uniform(keys[5], shape), classes][: 2 + (self.classes > 1)]


ROWS = [
    Row("nms/rpn", 8, 6000, 1000, 0.7, target=0.30),
    Row("nms/final", 1, 5000, 100, 0.5, target=0.10),
    Row("nms/yolo", 32, 8400, 300, 0.45, target=0.25),
    Row("nms/rpn-training", 2, 12_000, 2000, 0.7),
    Row("nms/classes", 4, 20_000, 300, 0.5, classes=80),
    Row("nms/crowd", 1, 200_000, 5000, 0.5, objects=3000),
]


def workloads() -> Iterator[Workload]:
    return map(_workload, ROWS)


def _ours(
    row: Row,
    implementation: Literal["xla"] | None,
    boxes: jax.Array,
    scores: jax.Array,
    classes: jax.Array | None = None,
) -> jax.Array:
    options: dict[str, Any] = {"iou_threshold": row.threshold, "implementation": implementation}
    return jax_ops.nms(boxes, scores, row.kept, classes=classes, **options).indices


def _close(row: Row, a: jax.Array, b: jax.Array) -> jax.Array:
    sides = jnp.maximum(
        jnp.minimum(a[..., 2:], b[..., 2:]) - jnp.maximum(a[..., :2], b[..., :2]), 0
    )
    both = sides[..., 0] * sides[..., 1]
    first, second = ((c[..., 2] - c[..., 0]) * (c[..., 3] - c[..., 1]) for c in (a, b))
    return both / (first + second - both) > row.threshold


def _pairs(
    row: Row, boxes: jax.Array, scores: jax.Array, classes: jax.Array | None = None
) -> jax.Array:
    """Cluster-NMS: rounds over the matrix of all pairs, until they change nothing."""
    order = jnp.argsort(-scores)
    close = jnp.triu(_close(row, boxes[order, None], boxes[None, order]), 1)
    if classes is not None:
        close &= classes[order, None] == classes[None, order]
    kept, _ = lax.while_loop(
        lambda state: (state[0] != state[1]).any(),
        lambda state: (~(close & state[0][:, None]).any(0), state[0]),
        (jnp.ones(row.boxes, bool), jnp.zeros(row.boxes, bool)),
    )
    (places,) = jnp.nonzero(kept, size=row.kept, fill_value=-1)
    return jnp.where(places >= 0, order[places], -1)


def _greedy(
    row: Row, boxes: jax.Array, scores: jax.Array, classes: jax.Array | None = None
) -> jax.Array:
    """One step for each kept box."""

    def keep_best(scores: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        best = scores.argmax()
        close = _close(row, boxes[best], boxes) & (classes is None or classes == classes[best])
        index = jnp.where(scores[best] > -jnp.inf, best, -1)
        return jnp.where(close | (jnp.arange(row.boxes) == best), -jnp.inf, scores), index

    return lax.scan(keep_best, scores, length=row.kept, unroll=4)[1]


def _torchvision(row: Row, boxes: Any, scores: Any, classes: Any = None) -> Any:
    from torchvision import ops

    indices = scores.new_full((row.images, row.kept), -1)
    for i in range(row.images):
        if classes is None:
            kept = ops.nms(boxes[i], scores[i], row.threshold)[: row.kept]
        else:
            kept = ops.batched_nms(boxes[i], scores[i], classes[i], row.threshold)[: row.kept]
        indices[i, : len(kept)] = kept
    return indices


def _in_floats(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """The runner compares floating results."""
    return function(*arrays).astype("float32")


def _workload(row: Row) -> Workload:
    contenders: dict[str, Callable[..., jax.Array]] = {
        OURS: functools.partial(_ours, row, None),
        REFERENCE: functools.partial(_ours, row, "xla"),
        "greedy": jax.vmap(functools.partial(_greedy, row)),
    }
    if row.images * row.boxes**2 <= MOST_PAIRS:
        contenders["pairs"] = jax.vmap(functools.partial(_pairs, row))
    values = row.images * (row.boxes * (5 + (row.classes > 1)) + row.kept)
    floor = 4 * values / COPY_BYTES_PER_MS
    return Workload(
        name=row.name,
        description=row.description,
        arrays=row.arrays,
        differentiate=(),
        contenders={name: functools.partial(_in_floats, f) for name, f in contenders.items()},
        torch_contenders={"torchvision": functools.partial(_torchvision, row)},
        floor=(floor, floor),
        target=(row.target, row.target) if row.target else None,
        tolerance=0,
    )
