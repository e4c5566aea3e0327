"""The hinge ops in plain `jnp`.

A walk only yields integers, so it stays outside differentiation. What remains is three gathers and
a product. A convolution adds up one input channel at a time and walks again in the backward pass,
so that its memory is a few times that of its result. A mixed forest does so with a few trees at
a time.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks
from jax_ops._src.hinge.options import Options
from jax_ops._src.hinge.trees import Tree

Results = TypeVar("Results")
CHUNK = 32  # The most trees of a mixed forest whose results exist at once.


class Path(NamedTuple):
    leaf: jax.Array
    node: jax.Array  # The one with the least margin.
    size: jax.Array  # That margin's magnitude, without a gradient.
    sound: jax.Array  # No margin on the path is NaN.


def take(array: jax.Array, index: jax.Array | tuple[jax.Array | slice, ...]) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def disarm(
    thresholds: jax.Array, ordinals: jax.Array, features: int
) -> tuple[jax.Array, jax.Array]:
    """Gives each node with a bad ordinal a NaN threshold and the ordinal 0."""
    sound = (ordinals >= 0) & (ordinals < features)
    return checks.nan_where(~sound, thresholds), jnp.where(sound, ordinals, 0)


def walk(tree: Tree, margin: Callable[[jax.Array], jax.Array], unrolled: bool = False) -> Path:
    """Walks many trees at once, given their margins at an array of nodes."""

    def step(state: tuple[jax.Array, ...], level: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        node, leaf, hinge, least = state
        m = lax.stop_gradient(margin(level if tree.fern else node))
        hinge = jnp.where(jnp.abs(m) < least, level if tree.fern else node, hinge)
        bit = (m > 0).astype(jnp.int32)
        return (
            2 * node + 1 + bit,
            leaf + (bit << level),
            hinge,
            jnp.minimum(least, jnp.abs(m)),
        ), None

    m = lax.stop_gradient(margin(jnp.int32(0)))
    bit = (m > 0).astype(jnp.int32)
    state: tuple[jax.Array, ...] = 1 + bit, bit, jnp.zeros_like(bit), jnp.abs(m)
    if unrolled or tree.depth == 1:  # Under `disable_jit`, `scan` refuses an empty loop.
        for level in range(1, tree.depth):
            state, _ = step(state, jnp.int32(level))
    else:
        state, _ = lax.scan(step, state, jnp.arange(1, tree.depth, dtype=jnp.int32))
    _, leaf, hinge, least = state
    return Path(leaf, hinge, least, ~jnp.isnan(least))


def margins(
    values: jax.Array, start: jax.Array | int, thresholds: jax.Array, offsets: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """The margins of trees whose node `n` compares `values[start + offsets[..., n]]`."""
    trees, nodes = thresholds.shape[:-1], thresholds.shape[-1]
    first = (jnp.arange(math.prod(trees), dtype=jnp.int32) * nodes).reshape(trees)

    def margin(node: jax.Array) -> jax.Array:
        feature = take(values, start + take(offsets.ravel(), first + node))
        # With the sign outside the gather, its gradient would be a scatter that subtracts. On a GPU
        # XLA makes that a compare-and-swap loop, which is hundreds of times slower.
        return feature + take(-thresholds.ravel(), first + node)

    return margin


@jax.custom_jvp
def _shortcut(quick: Any, differentiable: Any) -> Any:
    """Of two ways to the same arrays, the first, unless a derivative is taken."""
    return quick


@_shortcut.defjvp
def _shortcut_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return primals[1], tangents[1]


def _sound_results(
    tree: Tree,
    values: jax.Array,
    start: jax.Array | int,
    thresholds: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One example's trees, with 0 for a bad walk, and which walks are sound.

    `weights` has one row for each leaf of each tree.
    """
    margin = margins(values, start, thresholds, offsets)
    trees = thresholds.shape[:-1]
    first = (jnp.arange(math.prod(trees), dtype=jnp.int32) * tree.leaves).reshape(trees)

    def results(path: Path, m: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Masking both factors keeps NaN out of the gradients.
        sound = path.sound[..., None]
        m = jnp.where(sound, m[..., None], 0)
        leaf = jnp.where(sound, take(weights, first + path.leaf), 0)
        return leaf * jnp.where(m > 0, m, jnp.where(m < 0, -m, 0)), sound

    path = walk(tree, margin)
    looped = results(path, margin(path.node))
    if not tree.fern:
        return looped
    # A fern's levels do not depend on each other, so unrolled they fuse into one pass over the
    # result. But XLA would then repeat the walk in each part of a gradient.
    path = walk(tree, margin, unrolled=True)
    return _shortcut(results(path, path.size), looped)


def _evaluate(tree: Tree, *arrays: Any) -> jax.Array:
    """The same with NaN for a bad walk."""
    y, sound = _sound_results(tree, *arrays)
    return jnp.where(sound, y, jnp.nan)


def _rows(weights: jax.Array) -> jax.Array:
    return weights.reshape(math.prod(weights.shape[:2]), math.prod(weights.shape[2:]))


def over_pixels(function: Callable[[jax.Array], Results], x: jax.Array, last: bool) -> Results:
    """Maps a function of the channel vector over `x`. Each result's first axis replaces C."""
    for _ in range(x.ndim - 1):
        function = jax.vmap(function)
    if last:
        return function(x)
    return jax.tree.map(lambda y: jnp.moveaxis(y, x.ndim - 1, 1), function(jnp.moveaxis(x, 1, -1)))


def forest(
    options: Options, x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, weights: jax.Array
) -> tuple[jax.Array]:
    real, last = checks.compute_dtype(x, thresholds, weights), options.channels_last
    thresholds, ordinals = disarm(thresholds.astype(real), ordinals, x.shape[-1 if last else 1])
    extra = weights.shape[2:]
    rows = _rows(weights.astype(real))
    y = over_pixels(
        lambda f: _evaluate(options.tree, f, 0, thresholds, ordinals, rows), x.astype(real), last
    )
    return (y.reshape(*y.shape[:-1], *extra).astype(x.dtype),)


def mixed_forest(
    options: Options,
    x: jax.Array,
    thresholds: jax.Array,
    ordinals: jax.Array,
    weights: jax.Array,
    mix: jax.Array,
) -> tuple[jax.Array]:
    real, last = checks.compute_dtype(x, thresholds, weights, mix), options.channels_last
    features = jnp.moveaxis(x, -1 if last else 1, -1).astype(real)
    (trees, mixes), extra = mix.shape, weights.shape[2:]
    chunks = max(-(-trees // CHUNK), 1)
    chunk = max(-(-trees // chunks), 1)

    def in_chunks(array: jax.Array) -> jax.Array:
        """The last chunk is filled up with trees that do not count."""
        filled = jnp.pad(array, [(0, chunks * chunk - trees), *[(0, 0)] * (array.ndim - 1)])
        return filled.reshape(chunks, chunk, *array.shape[1:])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def some_trees(counts: jax.Array, ordinals: jax.Array, *parameters: jax.Array) -> jax.Array:
        thresholds, weights, mix = (array.astype(real) for array in parameters)
        nodes = disarm(thresholds, ordinals, features.shape[-1])

        def example(f: jax.Array) -> jax.Array:
            y, sound = _sound_results(options.tree, f, 0, *nodes, _rows(weights))
            y = jnp.einsum("oe,om->me", jnp.where(counts, y, 0), mix, precision="highest")
            # Without a sound walk, an example passes nothing back, whatever its cotangent.
            y = jnp.where((counts & sound).any(), y, 0)
            return y + checks.nan_where((counts & ~sound).any(), jnp.zeros((), real))

        return over_pixels(example, features, True)

    y, _ = lax.scan(
        lambda total, arrays: (total + some_trees(*arrays), None),
        jnp.zeros_like(features, shape=(*features.shape[:-1], mixes, math.prod(extra))),
        tuple(map(in_chunks, (jnp.ones((trees, 1), bool), ordinals, thresholds, weights, mix))),
    )
    y = y.reshape(*y.shape[:-1], *extra).astype(x.dtype)
    return (y if last else jnp.moveaxis(y, x.ndim - 1, 1),)


def _grid(counts: Sequence[int], steps: Sequence[int], dtype: np.dtype) -> jax.Array:
    """The flat offsets of the points of a regular grid."""
    axes = (
        jnp.arange(n, dtype=dtype) * (0 if n == 1 else step)
        for n, step in zip(counts, steps, strict=True)
    )
    return functools.reduce(lambda a, b: a[..., None] + jnp.expand_dims(b, range(a.ndim)), axes)


def conv(
    options: Options, x: jax.Array, thresholds: jax.Array, ordinals: jax.Array, weights: jax.Array
) -> tuple[jax.Array]:
    window, real, dtype = options.window, checks.compute_dtype(x, thresholds, weights), x.dtype
    assert window is not None
    if options.channels_last:
        x = jnp.moveaxis(x, -1, 1)
    images, channels, *spatial = x.shape
    outputs, fan_in, _, *extra = weights.shape
    fans, padded, out = channels // fan_in, window.padded(spatial), window.output(spatial)

    plane = math.prod(padded)
    index = np.dtype("int64" if checks.exceeds(fans * plane, checks.INT32_MAX) else "int32")
    if jax.dtypes.canonicalize_dtype(index) != index:
        raise ValueError(
            f"x needs jax_enable_x64 for the reference: its padded planes of shape {padded} in "
            f"{fans} groups hold 2**31 elements or more"
        )
    pitches = [math.prod(padded[axis + 1 :]) for axis in range(len(padded))]
    taps = _grid(window.size, list(map(operator.mul, pitches, window.dilation)), index).ravel()
    corners = _grid(out, list(map(operator.mul, pitches, window.stride)), index)
    everywhere = functools.partial(jnp.expand_dims, axis=range(1, len(out) + 1))
    start = (
        everywhere(jnp.arange(outputs, dtype=index) // (outputs // fans) * plane) + corners[None]
    )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def channel(
        planes: jax.Array, thresholds: jax.Array, ordinals: jax.Array, weights: jax.Array
    ) -> jax.Array:
        planes = jnp.pad(planes.astype(real), ((0, 0), (0, 0), *window.padding))
        thresholds, ordinals = disarm(thresholds.astype(real), ordinals, window.taps)
        rows = _rows(weights.astype(real))
        nodes = everywhere(thresholds), everywhere(take(taps, ordinals))
        return jax.vmap(lambda v: _evaluate(options.tree, v.ravel(), start, *nodes, rows))(planes)

    y, _ = lax.scan(
        lambda total, arrays: (total + channel(*arrays), None),
        jnp.zeros_like(x, real, shape=(images, outputs, *out, math.prod(extra))),
        (
            jnp.moveaxis(x.reshape(images, fans, fan_in, *spatial), 2, 0),
            *(array.swapaxes(0, 1) for array in (thresholds, ordinals, weights)),
        ),
    )
    y = y.reshape(images, outputs, *out, *extra).astype(dtype)
    return (jnp.moveaxis(y, 1, len(out) + 1) if options.channels_last else y,)
