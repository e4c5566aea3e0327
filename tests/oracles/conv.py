"""Convolutions, one tap at a time. Channels come last, and sums are in float64."""

import numpy as np

from tests.oracles.im2col import geometry, links_of


def _passes(image, kernel, features, groups, stride, padding, dilation):
    """Each of the three arrays, as made from the other two."""
    image, kernel, features = (np.asarray(a, np.float64) for a in (image, kernel, features))
    made = [np.zeros_like(a) for a in (image, kernel, features)]
    fan_in, fan_out = kernel.shape[-2], kernel.shape[-1] // groups
    low, shapes = np.array(padding)[:, 0], (image.shape[1:-1], features.shape[1:-1])
    for position, tap, pixel in links_of(*shapes, kernel.shape[:-2], stride, low, dilation):
        for g in range(groups):
            c, o = slice(g * fan_in, (g + 1) * fan_in), slice(g * fan_out, (g + 1) * fan_out)
            made[0][:, *pixel, c] += features[:, *position, o] @ kernel[*tap, :, o].T
            made[1][*tap, :, o] += image[:, *pixel, c].T @ features[:, *position, o]
            made[2][:, *position, o] += image[:, *pixel, c] @ kernel[*tap, :, o]
    return made


def _with_bias(y, gradients, bias, cotangent):
    if bias is None:
        return y, gradients
    d_bias = np.float64(cotangent).reshape(-1, len(bias)).sum(0)
    return y + np.float64(bias), (*gradients, d_bias)


def conv(x, kernel, bias=None, *, cotangent, groups, **window):
    assert list(cotangent.shape[1:-1]) == geometry(x.shape[1:-1], kernel.shape[:-2], **window)[0]
    d_x, d_kernel, y = _passes(x, kernel, cotangent, groups, **window)
    return _with_bias(y, (d_x, d_kernel), bias, cotangent)


def conv_transpose(x, kernel, bias=None, *, cotangent, groups, output_padding=0, **window):
    spans = (np.array(kernel.shape[:-2]) - 1) * window["dilation"] + 1
    whole = (np.array(x.shape[1:-1]) - 1) * window["stride"] + spans
    assert list(cotangent.shape[1:-1]) == list(
        whole - np.sum(window["padding"], 1) + output_padding
    )
    y, d_kernel, d_x = _passes(cotangent, kernel, x, groups, **window)
    return _with_bias(y, (d_x, d_kernel), bias, cotangent)
