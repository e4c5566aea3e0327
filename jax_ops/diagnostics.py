"""Says what is installed, and whether the kernels will run."""

from jax_ops._src.diagnostics import report, why_no_kernels

__all__ = ["report", "why_no_kernels"]
