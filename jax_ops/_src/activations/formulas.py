"""Each activation's value and slope. ffi/activations/formulas.cuh has them in CUDA.

None takes more than one exponential and one division, and XLA removes whichever of the two results
is not used. Comparisons are written so that NaN reaches the value. A piecewise linear function has
a finite slope there, which is that of `jax.nn` if it has the function. Each side of a `where` is
smooth, so that JAX can differentiate a slope again.

Accuracy in the tails costs time. On a GPU, the instructions for the lower tail limit `gelu` and
`gelu_exact`. On a CPU, `gelu` is slower than `jax.nn`'s because the exponential's argument needs
more than float32's precision. `tanh` is slower because its value and slope each take an exponential
and a division: XLA's own is an approximation, and `1 - y**2` cancels in the tails.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAMES = (
    *("linear", "logistic", "loggy", "tanh", "relu", "relu6", "hardtan", "leaky", "relie"),
    *("ramp", "lhtan", "plse", "stair", "elu", "selu", "gelu", "swish", "mish"),
    *("hard_mish", "hard_swish", "gelu_exact", "maximum", "leaky_relu"),
)
ALIASES = {"silu": "swish", "sigmoid": "logistic", "revleaky": "leaky"}
# Those that take an alpha, and its default.
ALPHAS = {"leaky": 0.1, "leaky_relu": 0.01, "elu": 1.0}
# Those whose slope takes an exponential.
CURVED = ("logistic", "loggy", "tanh", "elu", "selu", "gelu", "swish", "mish", "gelu_exact")
FLAT = ("relu", "relu6", "hardtan", "stair")  # Those whose slope is either 0 or 1.
COARSE = ("gelu_exact",)  # Those whose slope for a half type is far less accurate than float32.
FAR = 800  # From minus this on, the exponential is 0 in every dtype.
GELU = 2 * 0.797885, 2 * 0.035677
# For `gelu_exact` in float32: minimax polynomials in w = a / (a + 2) for a = |x| up to 15, from the
# highest power down. With e = exp(-a**2 / 2), the normal distribution's tail is e * TAIL / (a + 2),
# and the slope at -a is e * SLOPE * (ROOT - a). Both are within a relative 2**-24.
TAIL = (
    *(-0.07792653, 0.4040991, -0.75706637, 0.6738402, -0.40005767, 0.17727551, 0.07795267),
    *(0.08834132, -0.19173332, -0.5957652, 1.0),
)
SLOPE = (
    *(0.010932523, -0.020416867, 0.001039885, -0.005258709, 0.013332529, 0.050653756),
    *(0.036893684, -0.35330468, 0.665078),
)
ROOT = 0.7517915246935644
# In half types, XLA's loop has no time for so many terms. These are in 1 / (a + 4), for a up to 14.
# The tail is e * SHORT_TAIL, and the slope e * SHORT_SLOPE * (ROOT - a), within a relative 2**-14.
SHORT_TAIL = 254.73066, -31.614904, 12.847614, 1.1289717, 0.41457345, -0.00019952548
SHORT_SLOPE = 44.011364, -7.2828654, 2.4463722, 0.21233463, 0.40094201


class Point(NamedTuple):
    value: Any
    slope: Any


def value(name: str, alpha: float, dtype: Any, x: jax.Array) -> jax.Array:
    """At `x` of float32 or more, for a result that will be rounded to `dtype`."""
    return getattr(_Formulas(jnp.dtype(dtype).itemsize, 0, alpha), name)(x).value


def slope(name: str, alpha: float, dtype: Any, x: jax.Array) -> jax.Array:
    found = getattr(_Formulas(jnp.dtype(dtype).itemsize, 1, alpha), name)(x).slope
    return jnp.asarray(found, x.dtype)


def tangent(name: str, alpha: float, dtype: Any, x: jax.Array, change: jax.Array) -> jax.Array:
    """The slope times `change`. A flat piece passes nothing on, not even NaN."""
    found = slope(name, alpha, dtype, x)
    return jnp.where(found > 0, change, 0) if name in FLAT else found * change


class _Power(NamedTuple):
    """An exponential as `scaled / lift`, so that a subnormal one keeps its bits for a product."""

    scaled: jax.Array
    lift: Any
    unit: Any  # 1 / lift


class _Formulas(NamedTuple):
    """
    Attributes:
      itemsize: Arithmetic is as accurate as a result of so many bytes deserves.
      variant: Changes how a costly term is scaled or clipped. If value and slope shared one, XLA
        would keep it in memory between the passes, which takes longer than to compute it again.
      alpha: For the names in `ALPHAS`.
    """

    itemsize: int
    variant: int
    alpha: float

    def linear(self, x: jax.Array) -> Point:
        return Point(x, jnp.ones_like(x))

    def relu(self, x: jax.Array) -> Point:
        return Point(jnp.maximum(x, 0), x > 0)

    def relu6(self, x: jax.Array) -> Point:
        return Point(jnp.clip(x, 0, 6), (x > 0) & (x < 6))

    def hardtan(self, x: jax.Array) -> Point:
        return Point(jnp.clip(x, -1, 1), ~(abs(x) >= 1))

    def leaky(self, x: jax.Array) -> Point:
        return _bent(x, self.alpha, 1)

    def maximum(self, x: jax.Array) -> Point:
        return Point(jnp.maximum(x, 0), jnp.where(x == 0, 0.5, (x > 0).astype(x.dtype)))

    def leaky_relu(self, x: jax.Array) -> Point:
        return _pick(x >= 0, Point(x, 1), Point(self.alpha * x, self.alpha))

    def relie(self, x: jax.Array) -> Point:
        return _bent(x, 0.01, 1)

    def ramp(self, x: jax.Array) -> Point:
        return _bent(x, 0.1, 1.1)

    def lhtan(self, x: jax.Array) -> Point:
        return _pick(x >= 1, Point(1 + 0.001 * (x - 1), 0.001), _bent(x, 0.001, 1))

    def plse(self, x: jax.Array) -> Point:
        upper = _pick(x > 4, Point(1 + 0.01 * (x - 4), 0.01), Point(0.125 * (x + 4), 0.125))
        return _pick(x < -4, Point(0.01 * (x + 4), 0.01), upper)

    def stair(self, x: jax.Array) -> Point:
        whole = jnp.floor(x)
        half = jnp.floor(whole / 2)
        return _pick(whole == 2 * half, Point(half, False), Point(x - (half + 1), x != whole))

    def hard_mish(self, x: jax.Array) -> Point:
        return _hard_gated(x, -2, 0)

    def hard_swish(self, x: jax.Array) -> Point:
        return _hard_gated(x, -3, 3)

    def elu(self, x: jax.Array) -> Point:
        return self.exponential_unit(x, self.alpha, 1)

    def selu(self, x: jax.Array) -> Point:
        return self.exponential_unit(x, 1.0507 * 1.6732, 1.0507)

    def logistic(self, x: jax.Array) -> Point:
        scaled, lift, _ = self.power(-abs(x))  # XLA would store a comparison that is used twice.
        inverse = self.inverse(lift + scaled)
        return Point(jnp.where(x < 0, scaled, lift) * inverse, scaled * (lift * inverse) * inverse)

    def tanh(self, x: jax.Array, rate: float = 1) -> Point:
        """Of `rate * x`. XLA's own is an approximation, which is good enough for half types."""
        t = abs(x) * (-2 * rate)
        m = self.expm1(t)
        found = jnp.tanh(rate * x) if self.itemsize == 2 else jnp.where(x < 0, m, -m) / (2 + m)
        return Point(found, 4 * rate * self.logistic(t).slope)

    def loggy(self, x: jax.Array) -> Point:
        return self.tanh(x, 0.5)

    def swish(self, x: jax.Array) -> Point:
        near = jnp.clip(x, -FAR, 40)
        return self.gated(x, 40, near, self.power(near), 1)

    def gelu(self, x: jax.Array) -> Point:
        (a, b), near = GELU, jnp.clip(x, -30 - self.variant, 7.5)
        if self.itemsize == 4:  # The argument reaches -100, where its rounding costs seven bits.
            z, lost = _gelu_argument(near)
            power = self.power(z)
            power = power._replace(scaled=power.scaled + power.scaled * lost)
        else:
            power = self.power(near * (a + b * (near * near)))
        return self.gated(x, 7.5, near, power, a + 3 * b * (near * near))

    def gelu_exact(self, x: jax.Array) -> Point:
        """Below float64, `erfc` would magnify its argument's rounding up to 200 times."""
        if self.itemsize == 8:
            near = jnp.clip(x, -40 - self.variant, 40)
            gate, density = _erfc(near * -math.sqrt(0.5)) / 2, jnp.exp(near * near / -2)
            slope = gate + near * density * (1 / math.sqrt(2 * math.pi))
            return Point(jnp.where(x > 40, x, near * gate), slope)
        a = jnp.minimum(abs(x), 16 + self.variant)
        if self.itemsize == 2:
            (scaled, _, unit), w = self.power(a * a / -2), 1 / (a + 4)
            tail = _polynomial([unit * c for c in SHORT_TAIL], w)
            slope = (ROOT - a) * _polynomial([unit * c for c in SHORT_SLOPE], w) * scaled
            upper = Point(x * (1 - scaled * tail), 1 - slope)
            return _pick(x < 0, Point(-(a * scaled) * tail, slope), upper)
        z, lost = _gaussian_argument(a)
        scaled, _, unit = self.power(z)
        scaled += scaled * lost
        inverse = 1 / (a + 2)
        w = a * inverse
        tail, slope = _polynomial(TAIL, w) * scaled, _polynomial(SLOPE, w) * scaled
        slope = _minus(ROOT, a) * slope * unit
        upper = Point(x * (1 - inverse * tail * unit), 1 - slope)
        return _pick(x < 0, Point(-(w * tail) * unit, slope), upper)

    def mish(self, x: jax.Array) -> Point:
        """With `e = exp(x)`, `tanh(softplus(x))` is `e * (e + 2) / (e * (e + 2) + 2)`."""
        near = jnp.clip(x, -FAR, 20)
        e, lift, _ = self.power(near)
        upper, two = e * (e + 2 * lift), 2 * lift * lift
        found = jnp.where(x > 20, x, near * upper * self.inverse(upper + two))
        # The divisor as a sum of squares uses `e` less often, so XLA keeps fewer terms in memory.
        # In this order no product underflows when JAX differentiates the slope again.
        more = e + lift
        inverse = 1 / (more * more + lift * lift)
        slope = e * ((more + lift) * inverse + 2 * near * (more * inverse) * (two * inverse))
        return Point(found, slope)

    def gated(self, x: jax.Array, bound: float, near: jax.Array, power: _Power, rate: Any) -> Point:
        """x times the logistic function of an exponent of slope `rate`, and x past the bound."""
        upper, lower = near * power.scaled, power.lift + power.scaled
        inverse = self.inverse(lower)
        slope = power.scaled * (1 + near * rate * (power.lift * inverse)) * inverse
        # If the value has two readers, XLA stores one quotient, but both factors of a product.
        found = upper * inverse if self.itemsize == 2 else upper / lower
        return Point(jnp.where(x > bound, x, found), slope)

    def inverse(self, t: jax.Array) -> jax.Array:
        """A root takes fewer instructions. Slopes, of which some cross zero, keep the division."""
        return lax.rsqrt(t) ** 2 if self.itemsize == 2 and self.variant == 0 else 1 / t

    def power(self, t: jax.Array) -> _Power:
        if self.itemsize == 2:  # The rounding of this sum is far below that of the result.
            shift = 8 + self.variant
            return _Power(jnp.exp(t + shift), math.exp(shift), math.exp(-shift))
        deep, one = t < -64 - self.variant, jnp.ones_like(t)
        lift, unit = (jnp.where(deep, math.exp(n), one) for n in (32, -32))
        return _Power(jnp.exp(jnp.where(deep, t + 32, t)), lift, unit)

    def expm1(self, t: jax.Array) -> jax.Array:
        """For `t <= 0`. In float32, XLA's own is built on an approximate `tanh`."""
        if self.itemsize == 8:
            return jnp.expm1(t)
        if self.itemsize == 2:
            near = jnp.maximum(t, -1)
            return jnp.where(t > -0.02, near + near * (near * 0.5), jnp.exp(t) - 1)
        scale, r = _octave(jnp.maximum(t, -20))
        series = _polynomial([1 / math.factorial(n) for n in range(7, 1, -1)], r)
        return scale * (r + r * (r * series)) + (scale - 1)

    def exponential_unit(self, x: jax.Array, below: float, above: float) -> Point:
        t = jnp.minimum(x, 0)
        scaled, _, unit = self.power(t)
        lower = Point(below * self.expm1(t), scaled * (below * unit))
        return _pick(x >= 0, Point(above * x, above), lower)


def _pick(condition: jax.Array, chosen: Point, other: Point) -> Point:
    return Point(*(jnp.where(condition, a, b) for a, b in zip(chosen, other, strict=True)))


def _bent(x: jax.Array, below: float, above: float) -> Point:
    return _pick(x > 0, Point(above * x, above), Point(below * x, below))


def _hard_gated(x: jax.Array, low: float, high: float) -> Point:
    """x times a gate that rises in a line from 0 at `low` to 1 at `high`."""
    rate = 1 / (high - low)
    middle = Point(x * ((x - low) * rate), (2 * x - low) * rate)
    return _pick(x <= low, Point(0, 0), _pick(x >= high, Point(x, 1), middle))


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _erfc(t: jax.Array) -> jax.Array:
    """In float64. Below 1 XLA's is `1 - erf(t)`, which cancels, so there it is a series at 1."""
    series = [math.erfc(1), -2 / (math.e * math.sqrt(math.pi))]
    for n in range(22):  # Since erfc'' = -2 * t * erfc'.
        series.append(-2 * ((n + 1) * series[-1] + n * series[-2]) / ((n + 1) * (n + 2)))
    return jnp.where((t > 0.5) & (t < 1), _polynomial(series[::-1], t - 1), lax.erfc(t))


def _minus(number: float, x: jax.Array) -> jax.Array:
    """`number - x` in float32, accurate near 0 too. XLA would merge a constant correction."""
    short = float(np.float32(number))
    return (short - x) + x * ((number - short) / short)


def _leading(x: jax.Array, bits: int) -> jax.Array:
    """The first bits of a float32, as a constant."""
    whole = lax.bitcast_convert_type(lax.stop_gradient(x), "int32")
    return lax.bitcast_convert_type(whole & -(1 << 24 - bits), "float32")


def _octave(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`2**k` and `r` in float32, where `t = k * log(2) + r` and `r` is as small as can be."""
    shift = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in the last bits.
    bits = lax.bitcast_convert_type(lax.stop_gradient(t) * (1 / math.log(2)) + shift, "int32")
    k = bits - shift.view("int32")
    short, whole = 355 / 512, k.astype(t.dtype)  # Their product is exact.
    r = (t - whole * short) - whole * (math.log(2) - short)
    return lax.bitcast_convert_type(k + 127 << 23, "float32"), r


def _gaussian_argument(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`-x**2 / 2` and its rounding error, in float32."""
    head = _leading(x, 12)
    first, rest = head * head / -2, (x - head) * (x + head) / -2
    z = first + rest
    return z, rest - (z - first)


def _gelu_argument(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a * x + b * x**3` and its rounding error, from float32 products that are exact."""
    a, b = GELU
    short_a, short_b = round(a * 2**11) / 2**11, round(b * 2**15) / 2**15  # Of 12 bits.
    head = _leading(x, 8)
    cube = head * head * head
    short_cube = _leading(cube, 12)
    first, third = short_a * head, short_b * short_cube
    rest = (a - short_a) * head + short_b * (cube - short_cube) + (b - short_b) * cube
    rest += (x - head) * (a + b * (x * x + x * head + head * head))
    total, swap = first + third, jnp.abs(third) > jnp.abs(first)
    rest += jnp.where(swap, first - (total - third), third - (total - first))
    z = total + rest
    return z, rest - (z - total)
