"""Runs the kernels behind spy.cc, which fills their results and scratch space with NaN first."""

import contextlib
import ctypes
import functools
from unittest import mock

import jax

from jax_ops._core import extension
from tests.helpers import native_library

PREFIX = "spied_"
_in_use = jax.make_user_context(False)  # Keeps spied and plain calls apart in `jit`'s caches.


@functools.cache
def _library():
    library = native_library("spy.cc")
    library.wrap.restype = ctypes.c_void_p
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for slot, (name, capsule) in enumerate(extension.MODULE.handlers().items()):
        spy = library.wrap(slot, ctypes.c_void_p(address_in(capsule, None)))
        handler = jax.ffi.pycapsule(ctypes.c_void_p(spy))
        jax.ffi.register_ffi_target(PREFIX + name, handler, platform="CUDA")
    return library


def captures():
    """How many calls of a handler went into a CUDA graph."""
    return _library().captures()


@contextlib.contextmanager
def installed():
    _library()
    with mock.patch.object(extension, "TARGET_PREFIX", PREFIX), _in_use(True):
        yield
