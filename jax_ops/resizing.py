"""Resizing of images, signals and volumes."""

from jax_ops._src.resize.api import resize

__all__ = ["resize"]
