"""The checks behind `jax_ops.testing`."""
