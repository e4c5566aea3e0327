"""One line that puts this library's ops into a whole function."""

from jax_ops._src.rewrite.api import accelerate

__all__ = ["accelerate"]
