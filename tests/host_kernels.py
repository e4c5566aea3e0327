"""Stand-ins for the kernels, so that the mechanism's kernel branch runs on several CPU devices.

A stand-in keeps a kernel's contract. It passes its operands through a custom call, which XLA can
neither partition nor remove, and then computes with the op's reference.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_ops._src.core import dispatch, primitive, sharding
from jax_ops._src.core.call import Call
from tests.helpers import native_library

TARGET = "test_opaque"
_in_use = jax.make_user_context(False)  # Keeps stand-ins and real calls apart in `jit`'s caches.
_own_kernels = jax.make_user_context(False)


@functools.cache
def _build():
    handler = native_library("host_kernels.cc").opaque
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")


def opaque(*args):
    """The same arrays, from a custom call."""
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args]
    return sharding.vary_like(jax.ffi.ffi_call(TARGET, types)(*args), args)


def _run(call, vmap_sizes, args):
    args = opaque(*args)
    length = next((len(a) for a in args if len(a) != 1), 1)
    results = jax.vmap(call.reference)(*(jnp.broadcast_to(a, (length, *a.shape[1:])) for a in args))
    return [r if n == length else r.sum(0)[None] for r, n in zip(results, vmap_sizes, strict=True)]


def _forward(op, vmap_sizes, *args):
    return _run(Call(op, "xla", saves=len(vmap_sizes) > len(op.outs)), vmap_sizes, args)


def _backward(op, vmap_sizes, *args):
    call = Call(op, "xla", saves=True)
    read = tuple(array is not None for array in args[sum(call.kept) :])
    call = call.then("pullback", [n is not None for n in vmap_sizes], read)
    return _run(call, *([a for a in some if a is not None] for some in (vmap_sizes, args)))


@functools.cache
def _unwrapping(function):
    """A stand-in's options are the op itself. This takes those in place of the op's own."""
    return function and (lambda op, *args: function(op.options, *args))


def _unwrapped(part, *names):
    """A part of an op, such as its residuals, whose functions of these names take a stand-in's."""
    return part and dataclasses.replace(part, **{n: _unwrapping(getattr(part, n)) for n in names})


def _adjoint(op):
    return _stand_in(op.adjoint(op.options))


def _on_shards(stand_in, names):
    return _stand_in(stand_in.options.sharded_reduction.op(stand_in.options, names))


def _stand_in(op):
    reduction = _unwrapped(op.sharded_reduction, "function")
    return dataclasses.replace(
        _unwrapped(op, "reference"),
        options=op,
        forward=_forward if op.forward or op.backward else None,
        backward=op.backward and _backward,
        residuals=_unwrapped(op.residuals, "tangent", "pullback"),
        sharded_reduction=reduction
        and dataclasses.replace(reduction, op=reduction.op and _on_shards),
        partitioning=_unwrapped(op.partitioning, "reference"),
        adjoint=op.adjoint and _adjoint,
    )


def _lower(ctx, *args, call, **params):
    stands_in = call.op.forward is _forward or (_own_kernels.value and not call.op.built_in)
    lower = primitive.lower_kernel if stands_in and call.has_kernel else primitive.lower_reference
    return lower(ctx, *args, call=call, **params)


mlir.register_lowering(primitive.call_p, _lower, platform="cpu")


@contextlib.contextmanager
def installed():
    _build()
    run = dispatch.run

    def run_stand_in(op, implementation, *args):
        return run(op if op.composite else _stand_in(op), implementation, *args)

    with mock.patch.object(dispatch, "run", run_stand_in), jax.default_device("cpu"), _in_use(True):
        yield


@contextlib.contextmanager
def as_if_on_a_gpu():
    """On the CPU, an op of `jax_ops.extend` takes the functions that it gave as its kernels."""
    _build()
    with jax.default_device("cpu"), _own_kernels(True):
        yield
