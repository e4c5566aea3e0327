"""Runs the kernels behind spy.cc, which can poison their results and misalign their buffers."""

import contextlib
import ctypes
import functools
from unittest import mock

import jax

from jax_ops._src.core import extension
from tests.helpers import native_library

PREFIX = "spied_"
EVERY_BUFFER = 2**31 - 1
# So many leading operands are tables of boxes that the op makes itself, and never a user's slice.
TABLES = {"roi_forward": 3, "roi_backward": 4}
_in_use = jax.make_user_context(False)  # Keeps spied and plain calls apart in `jit`'s caches.


@functools.cache
def _library():
    library = native_library("spy.cc")
    library.wrap.restype = ctypes.c_void_p
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for slot, (name, capsule) in enumerate(extension.MODULE.handlers().items()):
        spy = library.wrap(slot, ctypes.c_void_p(address_in(capsule, None)), TABLES.get(name, 0))
        handler = jax.ffi.pycapsule(ctypes.c_void_p(spy))
        jax.ffi.register_ffi_target(PREFIX + name, handler, platform="CUDA")
    return library


def captures():
    """How many calls of a handler went into a CUDA graph."""
    return _library().captures()


def stop_poisoning():
    """For compute-sanitizer, which has to see what nothing wrote."""
    _library().poison(False)


def misaligned(program, arrays, buffers):
    """Runs a spied program that has no CUDA graphs, with the buffers of a bit mask moved.

    Returns None if no call has such a buffer.
    """
    before = _library().moves()
    _library().misalign(buffers)
    try:
        results = jax.block_until_ready(program(*arrays))
    finally:
        _library().misalign(0)
    return results if _library().moves() > before else None


@contextlib.contextmanager
def installed():
    _library()
    with mock.patch.object(extension, "TARGET_PREFIX", PREFIX), _in_use(True):
        yield
