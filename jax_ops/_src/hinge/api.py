"""The public hinge ops."""

import math

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import MAX_RANK, Padding, Sizes, Window, batch_hint, spatial_shape
from jax_ops._src.hinge import op
from jax_ops._src.hinge.options import Options
from jax_ops._src.hinge.trees import Tree, check_features, check_nodes


def hinge_conv(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    weights: ArrayLike,
    kernel_size: Sizes,
    *,
    kind: str = "tree",
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Convolves with hinge trees or ferns in place of dot products.

    There is one tree for each output channel and each input channel of its group. Its features
    are that input channel's window, flattened in row-major order, and it is evaluated as in
    `hinge_forest`. An output channel is the sum of its trees.

    Args:
      x: `(N, *spatial, C)`, with 1 to 3 spatial axes.
      thresholds: `(O, C // groups, nodes)`. The number of groups follows from this shape.
      ordinals: Integers in `[0, prod(kernel_size))`, in the shape of `thresholds`.
      weights: `(O, C // groups, 2**depth, *extra)`.
      kernel_size: An int, or one for each spatial axis. So are `stride` and `dilation`.
      kind: `"tree"`, with `2**depth - 1` nodes, or `"fern"`, with `depth` nodes.
      padding: An int, an int or `(low, high)` pair for each axis, `"SAME"` or `"VALID"`.
        Padding takes part as the value 0.
      channel_axis: -1, or 1 for `(N, C, *spatial)`.
      deterministic: Whether gradients must be bitwise reproducible. None follows `XLA_FLAGS`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      `(N, *out, O, *extra)` in the dtype of `x`, or `(N, O, *out, *extra)` with `channel_axis=1`.

    Example:
      >>> import jax, jax_ops
      >>> trees = jax_ops.hinge.init(jax.random.key(0), 3, 8, depth=4, kernel_size=(3, 3))
      >>> x = jax.numpy.ones((2, 10, 10, 3))
      >>> jax_ops.hinge_conv(x, *trees, 3, stride=2, padding="SAME").shape
      (2, 5, 5, 8)
    """
    x, last = checks.floating("x", x), checks.channels_last(channel_axis)
    spatial = spatial_shape("x", x.shape, last)
    window = Window.over(spatial, kernel_size, stride, padding, dilation)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O", "C // groups"))
    weights = _check_weights(weights, thresholds, tree)
    channels = checks.integer("the number of channels of x", x.shape[channel_axis], 1)
    outputs, fan_in, _ = thresholds.shape
    if fan_in == 0 or channels % fan_in or outputs % (channels // fan_in):
        raise ValueError(
            f"thresholds must have shape (O, C // groups, nodes), where groups divides both O and "
            f"the C = {channels} channels of x with channel_axis={channel_axis}, "
            f"got {thresholds.shape} for x of shape {x.shape}"
            + batch_hint("x", not last and len(spatial) < MAX_RANK)
        )
    window, x = window.padding_first(x, last)

    options = Options(tree, last, checks.deterministic(deterministic), window)
    described = op.describe_conv(options, weights.ndim - 3, grouped=fan_in != channels)
    return dispatch.run(described, implementation, x, thresholds, ordinals, weights)[0]


def hinge_forest(
    x: ArrayLike,
    thresholds: ArrayLike,
    ordinals: ArrayLike,
    weights: ArrayLike,
    *,
    kind: str = "tree",
    mix: ArrayLike | None = None,
    channel_axis: int = -1,
    deterministic: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Evaluates `O` hinge trees or ferns on each channel vector `f` of `x`.

    Node `n` has the margin `m = f[ordinals[n]] - thresholds[n]` and the decision bit `m > 0`. A
    tree starts at node 0 and moves to `2 * n + 1 + bit`; a fern visits its nodes in order. The bit
    of level `i` is bit `i` of the leaf. The result is `weights[leaf] * abs(m)`, for the visited
    margin of least magnitude. A NaN margin or an ordinal out of range on the path gives NaN, and
    that walk passes no gradient back.

    Args:
      x: `(N, *spatial, C)` with any number of spatial axes, or a bare `(C,)`.
      thresholds: `(O, nodes)`.
      ordinals: Integers in `[0, C)`, in the shape of `thresholds`.
      weights: `(O, 2**depth, *extra)`.
      kind: `"tree"`, with `2**depth - 1` nodes, or `"fern"`, with `depth` nodes.
      mix: `(O, M)`, to put `M` weighted sums of the trees in place of the `O` axis, as a dense
        layer would. A column of `1 / O` is the forest's mean. It is differentiable, and neither
        pass holds the trees' separate results.
      channel_axis: -1, or 1 for `(N, C, *spatial)`.
      deterministic: Whether gradients must be bitwise reproducible. None follows `XLA_FLAGS`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.

    Returns:
      `(N, *spatial, O, *extra)` in the dtype of `x`, or `(N, O, *spatial, *extra)` with
      `channel_axis=1`. With `mix`, that has `M` for `O`.

    Example:
      One tree of depth 1 compares feature 1 with 0.5. The margin is 1.5, which selects leaf 1.

      >>> import jax.numpy as jnp, jax_ops
      >>> thresholds, ordinals = jnp.array([[0.5]]), jnp.array([[1]])
      >>> weights = jnp.array([[10.0, 20.0]])
      >>> print(jax_ops.hinge_forest(jnp.array([0.0, 2.0]), thresholds, ordinals, weights))
      [30.]
    """
    x, last = check_features(x, channel_axis)
    thresholds, ordinals, tree = check_nodes(thresholds, ordinals, kind, ("O",))
    weights = _check_weights(weights, thresholds, tree)
    mixing = () if mix is None else (_check_mix(mix, weights),)
    if not last and isinstance(plane := math.prod(x.shape[2:]), int):
        checks.integer("the number of pixels in an example of x", plane, 0)
    bare = x.ndim == 1
    if bare:
        x = x[None]

    options = Options(tree, last, checks.deterministic(deterministic))
    describe = op.describe_mixed_forest if mixing else op.describe_forest
    described = describe(options, x.ndim - 2, weights.ndim - 2)
    (y,) = dispatch.run(described, implementation, x, thresholds, ordinals, weights, *mixing)
    return y.squeeze(0) if bare else y


def _check_weights(weights: ArrayLike, thresholds: jax.Array, tree: Tree) -> jax.Array:
    weights = checks.floating("weights", weights)
    needed = (*thresholds.shape[:-1], tree.leaves)
    if weights.shape[: len(needed)] != needed:
        raise ValueError(
            f"weights must have shape ({', '.join(map(str, needed))}, *extra) to match thresholds "
            f"of shape {thresholds.shape} and depth {tree.depth}, got {weights.shape}"
        )
    checks.integer("the number of leaves in weights", math.prod(needed), 0)
    checks.integer("the size of a leaf of weights", math.prod(weights.shape[len(needed) :]), 0)
    return weights


def _check_mix(mix: ArrayLike, weights: jax.Array) -> jax.Array:
    mix, (trees, _, *extra) = checks.floating("mix", mix), weights.shape
    if mix.ndim != 2 or mix.shape[0] != trees:
        raise ValueError(f"mix must have shape ({trees}, M), a row for each tree, got {mix.shape}")
    checks.size("the columns of mix times the size of a leaf", mix.shape[1] * math.prod(extra))
    return mix
