import numpy as np
from hypothesis import strategies as st


@st.composite
def windows(draw):
    """An image's shape, a window's size, and its other options. The window fits."""
    rank = draw(st.sampled_from([2, 1, 3]))

    def each(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    size = each(3, 2, 1, *((4, 18) if rank == 1 else (4,) if rank == 2 else ()))
    stride, dilation = each(2, 1, 3, 4), each(1, 1, 2, 3)
    padding = tuple(zip(each(1, 0, 2, 4), each(2, 0, 1), strict=True))
    axes = zip(size, dilation, padding, each(3, 0, 1, 6), strict=True)
    image = tuple(max((k - 1) * d + 1 - sum(p) + more, 1) for k, d, p, more in axes)
    return image, size, {"stride": stride, "padding": padding, "dilation": dilation}


def planar(array):
    return np.moveaxis(array, -1, 1)


def planar_kernel(kernel):
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def planar_columns(columns, taps):
    split = columns.reshape(*columns.shape[:-1], taps, -1).swapaxes(-1, -2)
    return planar(split.reshape(columns.shape))
