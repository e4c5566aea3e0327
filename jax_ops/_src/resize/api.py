"""The public resize."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch, windows
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.windows import Sizes
from jax_ops._src.resize import geometry, op
from jax_ops._src.resize.options import Axis, Filter, Resizing

METHODS: dict[str, Any] = {
    **dict.fromkeys(("nearest", "nearest-exact"), "nearest"),
    **dict.fromkeys(("linear", "bilinear", "trilinear", "triangle"), "linear"),
    **dict.fromkeys(("cubic", "bicubic", "tricubic", "cubic-pytorch", "bicubic-pytorch"), "cubic"),
}


def resize(
    x: ArrayLike,
    size: Sizes,
    *,
    method: str | jax.image.ResizeMethod = "linear",
    convention: str = "jax",
    align_corners: bool = False,
    antialias: bool | None = None,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> jax.Array:
    """Resizes the spatial axes, as `jax.image.resize` or Torch's `interpolate` does.

    A result reads only the pixels near it, so a NaN stays local. Sums are in float32 or float64,
    and are rounded once. Derivatives of any order are reproducible.

    Args:
      x: `(N, *spatial, C)` or `(N, C, *spatial)`, with 1 to 3 spatial axes.
      size: The result's spatial size: an int, or one for each axis.
      method: `"nearest"`, `"linear"` or `"cubic"`, or another of JAX's and Torch's names for them,
        such as `"bilinear"` and `"nearest-exact"`.
      convention: `"jax"` or `"torch"`. They differ in how `"nearest"` rounds, in the cubic's
        coefficient and edges, and in the default of `antialias`.
      align_corners: Whether the first and last samples lie on the first and last pixels.
      antialias: Whether a shrinking axis widens its filter, so that every pixel counts. None is
        True for `"jax"` and False for `"torch"`. `"nearest"` has no filter.
      channel_axis: -1 or 1.
      implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run, except that
        XLA broadcasts pixels that are no multiple of 16 bytes, for `"nearest"` by whole factors.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> x = jnp.array([[[0.0], [3]]])
      >>> print(jax_ops.resize(x, 4).ravel())
      [0.   0.75 2.25 3.  ]
    """
    x, last = checks.floating("x", x), checks.channels_last(channel_axis)
    image = windows.spatial_shape("x", x.shape, last)
    listed = isinstance(size, Sequence | np.ndarray) and np.ndim(size) > 0
    sizes: Any = size if listed else (size,) * len(image)
    if len(sizes) != len(image):
        raise ValueError(
            f"size needs one entry for each of {len(image)} spatial axes, and none for the batch "
            f"or the channels, got {size!r}" + windows.batch_hint("x", len(sizes) == len(image) + 1)
        )
    own = _filter(method, convention, align_corners, antialias)
    options = resizing(own, "x", image, "size", sizes, last)
    if implementation is None and op.is_left_to_xla(options, x):
        implementation = "xla"
    return dispatch.run(op.describe(options), implementation, x)[0]


def _filter(method: Any, convention: Any, align_corners: Any, antialias: Any) -> Filter:
    if isinstance(method, jax.image.ResizeMethod):
        method = method.name.replace("_", "-")
    name = checks.choice("method", method, tuple(METHODS))
    torch = checks.choice("convention", convention, ("jax", "torch")) == "torch"
    return Filter(
        METHODS[name],
        "torch" if torch or name.endswith(("pytorch", "exact")) else "jax",
        checks.flag("align_corners", align_corners),
        not torch if antialias is None else checks.flag("antialias", antialias),
        centred=not (torch and name == "nearest"),
    )


def resizing(
    own: Filter, source: str, image: Sequence[Any], target: str, sizes: Sequence[Any], last: bool
) -> Resizing:
    """The checked options. `source` and `target` name the arguments that the sizes come from."""
    axes = tuple(
        Axis(
            own,
            checks.size(f"each spatial size of {source}", n, 1, geometry.LONGEST),
            checks.size(target, m, 1, geometry.LONGEST),
        )
        for n, m in zip(image, sizes, strict=True)
    )
    return Resizing(axes, last)
