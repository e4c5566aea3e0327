"""The activations from their definitions, in float64."""

import math

import numpy as np

# Each line's knots, its values there, and its slope on each piece.
LINES = {
    "linear": ([0], [0], [1, 1]),
    "relu": ([0], [0], [0, 1]),
    "relu6": ([0, 6], [0, 6], [0, 1, 0]),
    "hardtan": ([-1, 1], [-1, 1], [0, 1, 0]),
    "leaky": ([0], [0], [0.1, 1]),
    "maximum": ([0], [0], [0, 1]),
    "leaky_relu": ([0], [0], [0.01, 1]),
    "relie": ([0], [0], [0.01, 1]),
    "ramp": ([0], [0], [0.1, 1.1]),
    "lhtan": ([0, 1], [0, 1], [0.001, 1, 0.001]),
    "plse": ([-4, 4], [0, 1], [0.01, 0.125, 0.01]),
}
SLOPES_AT_KNOTS = {"plse": 0.125, "maximum": 0.5, "leaky_relu": 1}  # Else the first piece's.
SLOPES_AT_NAN = {name: slopes[0] for name, (_, _, slopes) in LINES.items()}
SLOPES_AT_NAN |= {"hardtan": 1, "plse": 0.125, "stair": 1}
NAMES = [*LINES, "stair", "logistic", "loggy", "tanh", "elu", "selu", "gelu", "swish", "mish"]
NAMES += ["hard_mish", "hard_swish", "gelu_exact"]


def _line(name, x, alpha):
    knots, values, slopes = LINES[name]
    slopes = slopes if alpha is None else [alpha, 1]
    piece = np.searchsorted(knots, x)
    knot, slope = np.maximum(piece - 1, 0), np.take(slopes, piece)
    rise = np.where(slope == 0, 0, slope * (x - np.take(knots, knot)))
    value = np.where((name == "hardtan") & (slope == 1), x, np.take(values, knot) + rise)
    return value, np.where(np.isin(x, knots), SLOPES_AT_KNOTS.get(name, slopes[0]), slope)


def _logistic(x):
    return 1 / (1 + np.exp(-x))


_erfc = np.vectorize(math.erfc, [float])


def _curve(name, x, alpha):
    if name == "stair":
        whole = np.floor(x)
        odd = whole % 2 == 1
        return np.where(odd, x - (whole + 1) / 2, whole / 2), odd & (x != whole)
    if name == "logistic":
        return _logistic(x), _logistic(x) * _logistic(-x)
    if name in ("tanh", "loggy"):
        rate = 1 if name == "tanh" else 0.5
        return np.tanh(rate * x), rate / np.cosh(rate * x) ** 2
    if name in ("elu", "selu"):
        outer, inner = (1, 1 if alpha is None else alpha) if name == "elu" else (1.0507, 1.6732)
        return outer * np.where(
            x >= 0, [x, np.ones_like(x)], [inner * np.expm1(x), inner * np.exp(x)]
        )
    if name in ("hard_mish", "hard_swish"):
        low, width = (-2, 2) if name == "hard_mish" else (-3, 6)
        gate = np.clip((x - low) / width, 0, 1)
        rising = (low < x) & (x < low + width)
        return np.where(gate == 0, 0, x * gate), np.where(rising, (2 * x - low) / width, gate)
    if name == "gelu_exact":
        gate, rate = _erfc(-x * 0.5**0.5) / 2, np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    elif name == "mish":
        softplus = np.logaddexp(x, 0)
        gate, rate = np.tanh(softplus), _logistic(x) / np.cosh(softplus) ** 2
    else:
        a, b = (1, 0) if name == "swish" else (2 * 0.797885, 2 * 0.035677)
        near = np.clip(x, -1e50, 1e50)
        z = a * near + b * near**3
        gate, rate = _logistic(z), _logistic(z) * _logistic(-z) * (a + 3 * b * near**2)
    return np.where(gate == 0, 0, x * gate), gate + np.where(rate == 0, 0, x * rate)


def point(name, x, alpha=None):
    """The value and the slope."""
    with np.errstate(all="ignore"):
        x = np.asarray(x, np.float64)
        value, slope = (_line if name in LINES else _curve)(name, x, alpha)
    at_nan = alpha if "leaky" in name and alpha is not None else SLOPES_AT_NAN.get(name, np.nan)
    return np.where(np.isnan(x), np.nan, value), np.where(np.isnan(x), at_nan, slope)


def activation(x, *, name, cotangent, alpha=None):
    value, slope = point(name, x, alpha)
    return value, (slope * np.float64(cotangent),)


def gated(a, b=None, *, name, cotangent, alpha=None, axis=-1):
    halves = np.split(a, 2, axis) if b is None else (a, b)
    value, slope = point(name, halves[0], alpha)
    other, g = np.float64(halves[1]), np.float64(cotangent)
    gradients = g * other * slope, g * value
    return value * other, (np.concatenate(gradients, axis),) if b is None else gradients


def scale_bias(x, scale, bias, *, name, cotangent, alpha=None, channel_axis=-1):
    x, g = (np.moveaxis(np.float64(a), channel_axis, -1) for a in (x, cotangent))
    value, slope = point(name, x * np.float64(scale) + np.float64(bias), alpha)
    d_z, others = g * slope, tuple(range(x.ndim - 1))
    y, d_x = (np.moveaxis(a, -1, channel_axis) for a in (value, d_z * np.float64(scale)))
    return y, (d_x, (d_z * x).sum(others), d_z.sum(others))


def normalize(x, *, cotangent, softmax, subtract_max=True, gradient="exact", channel_axis=-1):
    x, g = (np.moveaxis(np.float64(a), channel_axis, -1) for a in (x, cotangent))
    y, d_x = np.zeros_like(x), np.zeros_like(x)
    for pixel in np.ndindex(x.shape[:-1]):
        row, shifted = x[pixel], softmax and subtract_max
        parts = np.exp(row - row.max() * shifted) if softmax else np.maximum(row, 0)
        total = 1e-4 + parts.sum()
        y[pixel] = own = parts / total
        d_row = (g[pixel] - g[pixel] @ own) / total * (parts if softmax else row > 0)
        ties = row == row.max()
        d_x[pixel] = d_row - shifted * ties * d_row.sum() / ties.sum()
    if gradient == "darknet":
        d_x = g * (y * (1 - y) if softmax else np.where(y > 0, y, 1))
    return np.moveaxis(y, -1, channel_axis), (np.moveaxis(d_x, -1, channel_axis),)
