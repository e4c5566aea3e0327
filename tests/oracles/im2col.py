"""Patches, one tap at a time. Channels come last, and sums are in float64."""

import numpy as np


def links_of(image, positions, size, stride, low, dilation):
    """Each position and tap, with the pixel that it sees unless that is padding."""
    for position in np.ndindex(*positions):
        for tap in np.ndindex(*size):
            pixel = np.multiply(position, stride) + np.multiply(tap, dilation) - low
            if np.all((pixel >= 0) & (pixel < image)):
                yield position, tap, tuple(pixel)


def geometry(image, size, stride, padding, dilation):
    positions = [
        len(range(0, low + n + high - (k - 1) * d, s))
        for n, k, s, (low, high), d in zip(image, size, stride, padding, dilation, strict=True)
    ]
    return positions, links_of(image, positions, size, stride, np.array(padding)[:, 0], dilation)


def _unfold(x, size, **window):
    positions, links = geometry(x.shape[1:-1], size, **window)
    columns = np.zeros((len(x), *positions, *size, x.shape[-1]))
    for position, tap, pixel in links:
        columns[:, *position, *tap] = x[:, *pixel]
    return columns.reshape(len(x), *positions, np.prod(size) * x.shape[-1])


def _fold(columns, image, size, **window):
    positions, links = geometry(image, size, **window)
    x = np.zeros((len(columns), *image, columns.shape[-1] // np.prod(size)))
    columns = np.float64(columns).reshape(len(x), *positions, *size, x.shape[-1])
    for position, tap, pixel in links:
        x[:, *pixel] += columns[:, *position, *tap]
    return x


def im2col(x, *, cotangent, size, **window):
    return _unfold(x, size, **window), (_fold(cotangent, x.shape[1:-1], size, **window),)


def col2im(columns, *, cotangent, size, **window):
    image = cotangent.shape[1:-1]
    return _fold(columns, image, size, **window), (_unfold(cotangent, size, **window),)
