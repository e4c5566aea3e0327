"""Which pixels each result reads, and with what weights: the one place that knows the methods.

Along an axis, resizing is a product with a banded matrix. The references and the kernels both take
that matrix from here. Positions are fractions of integers, so that a weight is 0 exactly where it
should be, and the last pixel of a long axis is as accurate as the first.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.resize.options import Axis, Filter

LONGEST = 2**28  # Distances, counted in fractions of a pixel, then fit int32.
LONGEST_CONSTANT = 2**16  # The matrix of a longer axis is computed by the program.


class Band(NamedTuple):
    """Row `i` of a matrix has `weights[i]` from column `first[i]` on, and `first` never falls.

    A weight of 0 stands for no entry. The arrays are NumPy's where the axis is short and static.
    """

    first: Any
    weights: Any

    @property
    def taps(self) -> Any:
        return self.weights.shape[1]


def _line(axis: Axis) -> tuple[Any, Any, Any]:
    """Result `i` lies at `(step * i + start) / unit`, where pixel `j` of the source lies at `j`."""
    n, m, own = axis.source, axis.target, axis.filter
    if own.align_corners:
        unit = jax.core.max_dim(m - 1, 1)
        return 2 * (n - 1) * jax.core.min_dim(m - 1, 1), 0, 2 * unit
    return 2 * n, n - m if own.centred else -m, 2 * m


def _divide(xp: ModuleType, terms: list[tuple[Any, Any]], divisor: Any) -> tuple[Any, Any]:
    """`divmod` of a sum of products that may overflow int32, but stays below 2**50.

    float32 gives the quotient roughly. What that leaves is small, so wrapping sums give it exactly.
    """
    rough = sum(a.astype("float32") * b.astype("float32") for a, b in terms)
    quotient = (rough / divisor.astype("float32")).astype("int32")
    more, rest = xp.divmod(sum(a * b for a, b in terms) - quotient * divisor, divisor)
    return quotient + more, rest


def _positions(xp: ModuleType, count: Any, step: Any, start: Any, unit: Any) -> tuple[Any, Any]:
    """`divmod(step * i + start, unit)` for each `i`, without the int64 that JAX may lack."""
    radix, one = xp.full(1, 2**14, "int32"), xp.ones(1, "int32")
    high, low = xp.divmod(xp.arange(count, dtype="int32"), radix)
    coarse, rest = _divide(xp, [(high, step)], unit)
    fine, rest = _divide(xp, [(rest, radix), (low, step), (start, one)], unit)
    return coarse * radix + fine, rest


def _rounds_down(xp: ModuleType, axis: Axis, index: Any) -> Any:
    """For results midway between pixel `index` and the one before: whether they take the latter.

    JAX and Torch leave that to a float32 product. It decides whole rows of an image, so it is
    repeated here, as far as float32 can count pixels.
    """
    n, m = (xp.full(1, size, "float32") for size in (axis.source, axis.target))
    place = xp.arange(axis.target, dtype="float32") + (0.5 if axis.filter.centred else 0.0)
    if axis.filter.convention == "torch":
        sample = place * (n / m)
    else:  # As XLA compiles `place * n / m`. Before JAX 0.12 it joins the two constants.
        sample = place * (n * (1 / m)) if jax.__version_info__ < (0, 12) else place * n * (1 / m)
    return (sample < index.astype("float32")) & (index < 2**22) & (place < 2**22)


def _clamps(own: Filter) -> bool:
    """Whether it is Torch's sharper cubic, which repeats the edge where others leave taps out."""
    return own.method == "cubic" and own.convention == "torch" and not own.antialias


def _profile(xp: ModuleType, own: Filter, distance: Any, width: Any, real: Any) -> Any:
    """The weight at `distance / width`. In factors, its roots are exact."""
    x, past_one, past_two = (
        (distance - n * width).astype(real) / width.astype(real) for n in range(3)
    )
    if own.method == "linear":
        return xp.maximum(-past_one, 0)
    a = -0.75 if _clamps(own) else -0.5
    outer = xp.where(past_two < 0, a * past_one * past_two**2, 0)
    return xp.where(past_one < 0, past_one * ((a + 2) * x * x - x - 1), outer)


def _rows(xp: ModuleType, axis: Axis, real: Any) -> tuple[Band, Any, Any]:
    """The matrix, the last column of each row, and a bound on the rows that share a column."""
    own, n, m, line = axis.filter, axis.source, axis.target, _line(axis)
    radius = 2 if own.method == "cubic" else 1
    widens = own.antialias and own.method != "nearest"
    reach = jax.core.max_dim(line[0], line[2]) if widens else line[2]
    span = reach if own.method == "nearest" else 2 * radius * reach
    sharing = -(-span // jax.core.max_dim(line[0], 1))

    step, start, unit, width = (xp.full(1, value, "int32") for value in (*line, reach))
    if own.method == "nearest":
        index, rest = _positions(xp, m, step, start + unit // 2, unit)
        if not own.align_corners:
            index = xp.where((rest == 0) & _rounds_down(xp, axis, index), index - 1, index)
            sharing += 1
        return Band(index, xp.ones((m, 1), real)), index, sharing

    below, rest = _positions(xp, m, step, start, unit)
    first = xp.maximum(below + (rest - radius * width) // unit + 1, 0)
    last = xp.minimum(below + (rest + radius * width - 1) // unit, xp.full(1, n - 1, "int32"))

    def weight(column: Any) -> Any:
        distance = xp.abs((column - below[:, None]) * unit[None] - rest[:, None])
        return _profile(xp, own, distance, width[None], real)

    taps = jax.core.min_dim(-(-span // line[2]), n)
    columns = first[:, None] + xp.arange(taps, dtype="int32")[None]
    weights = xp.where(columns <= last[:, None], weight(xp.minimum(columns, last[:, None])), 0)
    if _clamps(own):
        for edge, outward in (0, -1), (n - 1, 1):
            for beyond in edge + outward, edge + 2 * outward:
                extra = weight(xp.full((1, 1), beyond, "int32"))
                weights += xp.where(columns == xp.full((1, 1), edge, "int32"), extra, 0)
    return Band(first, weights / weights.sum(1, keepdims=True)), last, sharing


def count_below(rising: Any, bounds: Any) -> Any:
    """For each integer from 0 up to `bounds`, how many of `rising` are less."""
    if isinstance(rising, np.ndarray):
        return np.searchsorted(rising, np.arange(bounds)).astype("int32")
    bound, length = jnp.arange(bounds, dtype="int32"), jnp.int32(rising.shape[0])

    # `jnp.searchsorted` takes no symbolic length.
    def bisect(step: jax.Array, count: jax.Array) -> jax.Array:
        more = jnp.minimum(count + (LONGEST >> step), length)
        return jnp.where(rising[more - 1] < bound, more, count)

    steps = jnp.int32(LONGEST.bit_length())
    return jax.lax.fori_loop(jnp.int32(0), steps, bisect, jnp.zeros_like(bound))


def _matrix(xp: ModuleType, axis: Axis, real: Any) -> Band:
    rows, last, sharing = _rows(xp, axis, real)
    if not axis.adjoint:
        return rows
    column, end = xp.arange(axis.source, dtype="int32"), xp.full((1, 1), axis.target - 1, "int32")
    first = xp.minimum(count_below(last, axis.source), end[0])
    wanted = first[:, None] + xp.arange(jax.core.min_dim(sharing, axis.target), dtype="int32")[None]
    row = xp.minimum(wanted, end)
    tap = column[:, None] - rows.first[row]
    inside = xp.clip(tap, 0, xp.full((1, 1), rows.taps - 1, "int32"))
    return Band(first, xp.where((wanted == row) & (tap == inside), rows.weights[row, inside], 0))


def _inside(xp: ModuleType, band: Band, columns: Any) -> Band:
    """The same matrix, with no tap past the last column."""
    first = xp.minimum(band.first, xp.full(1, columns - band.taps, "int32"))
    tap = xp.arange(band.taps, dtype="int32")[None] - (band.first - first)[:, None]
    return Band(
        first, xp.where(tap < 0, 0, xp.take_along_axis(band.weights, xp.maximum(tap, 0), 1))
    )


@functools.lru_cache(maxsize=256)
def _constant(axis: Axis, real: np.dtype) -> Band:
    first, weights = _matrix(np, axis, np.float64)
    taps = np.flatnonzero(weights.any(0))[-1] + 1
    return _inside(np, Band(first, weights[:, :taps].astype(real)), axis.sizes[0])


def is_constant(axis: Axis) -> bool:
    return all(isinstance(n, int) and n <= LONGEST_CONSTANT for n in axis.sizes)


def band(axis: Axis, real: np.dtype) -> Band:
    """The axis's matrix. It or its transpose has at most four taps."""
    if is_constant(axis):
        return _constant(axis, real)
    return _inside(jnp, _matrix(jnp, axis, real), axis.sizes[0])


def cells(axis: Axis, real: np.dtype) -> tuple[Any, Any]:
    """For a plain `"linear"`: the pixel before each result, and weights for it and the next.

    The first weight is never 0. The second is, where there is no next pixel.
    """
    xp = np if is_constant(axis) else jnp
    (first, weights), last, _ = _rows(xp, axis, np.float64 if xp is np else real)
    return first, xp.stack([weights[:, 0], xp.where(last > first, weights[:, -1], 0)], 1).astype(
        real
    )


def repeats(axis: Axis) -> bool:
    """Whether the axis, or its transpose, only repeats each pixel a whole number of times."""
    if axis.filter.method != "nearest" or not is_constant(axis) or axis.target % axis.source:
        return False
    index = band(axis.transposed if axis.adjoint else axis, np.dtype("float32")).first
    return np.array_equal(index, np.arange(axis.target) // (axis.target // axis.source))
