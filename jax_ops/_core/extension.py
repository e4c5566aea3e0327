"""The compiled kernels: loading them, calling them, and saying why they cannot run."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

TARGET_PREFIX = "jax_ops_"


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        module = importlib.import_module("jax_ops._ffi")
    except ModuleNotFoundError:
        return None, (
            "jax_ops was built without its CUDA kernels. Put nvcc on PATH and install it again"
        )
    except ImportError as error:
        return None, f"the compiled module of jax_ops does not load ({error}). Install it again"
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(TARGET_PREFIX + name, handler, platform="CUDA")
    return module, None


MODULE, _LOAD_FAILURE = _load()


def cuda_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def runs_on(architectures: str, capability: str) -> bool:
    """Whether code built for CMake's `architectures` runs on a card of, say, capability "8.6"."""
    card = round(float(capability) * 10)
    for entry in architectures.split():
        name, _, form = entry.partition("-")
        if not name.isdigit():  # Such as "native": only the driver can tell.
            return True
        # Machine code runs within one major version, and PTX on every later card.
        if card >= int(name) and (form != "real" or card // 10 == int(name) // 10):
            return True
    return False


@functools.cache
def obstacle() -> str | None:
    """What keeps the kernels from running on this machine's NVIDIA GPUs, if anything.

    Having no GPU is no obstacle: a program may be lowered here to run elsewhere.
    """
    if MODULE is None:
        return _LOAD_FAILURE
    for device in cuda_devices():
        driver, runtime = MODULE.driver_version(), MODULE.runtime_version
        if driver // 1000 < runtime // 1000:
            return (
                f"the kernels were built with CUDA {cuda_version(runtime)}, but the driver has "
                f"CUDA {cuda_version(driver)}. Update the driver, or build with an older nvcc"
            )
        if not runs_on(MODULE.architectures, device.compute_capability):
            return (
                f"the kernels were built for architectures {MODULE.architectures}, but the "
                f"{device.device_kind} has compute capability {device.compute_capability}"
            )
    return None


def scratch(size: Any) -> jax.ShapeDtypeStruct:
    """The type of an extra result that gives a handler `size` bytes of scratch space."""
    return jax.ShapeDtypeStruct((size,), np.uint8)


def call(
    name: str, results: Sequence[jax.ShapeDtypeStruct], *operands: jax.Array, **attributes: Any
) -> Sequence[jax.Array]:
    """Calls one of the handlers in ffi/module.cc."""
    return jax.ffi.ffi_call(TARGET_PREFIX + name, results)(*operands, **attributes)
