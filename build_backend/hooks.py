"""The build backend: scikit-build-core, given an nvcc and the architectures to compile for.

Its own conditional requirements cannot ask whether the machine has a usable nvcc.
"""

import os
import re
import shlex
from pathlib import Path
from typing import Any

import toolchain
from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

Settings = dict[str, Any] | None


def _request(settings: Settings) -> toolchain.Request:
    cmake = SettingsReader.from_file("pyproject.toml", settings, state="wheel").settings.cmake
    arguments = "\n".join([*cmake.args, *shlex.split(os.environ.get("CMAKE_ARGS", ""))])
    defines = dict(re.findall(r"^-D\s?(\w+)(?::\w+)?=(.*)", arguments, re.MULTILINE))
    return toolchain.Request.read({**cmake.define, **defines})


def _configure(settings: Settings) -> Settings:
    """Adds what CMakeLists.txt reads to the settings and the environment."""
    request = _request(settings)
    try:
        chosen = toolchain.choose(request)
    except toolchain.Unusable as reason:
        if request.required:
            raise SystemExit(
                f"jax_ops cannot build its CUDA kernels: {reason}. JAX_OPS_CUDA=OFF skips them."
            ) from None
        os.environ["JAX_OPS_REASON"] = repr(str(reason))
        return {**(settings or {}), "cmake.define.JAX_OPS_ARCHITECTURES": ""}
    # In NVIDIA's wheels the libraries are in lib, but nvcc looks in lib64.
    libraries = Path(chosen.nvcc[0]).parent.parent / "lib"
    if (libraries / "libcudart_static.a").exists():
        paths = [str(libraries), os.environ.get("LIBRARY_PATH")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return {
        **(settings or {}),
        "cmake.define.CMAKE_CUDA_COMPILER": ";".join(chosen.nvcc),
        "cmake.define.JAX_OPS_ARCHITECTURES": ";".join(chosen.architectures),
        "cmake.define.JAX_OPS_OPS": request.ops,  # Even if empty, since CMake remembers the last.
    }


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    compiler = toolchain.requirements(_request(config_settings))
    return [*build.get_requires_for_build_wheel(config_settings), *compiler]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    compiler = toolchain.requirements(_request(config_settings))
    return [*build.get_requires_for_build_editable(config_settings), *compiler]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, _configure(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, _configure(config_settings), metadata_directory)
