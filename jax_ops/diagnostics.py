"""Says what is installed, whether the kernels will run, and what `accelerate` replaces."""

from jax_ops._src.diagnostics import report, why_no_kernels
from jax_ops._src.rewrite.api import explain

__all__ = ["explain", "report", "why_no_kernels"]
