import jax.numpy as jnp
import numpy as np

from tests import expect, oracles
from tests.helpers import normal


def ties(seed, shape, dtype="float32", special=0.0):
    """Few distinct values, of which the share `special` are NaN or infinite."""
    rng = np.random.default_rng(seed)
    values = rng.choice([-2.5, -1, -0.0, 0, 1], shape)
    others = rng.choice([np.nan, np.inf, *[-np.inf] * 6], shape)
    return np.where(rng.random(shape) < special, others, values).astype(jnp.dtype(dtype))


def image(shape, dtype, axis):
    return (np.moveaxis(normal(0, shape, dtype), -1, axis),)


def maximum_terms(x, *, cotangent, truth):
    """The result is exact, and the gradient sums cotangents."""
    y, gradients = truth(x, cotangent=cotangent)
    _, sizes = truth(x, cotangent=np.abs(cotangent))
    return expect.summed((y, gradients), (np.zeros(y.shape), sizes))


TERMS = {"max_pool": maximum_terms, "avg_pool": expect.multilinear}


def expected(name, x, cotangent, **window):
    def truth(x, cotangent):
        return getattr(oracles.pool, name)(x, cotangent=cotangent, **window)

    return TERMS[name](x, cotangent=cotangent, truth=truth)
