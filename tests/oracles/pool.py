"""Pooling, one window at a time. Channels come last, and sums are in float64."""

import itertools

import numpy as np


def _starts(n, span, stride, low, high, ceil_mode):
    starts = list(range(-low, n + high - span + 1, stride))
    if ceil_mode and starts[-1] + span < n + high and starts[-1] + stride < n:
        starts.append(starts[-1] + stride)
    return starts


def _windows(image, size, stride, padding, dilation, ceil_mode):
    """The result's shape, and each window's pixels in row-major order and its padded size."""
    axes = []
    for n, k, s, (low, high), d in zip(image, size, stride, padding, dilation, strict=True):
        starts = _starts(n, (k - 1) * d + 1, s, low, high, ceil_mode)
        axes.append([[at for at in range(a, a + k * d, d) if at < n + high] for a in starts])
    shape, windows = tuple(map(len, axes)), []
    for position, sides in zip(np.ndindex(*shape), itertools.product(*axes), strict=True):
        inside = [[at for at in side if 0 <= at < n] for side, n in zip(sides, image, strict=True)]
        windows.append((position, list(itertools.product(*inside)), np.prod(list(map(len, sides)))))
    return shape, windows


def max_pool(x, *, cotangent, size, stride, padding, dilation, ceil_mode=False):
    x, cotangent = np.float64(x), np.float64(cotangent)
    shape, windows = _windows(x.shape[1:-1], size, stride, padding, dilation, ceil_mode)
    y, gradient = np.full((len(x), *shape, x.shape[-1]), -np.inf), np.zeros(x.shape)
    for position, pixels, _ in windows:
        best, winner = y[:, *position], np.zeros((len(x), x.shape[-1]), int)
        for i, pixel in enumerate(pixels):
            wins = ~np.isnan(best) & ((x[:, *pixel] > best) | np.isnan(x[:, *pixel]))
            best[wins], winner[wins] = x[:, *pixel][wins], i
        for i, pixel in enumerate(pixels):
            gradient[:, *pixel] += np.where(winner == i, cotangent[:, *position], 0)
    return y, (gradient,)


def avg_pool(x, *, cotangent, size, stride, padding, ceil_mode=False, count_include_pad=True):
    x, cotangent = np.float64(x), np.float64(cotangent)
    shape, windows = _windows(x.shape[1:-1], size, stride, padding, [1] * len(size), ceil_mode)
    y, gradient = np.zeros((len(x), *shape, x.shape[-1])), np.zeros(x.shape)
    for position, pixels, padded in windows:
        divisor = padded if count_include_pad else len(pixels)
        for pixel in pixels:
            y[:, *position] += x[:, *pixel] / divisor
            gradient[:, *pixel] += cotangent[:, *position] / divisor
    return y, (gradient,)
