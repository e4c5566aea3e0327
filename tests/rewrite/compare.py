"""Compares an accelerated function with the function as it was."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops
from jax_ops.diagnostics import explain
from tests.helpers import normal


def calls(function, *args):
    return [entry.call for entry in explain(function, *args) if entry.reason is None]


def ops(function, *args):
    return [call.partition("(")[0] for call in calls(function, *args)]


def reasons(function, *args):
    return " ".join(entry.reason or "" for entry in explain(function, *args))


def is_floating(leaf):
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def with_gradients(function):
    """Also gives the gradients of a random sum of all floating results."""

    def both(*args):
        leaves, structure = jax.tree.flatten(args)

        def total(floats):
            given = (a if f is None else f for f, a in zip(floats, leaves, strict=True))
            results = function(*structure.unflatten(given))
            arrays = filter(is_floating, jax.tree.leaves(results))
            sums = (jnp.sum(a * normal(i, a.shape, a.dtype)) for i, a in enumerate(arrays))
            return sum(s.astype("float32") for s in sums), results

        return jax.grad(total, has_aux=True)([a if is_floating(a) else None for a in leaves])

    return both


def assert_alike(found, wanted, tolerance=1e-4):
    """With the same types, NaNs and infinities."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        a, b = np.asarray(a, "float64"), np.asarray(b, "float64")
        size = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size)


def identity(function):
    return function


def assert_unchanged(function, *args, tolerance=1e-4, around=identity, **options):
    if around is identity:  # Or a fault in a rule would only look like a miss.
        assert "does not take it" not in reasons(function, *args)
    both = [with_gradients(around(f)) for f in (jax_ops.accelerate(function, **options), function)]
    assert_alike(*jax.jit(lambda *args: [f(*args) for f in both])(*args), tolerance)


def norm(x, axes=(0, 1, 2)):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def convolve(x, kernel, padding="SAME", **options):
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (1, 1), padding, dimension_numbers=layouts, **options
    )
