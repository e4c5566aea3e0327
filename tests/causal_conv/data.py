import numpy as np

import jax_ops
from tests.helpers import normal


def causal_conv(x, kernel, bias=None, ids=None, state=None, lengths=None, **options):
    """With every array positional, as the oracle takes them."""
    return jax_ops.causal_conv(
        x, kernel, bias, segment_ids=ids, state=state, lengths=lengths, **options
    )


def segment_ids(seed, shape, length=3):
    """Of sequences of about this length. An id comes back in every other one."""
    changes = np.random.default_rng(seed).random(shape) < 1 / length
    return (changes.cumsum(-1) % 2).astype("int32")


def arrays(seed, batch, dtype="float32", *, steps=6, channels=4, taps=3, length=3):
    """`x`, `kernel`, `bias`, `segment_ids` and `state`."""
    shapes = (batch, steps, channels), (taps, channels), (channels,), (batch, taps - 1, channels)
    x, kernel, bias, state = (normal(4 * seed + i, s, dtype) for i, s in enumerate(shapes))
    return x, kernel, bias, segment_ids(seed, (batch, steps), length), state
