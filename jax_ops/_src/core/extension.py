"""The compiled kernels: loading them, calling them, and saying why they cannot run."""

import functools
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jaxlib
import numpy as np

TARGET_PREFIX = "jax_ops_"
OLDEST_CAPABILITY = 7.5
_REBUILD = "install jax_ops again here, with --force-reinstall --no-deps --no-cache-dir"


class NotBuilt(Exception):
    """The build has kernels, but not the one that is called. Its text says why."""


def _why_unbuilt() -> str:
    try:
        reason = importlib.import_module("jax_ops._unbuilt").REASON
    except ModuleNotFoundError:
        return (
            f"jax_ops is imported from {Path(__file__).parents[2]}, where its CUDA kernels are not "
            "built. Install it, and run Python from another folder or with -P"
        )
    return f"jax_ops was built without its CUDA kernels: {reason}, and {_REBUILD}"


def ffi_version() -> tuple[int, ...] | None:
    """The version of XLA's FFI in the running jaxlib, which states it only in its headers."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    except OSError:
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        module = importlib.import_module("jax_ops._ffi")
    except ModuleNotFoundError:
        return None, _why_unbuilt()
    except ImportError as error:
        return None, f"the compiled module of jax_ops does not load ({error}). Install it again"
    # XLA would refuse such handlers only when its CUDA backend starts, where we cannot catch it.
    if (running := ffi_version()) and module.ffi_version > running:
        built, found = (".".join(map(str, version)) for version in (module.ffi_version, running))
        return None, (
            f"the kernels were built against a newer jaxlib, with version {built} of XLA's FFI, "
            f"but jaxlib {jaxlib.__version__} has {found}. Upgrade JAX, or with "
            f"--no-build-isolation {_REBUILD}"
        )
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


def runs_on(architectures: str, capability: str, *, ptx: bool = True) -> bool:
    """Whether code built for CMake's `architectures` runs on a card of, say, capability "8.6".

    Only machine code counts if not `ptx`. The build has resolved keywords such as "native".
    """
    card = round(float(capability) * 10)
    for number, suffix, form in re.findall(r"(\d+)([af]?)(-real|-virtual)?", architectures):
        target = int(number)
        # "90a" is for that card alone. Machine code, and "100f" in either form, is for the later
        # cards of its major version too. Other PTX is for every later card.
        near = card == target if suffix == "a" else card >= target and card // 10 == target // 10
        if form != "-virtual" and near:
            return True
        if form != "-real" and ptx and (near if suffix else card >= target):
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
        capability = device.compute_capability
        card = f"the {device.device_kind}, of compute capability {capability}"
        versions = (
            f"the kernels were built with CUDA {cuda_version(runtime)}, but the driver has "
            f"CUDA {cuda_version(driver)}"
        )
        if float(capability) < OLDEST_CAPABILITY:
            return f"{card}, is too old: the kernels need {OLDEST_CAPABILITY} or more"
        if driver // 1000 < runtime // 1000:
            return (
                f"{versions}. Update the driver, or put an nvcc of CUDA {driver // 1000} (12.4 or "
                f"later) on PATH and {_REBUILD}"
            )
        if not runs_on(MODULE.architectures, capability):
            return (
                f"the kernels were built for architectures {MODULE.architectures}, not for {card}. "
                f"Leave CUDAARCHS unset, and {_REBUILD}"
            )
        if driver < runtime and not runs_on(MODULE.architectures, capability, ptx=False):
            return (
                f"{versions}, which cannot compile their PTX. They have no machine code for "
                f"{card}. Update the driver, or {_REBUILD}"
            )
    return None


def left_out() -> str | None:
    """Says which ops' kernels a developer's partial build lacks, if it is one."""
    if MODULE is None or not MODULE.left_out:
        return None
    return (
        f"the kernels of {', '.join(MODULE.left_out.split())} were left out of this build. "
        "Unset JAX_OPS_OPS, and install jax_ops again"
    )


def has_features_of(capability: float) -> bool:
    """Whether this machine's cards, and the code that was built for them, are at least so recent.

    Code for an older card runs on a newer one, but without its instructions.
    """
    built = MODULE.architectures.split() if MODULE else []
    recent = " ".join(name for name in built if int(re.split(r"\D", name)[0]) >= 10 * capability)
    return all(runs_on(recent, device.compute_capability) for device in cuda_devices())


def scratch(size: Any) -> jax.ShapeDtypeStruct:
    """The type of an extra result that gives a handler `size` bytes of scratch space."""
    return jax.ShapeDtypeStruct((size,), np.uint8)


def call(
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: jax.Array,
    in_place: bool = False,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls one of the handlers in ffi/. Raises `NotBuilt` if the compiled module lacks it.

    With `in_place` the first result takes the first operand's buffer. XLA copies that operand first
    if it is needed later. It may still give two buffers, so the handler must allow for both.
    """
    if MODULE is not None and name not in MODULE.handlers():
        stale = f"the compiled module has no handler {name}, so it is out of date: {_REBUILD}"
        raise NotBuilt(left_out() or stale)
    aliases = {0: 0} if in_place else None
    handler = jax.ffi.ffi_call(TARGET_PREFIX + name, results, input_output_aliases=aliases)
    return handler(*operands, **attributes)
