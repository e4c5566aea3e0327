import pytest

from jax_ops._src.testing.sharding import AUTO, EXPLICIT, make_mesh, run

__all__ = ["AUTO", "EXPLICIT", "each_axis_type", "make_mesh", "run"]
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
