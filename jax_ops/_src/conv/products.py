"""What `precision` means for a convolution.

`lax.conv_general_dilated` ignores a dot algorithm and runs at the default precision. So an
algorithm becomes the lowest `lax.Precision`, and the dtype, that give at least what it asks for.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks

Pair = tuple[lax.Precision, lax.Precision]


def _asked_bits(algorithm: lax.DotAlgorithm | lax.DotAlgorithmPreset) -> int:
    """At most, the bits of the significand that the algorithm keeps of each factor."""
    if isinstance(algorithm, lax.DotAlgorithm):
        types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        parts = max(algorithm.lhs_component_count, algorithm.rhs_component_count)
        split = parts > 1 or algorithm.num_primitive_operations > 1
        wide = np.dtype(algorithm.accumulation_type) == np.float64
        bits = 53 if wide else max(jnp.finfo(t).nmant + 1 for t in types)
    else:  # Such as "BF16_BF16_F32_X3". The others are the default, and those of 8 bits.
        split = "_X" in algorithm.name
        bits = {"F16": 11, "TF32": 11, "F32": 24, "F64": 53}.get(algorithm.name.split("_")[0], 8)
    return max(bits, 24) if split else bits


def resolve(precision: Any, dtype: np.dtype) -> tuple[Pair, np.dtype]:
    """The precision and the dtype in which to multiply arrays of `dtype`."""
    found = checks.precision(precision)
    if type(found) is not tuple:
        bits = _asked_bits(found)
        # The default may be as low as bfloat16, and HIGH as low as TensorFloat-32.
        found = (
            lax.Precision("default" if bits <= 8 else "high" if bits <= 11 else "highest"),
        ) * 2
        if bits > 24 and dtype in checks.FLOATS:
            dtype = jax.dtypes.canonicalize_dtype(np.float64)
    # NVIDIA's libraries read this themselves. The highest precision keeps our kernels to it too.
    if dtype == np.float32 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        found = (lax.Precision.HIGHEST,) * 2
    return found, dtype
