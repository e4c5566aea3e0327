"""Resizing, a weight at a time from exact places. Channels come last; sums are in float64."""

import math
from fractions import Fraction

import jax
import numpy as np

from tests.oracles import cross_entropy

HALF = Fraction(1, 2)


def _cubic(x, a):
    if x < 1:
        return (a + 2) * x**3 - (a + 3) * x**2 + 1
    return a * (x**3 - 5 * x**2 + 8 * x - 4) if x < 2 else 0


def _nearest(i, n, m, convention):
    """In float32, as Torch computes it, and as XLA compiles JAX's formula."""
    i, n, m = map(np.float32, (i, n, m))
    if convention == "torch":
        return int(i * (n / m))
    centre = (2 * i + 1) / 2
    return int(centre * n * (1 / m) if jax.__version_info__ >= (0, 12) else centre * (n * (1 / m)))


def matrix(n, m, method="linear", convention="jax", align_corners=False, antialias=None):
    """`(m, n)`, from `n` pixels to `m`."""
    if n == m:
        return np.eye(n)
    antialias = convention == "jax" if antialias is None else antialias
    step = Fraction(n, m)
    if align_corners:
        step = Fraction(n - 1, m - 1) if m > 1 else 0
    width = max(step, 1) if antialias else 1
    repeats_edges = method == "cubic" and convention == "torch" and not antialias
    result = np.zeros((m, n))
    for i in range(m):
        place = i * step if align_corners else (i + HALF) * step - HALF
        if method == "nearest":
            result[i, int(place + HALF) if align_corners else _nearest(i, n, m, convention)] = 1
            continue
        for j in range(math.floor(place - 2 * width), math.ceil(place + 2 * width)):
            x, a = abs(j - place) / Fraction(width), Fraction(-3 if repeats_edges else -2, 4)
            if repeats_edges or 0 <= j < n:
                result[i, min(max(j, 0), n - 1)] += (
                    max(1 - x, 0) if method == "linear" else _cubic(x, a)
                )
    return result / result.sum(1, keepdims=True)


@np.errstate(invalid="ignore")
def _apply(matrices, x):
    x = np.asarray(x, np.float64)
    for axis, own in enumerate(matrices, 1):
        x = np.moveaxis(x, axis, -1)
        x = np.stack([(x[..., row != 0] * row[row != 0]).sum(-1) for row in own], axis)
    return x


def _matrices(image, size, magnitudes=False, **options):
    found = [matrix(n, m, **options) for n, m in zip(image, size, strict=True)]
    return [np.abs(own) for own in found] if magnitudes else found


def resize(x, *, cotangent, **options):
    """To the cotangent's size. With `magnitudes`, the weights have no sign."""
    matrices = _matrices(x.shape[1:-1], cotangent.shape[1:-1], **options)
    return _apply(matrices, x), (_apply([own.T for own in matrices], cotangent),)


def resized_cross_entropy(logits, labels, *arrays, align_corners=False, **options):
    sizes = logits.shape[1:-1], labels.shape[1:]
    matrices = _matrices(*sizes, align_corners=align_corners, antialias=False)
    large = _apply(matrices, logits)
    loss, (gradient, *others) = cross_entropy.cross_entropy(large, labels, *arrays, **options)
    return loss, (_apply([own.T for own in matrices], gradient), *others)
