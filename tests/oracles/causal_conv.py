"""The causal convolution from its definition, one step and one tap at a time, in float64."""

import numpy as np

from tests.oracles.activations import point


def _sequence_starts(ids, steps, oldest):
    """For each step of a row, the first step of its sequence. The state has negative steps."""
    starts = [oldest]
    for t in range(1, steps):
        starts.append(t if ids is not None and ids[t] != ids[t - 1] else starts[-1])
    return starts


def causal_conv(
    x, kernel, bias=None, ids=None, state=None, lengths=None, *, cotangent, activation="linear"
):
    """The result and the gradients. With a pair of cotangents, the next state is a result too."""
    (batch, steps, channels), lags = x.shape, len(kernel) - 1
    paired = isinstance(cotangent, tuple | list)
    d_y, d_kept = map(np.float64, cotangent) if paired else (np.float64(cotangent), None)
    before = np.zeros((batch, lags, channels)) if state is None else np.float64(state)
    inputs = np.concatenate([before, np.float64(x)], 1)  # Step t lies at t + lags.
    taps = np.float64(kernel).reshape(lags + 1, channels)
    y, kept = np.zeros(x.shape), np.zeros(before.shape)
    d_inputs, d_taps, d_bias = np.zeros(inputs.shape), np.zeros(taps.shape), np.zeros(channels)

    for n in range(batch):
        starts = _sequence_starts(
            None if ids is None else ids[n], steps, -lags * (state is not None)
        )
        for t in range(steps):
            seen = [j for j in range(lags + 1) if t - lags + j >= starts[t]]
            z = sum(taps[j] * inputs[n, t + j] for j in seen)
            y[n, t], slope = point(activation, z if bias is None else z + np.float64(bias))
            d_z = slope * d_y[n, t]
            d_bias += d_z
            for j in seen:
                d_taps[j] += d_z * inputs[n, t + j]
                d_inputs[n, t + j] += d_z * taps[j]
        length = steps if lengths is None else int(lengths[n])
        if not 0 <= length <= steps:
            kept[n] = np.nan
            continue
        for j in range(lags):
            if paired and length - lags + j >= starts[max(length - 1, 0)]:
                kept[n, j] = inputs[n, length + j]
                d_inputs[n, length + j] += d_kept[n, j]

    gradients = d_inputs[:, lags:], d_taps.reshape(kernel.shape), d_bias, d_inputs[:, :lags]
    pairs = zip(gradients, (x, kernel, bias, state), strict=True)
    return (y, kept) if paired else y, tuple(g for g, given in pairs if given is not None)
