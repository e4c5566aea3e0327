import functools

import jax.numpy as jnp

from jax_ops._src.normed_conv import rule
from tests.normed_conv.data import Layer
from tests.paths.case import Case


def normalised(layer, *arrays, implementation):
    """One array that depends on all results."""
    y, *others = layer(*arrays, implementation=implementation)
    if layer.measures:
        y = (y - others[-2]) / jnp.sqrt(others[-1] + 1)
    return jnp.concatenate([array.ravel() for array in (y, *others[: layer.keeps])])


def case(label, *args, activation="swish", **options):
    layer = Layer(*args, activation=activation, **options)

    def terms(*arrays, cotangent, truth):
        return layer.rounded(truth(*arrays, cotangent=cotangent))

    op = functools.partial(normalised, layer)
    return Case(f"normed_conv {label}", op, lambda: layer.noise()[1:], terms=terms)


def cases():
    if not rule.is_available():
        return
    yield case("pointwise", (4, 150, 150, 24), 40)
    yield case("no norm before", (2, 14, 14, 16), 200, activation=None)
    yield case("no norm behind", (2, 14, 14, 96), 24, measures=False, dtype="float16")
    yield case("wide with a residual", (4, 28, 28, 512), 128, residual="first", keeps=True)
    yield case("joined", (2, 20, 20, 64), 32, split=24, activation="mish", reversed=True)
    yield case("a window", (2, 20, 150, 32), 64, 3, residual="last", keeps=True)
    yield case("two warpgroups", (6, 100, 150, 32), 64, 3, activation=None, measures=False)
    yield case("a strided window", (2, 21, 20, 32), 24, 3, 2, activation="gelu")
    for size in (3, 5):
        yield case(f"depthwise {size}", (4, 30, 140, 72), None, size)
        yield case(f"strided depthwise {size}", (3, 15, 14, 200), None, size, 2)
