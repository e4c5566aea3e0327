"""Maximum and average pooling."""

from jax_ops._src.pool.api import avg_pool, max_pool

__all__ = ["avg_pool", "max_pool"]
