"""Says what is installed, and whether the kernels will run."""

import collections
import platform

import jax
import jaxlib

import jax_ops
from jax_ops._src.core import extension


def why_no_kernels() -> str | None:
    """Why ops on the default device use their references, or None if they use the kernels."""
    device = next(iter(jax.numpy.zeros(()).devices()))
    if device in extension.cuda_devices():
        return extension.obstacle()
    reason = f"JAX's default device is a {device.platform.upper()}, not an NVIDIA GPU"
    driver = extension.MODULE.driver_version() if extension.MODULE else 0
    if driver and not extension.cuda_devices():
        extra = "cuda13" if driver >= 13000 else "cuda12"
        reason += f'. There is an NVIDIA driver: check JAX_PLATFORMS, and install "jax[{extra}]"'
    return reason


def report() -> str:
    """What `python -m jax_ops` prints."""
    built = f"none: {extension.obstacle()}."
    if module := extension.MODULE:
        version = extension.cuda_version(module.runtime_version)
        built = f"{module.architectures} (CUDA {version})"
    devices = collections.Counter(device.device_kind for device in jax.local_devices())
    reason = why_no_kernels()
    kernels = f"will not be used: {reason}." if reason else "will be used"
    if partial := extension.left_out():
        kernels += f" Besides, {partial}." if reason else f" in part: {partial}."
    rows = {
        "jax_ops": jax_ops.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "Python": platform.python_version(),
        "devices": ", ".join(f"{count} x {kind}" for kind, count in devices.items()),
        "architectures": built,
        "kernels": kernels,
    }
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())
