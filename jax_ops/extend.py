"""Makes a kernel of your own behave like a built-in op."""

from jax_ops._src.extend import Op, include_dir

__all__ = ["Op", "include_dir"]
