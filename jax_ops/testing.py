"""Tests an op of your own against the conventions that the library's ops keep."""

from jax_ops._src.testing.api import CHECKS, check_op

__all__ = ["CHECKS", "check_op"]
