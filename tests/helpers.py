import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parents[1]
# Errors are measured against the largest expected magnitude. A half type rounds once.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}


def assert_close(got, expected, scale=None):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.shape == np.shape(b)
        b = np.asarray(b, np.float64)
        largest = np.abs(b[np.isfinite(b)]).max(initial=scale or 0)
        tolerance = TOLERANCE.get(a.dtype.name, 0) * largest
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=0, atol=tolerance)


def assert_equal(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def normal(seed, shape, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def floats(args):
    """The positions of the differentiable arguments."""
    return tuple(
        i for i, a in enumerate(args) if a is not None and jnp.issubdtype(a.dtype, jnp.floating)
    )


def of_floats(function, args, positions=None):
    """`function` of its floating arguments alone, and those arguments."""
    positions = positions or floats(args)

    def restricted(*some):
        given = dict(zip(positions, some, strict=True))
        return function(*(given.get(i, a) for i, a in enumerate(args)))

    return restricted, tuple(args[i] for i in positions)


def with_gradients(function):
    """`(cotangent, *args) -> (result, gradients of the floating arguments)`."""

    def both(cotangent, *args):
        restricted, some = of_floats(function, args)
        result, pullback = jax.vjp(restricted, *some)
        return result, pullback(cotangent)

    return both


def lowered_text(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernel_calls(function, *args, platform="cuda"):
    """Our custom calls in the program for `platform`."""
    text = lowered_text(function, *args, platform=platform)
    return sorted(re.findall(r"custom_call @jax_ops_(\w+)", text))


def native_library(name):
    """Compiles and loads a C++ file of this folder."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = ROOT / "tests" / name, Path(folder, "library.so")
        flags = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
        flags += ["-I", ROOT / "ffi", "-I", ROOT / "jax_ops" / "include"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))
