import numpy as np

from tests.oracles.activations import point


def norm(
    x,
    scale=None,
    bias=None,
    residual=None,
    mean=None,
    variance=None,
    *,
    cotangent,
    groups=None,
    shift=None,
    activation="linear",
    alpha=None,
    add_last=False,
    epsilon=1e-5,
    channel_axis=-1,
    d_statistics=None,
):
    """`y`, the gradients of the arrays that are given, and the statistics.

    `groups=None` is batch norm, whose mean and variance may have cotangents too.
    """

    def by_channel(array):
        moved = np.moveaxis(np.float64(array), channel_axis, -1)
        return moved.reshape(len(x), int(np.prod(moved.shape[1:-1])), moved.shape[-1])

    def restored(array):
        return np.moveaxis(array.reshape(np.moveaxis(x, channel_axis, -1).shape), -1, channel_axis)

    def per_example(array, default):
        return np.broadcast_to(default if array is None else np.float64(array), rows.shape[::2])

    rows, g = by_channel(x), by_channel(cotangent)
    rows = rows + per_example(shift, 0.0)[:, None]
    batch, _, channels = rows.shape
    gain, offset = per_example(scale, 1.0)[:, None], per_example(bias, 0.0)[:, None]
    size = channels // (groups or channels)
    sets = [
        (slice(None) if groups is None else slice(n, n + 1), slice(None), slice(c, c + size))
        for n in range(1 if groups is None else batch)
        for c in range(0, channels, size)
    ]
    unit, used = np.zeros_like(rows), np.zeros((2, len(sets)))
    for i, own in enumerate(sets):
        if mean is not None:
            used[:, i] = mean[i], variance[i]
        elif rows[own].size:
            used[:, i] = rows[own].mean(), rows[own].var()
        unit[own] = (rows[own] - used[0, i]) / np.sqrt(used[1, i] + epsilon)
    added = 0 if residual is None else by_channel(residual)
    y, slope = point(activation, unit * gain + offset + (0 if add_last else added), alpha)
    y = y + added if add_last else y

    d_z, d_x = slope * g, np.zeros_like(rows)
    d_used = np.zeros_like(used) if d_statistics is None else np.float64(d_statistics)
    for i, own in enumerate(sets):
        d_unit, deviation = (d_z * gain)[own], np.sqrt(used[1, i] + epsilon)
        d_used[0, i] -= d_unit.sum() / deviation
        d_used[1, i] -= (d_unit * unit[own]).sum() / (2 * deviation**2)
        d_x[own] = d_unit / deviation
        if mean is None:
            d_x[own] += (d_used[0, i] + 2 * d_used[1, i] * (rows[own] - used[0, i])) / d_unit.size

    def of_parameter(terms, like):
        return terms.sum(1) if np.ndim(like) == 2 else terms.sum((0, 1))

    gradients = restored(d_x), of_parameter(d_z * unit, scale), of_parameter(d_z, bias)
    pairs = zip(
        (*gradients, of_parameter(d_x, shift), restored(g if add_last else d_z), *d_used),
        (x, scale, bias, shift, residual, mean, variance),
        strict=True,
    )
    return restored(y), [gradient for gradient, given in pairs if given is not None], used
