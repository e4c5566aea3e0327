"""JAX's persistent compilation cache, which also holds the algorithms that XLA has chosen.

It is kept between runs if `JAX_COMPILATION_CACHE_DIR` names a folder.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def kept() -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    return Path(folder) if folder else None


def is_cold(folder: Path | None) -> bool:
    """Whether a compilation would find nothing from an earlier run, so that its time counts."""
    return folder is None or not any(path.is_file() for path in folder.rglob("*"))


def use(folder: Path | None) -> None:
    """From now on this process caches every program there, however small."""
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def shared() -> Iterator[Path]:
    """The kept folder, or else a temporary one, in use by this process."""
    before = kept()
    with tempfile.TemporaryDirectory() as temporary:
        folder = before or Path(temporary)
        use(folder)
        try:
            yield folder
        finally:
            use(before)
