"""Fast CUDA ops for JAX that behave like built-in ones."""

# A family's package never has the name of a public function, which would shadow it here.
from jax_ops import hinge
from jax_ops.hinge import hinge_conv, hinge_forest

__version__ = "0.1.0"
__all__ = ["hinge", "hinge_conv", "hinge_forest"]
