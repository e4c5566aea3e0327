"""The fused loss, as a whole product and then the plain loss, in float64."""

import numpy as np

from tests.oracles.cross_entropy import cross_entropy


def linear_cross_entropy(hidden, kernel, labels, bias, *, cotangent, **options):
    hidden, kernel, bias = (np.asarray(a, np.float64) for a in (hidden, kernel, bias))
    loss, (d, *_) = cross_entropy(hidden @ kernel + bias, labels, cotangent=cotangent, **options)
    flat = d.reshape(-1, len(bias))
    return loss, (d @ kernel.T, hidden.reshape(-1, len(kernel)).T @ flat, flat.sum(0))
