"""A narrow 3 x 3 layer on the kernels that `accelerate` puts norms into, here with none.

They keep the whole kernel array in shared memory, and make both gradients from one read. They also
multiply by the zeros around the image, so their results are mended.
"""

import dataclasses

import jax

from jax_ops._src.conv import kernels
from jax_ops._src.conv.options import Options
from jax_ops._src.conv.passes import KERNEL, Pass
from jax_ops._src.normed_conv import cuda, options, rule


def suits(p: Pass) -> bool:
    image, kernel, _ = p.arrays
    dense = p.groups == 1 and p.window.taps > 1 and image.dtype in rule.HALF_TYPES
    return (
        dense
        and rule.has_kernel(image.shape, kernel.shape[-1], p.window, 1)
        and rule.is_available()
    )


def _options(p: Pass) -> options.Options:
    layer = Options(p.patches, 1, None, False, False)
    given, made = options.Operands(True, kernel=True), options.Results(True)
    return options.Options(layer, None, tuple(map(bool, given)), tuple(map(bool, made)))


def features(p: Pass) -> jax.Array:
    image, kernel, _ = p.arrays
    (result,) = cuda.convolve(_options(p), image, kernel.astype("float32"))
    return kernels.mend(p, result, by_source=False)


def gradients(p: Pass, opposite: jax.Array) -> list[jax.Array]:
    """For the pass that makes the image's, that and the kernel's. `opposite` is the image."""
    _, kernel, cotangent = p.arrays
    found = cuda.pull_back(_options(p), opposite, kernel.astype("float32"), cotangent)
    of_kernel = dataclasses.replace(p, arrays=p.arrays._replace(image=opposite), wanted=KERNEL)
    pairs = zip((p, of_kernel), found, strict=True)
    return [kernels.mend(own, a.astype(kernel.dtype), by_source=False) for own, a in pairs]
