"""Which form of forms.py computes a pass of a convolution.

A convolution has three passes: its result and its two gradients. cuDNN is hard to beat where it can
fill its tiles, so a pass stays with it, as under `lax`, unless one of the reasons below holds. The
thresholds come from timings on an H100. This times each form, and scores the rule on the result:

    python -m benchmarks forms build/forms.json --time

docs/conv.md tells users which layers gain. No choice of form avoids two costs, which Torch is
spared when it keeps its arrays in cuDNN's order. Channels first take a transpose on each side of a
kernel. And for cuDNN, XLA copies the kernel into another order of axes and its gradient back, as it
does under `lax`. benchmarks/results/h100.md has the profiles of the layers that these leave behind.
"""

import math

from jax_ops._src.conv import chunks, forms, kernels, resident
from jax_ops._src.conv.passes import FEATURES, IMAGE, KERNEL, Pass
from jax_ops._src.core import checks

TILE = 64  # cuDNN's tiles have at least so many channels on each side. With fewer, some are zeros.
ALIGNMENT = 8  # It needs channels in multiples of this, and other counts cost a padded copy.
# The narrow kernels keep a few hundred positions in shared memory, so each may bring only so many
# new values of the image.
POSITION_VALUES = 320
SMALL = 2**21  # With fewer values in the image and the features, more launches undo any gain.
RESIDENT_POSITIONS = 2**17  # The resident kernels take some 10 µs to start.


def choose_kernel(p: Pass) -> str:
    """The form under `implementation="cuda"`."""
    if kernels.suits_depthwise(p):
        return _depthwise(p)
    # Without overlap the columns are no larger than the image, and a library's product is faster.
    product = p.groups == 1 and not p.window.overlaps and choose(p) != "narrow"
    return "narrow" if kernels.suits_narrow(p) and not product else "columns"


def choose(p: Pass, with_bias: bool = False) -> str:
    """The form under `implementation=None`: the fastest that is as exact as was asked."""
    if not isinstance(p.arrays.image.size, int):  # Symbolic, in `jax.export`.
        return "direct"
    if p.wanted == FEATURES and not with_bias and is_resident(p):  # A bias would take a pass.
        return "resident"
    name = _fastest(p)
    if p.highest and name in ("direct", "flat") and _loses_digits(p):
        return "columns"
    if p.highest and forms.risks_transform(name, p):
        return "direct" if name == "flat" else "columns"
    return name


def is_resident(p: Pass) -> bool:
    """Whether those kernels are the fastest, for the features or for both gradients together.

    The narrow kernels are as fast with fewer channels. cuDNN is as fast with a whole tile of the
    image's channels, and faster for strided features.
    """
    channels, outputs = p.fans
    if not (TILE // 2 <= channels < TILE and outputs > TILE // 2 and resident.suits(p)):
        return False
    large = math.prod(p.arrays.features.shape[:-1]) >= RESIDENT_POSITIONS
    return large and (p.wanted == IMAGE or max(p.window.stride) == 1)


def _loses_digits(p: Pass) -> bool:
    """Whether cuDNN may take Winograd's algorithm for 5 x 5, whose error in float32 is 1e-3."""
    window = p.window
    plain = max(*window.stride, *window.dilation) == 1
    return (
        plain
        and [k for k in window.size if k > 1] == [5, 5]
        and p.given[0].dtype in forms.TRANSFORMED
    )


def _fastest(p: Pass) -> str:
    (image, _, features), window, names = p.arrays, p.window, forms.applicable(p)
    if max(image.size, features.size) > checks.INT32_MAX:
        return "columns"  # It goes in chunks, where cuDNN's indices might not reach.

    if "depthwise" in names:
        return _depthwise(p)
    if image.size + features.size < SMALL and p.groups == 1 and max(window.dilation) == 1:
        return "direct"

    # With few channels in a group, cuDNN multiplies mostly zeros.
    fits = _fits(p)
    if p.groups == 1 and not window.overlaps:
        return _without_overlap(p, fits)
    if fits and _is_narrow(p):
        return "narrow"

    # If a large stride keeps a thin image off those kernels, it lets pixels become channels.
    if "blocks" in names and p.fans[0] < TILE // 2:
        return "folded" if p.wanted == IMAGE and "folded" in names else "blocks"

    # XLA does not recognise a dilated kernel's gradient, and convolves with a whole image instead.
    if p.wanted == KERNEL and "interleaved" in names and _padded_share(p) <= 4:
        return "interleaved"

    # For a 3-D convolution XLA moves the channels of all arrays to the front, and cuDNN back.
    return "flat" if "flat" in names and _stack_bytes(p) <= 2 * chunks.COLUMN_BYTES else "direct"


def _fits(p: Pass) -> bool:
    new_values = math.prod(p.window.stride) * max(p.fans[0], ALIGNMENT)
    return kernels.suits_narrow(p) and new_values <= POSITION_VALUES


def _depthwise(p: Pass) -> str:
    """Tensor cores have no sum over channels to do here, and multiply mostly zeros.

    With a channel multiplier they are still 2 to 8 times as fast, since the depthwise kernels then
    have no tiles. But they would round float32, which the manual rules out for such a layer.
    """
    return (
        "narrow" if p.fans[1] > 1 and p.given[0].dtype.itemsize == 2 and _fits(p) else "depthwise"
    )


def _is_narrow(p: Pass) -> bool:
    few, many = sorted(p.fans)
    # cuDNN launches a kernel for each group, but for a few sizes. For those its strided features
    # take two thirds of our time, but they let a NaN into the next group.
    if p.groups > 1:
        return few <= TILE
    # In 3-D the choice is not cuDNN as it is, but after a copy for each tap along one axis.
    stacks = len(p.window.size) == 3 and forms.stacks(p)
    return few < TILE // 2 or many < TILE or (stacks and (few == TILE // 2 or many == TILE))


def _without_overlap(p: Pass, fits: bool) -> str:
    """Such a pass is a plain matrix product, which cuDNN does well if it need not copy first."""
    volume = len(p.window.size) == 3
    if not any(n % ALIGNMENT for n in p.fans) and not (volume and forms.stacks(p)):
        return "flat" if volume else "direct"
    # XLA's product needs columns if there are several taps, and is slow on the kernel's long sum.
    gains = p.wanted == KERNEL or p.window.taps > 1
    return "narrow" if fits and gains and min(p.fans) <= TILE else "columns"


def _padded_share(p: Pass) -> float:
    """How much larger the features become when they are padded to whole sub-images."""
    axes = zip(p.patches.positions, p.window.dilation, strict=True)
    return math.prod(-(-n // d) * d / n for n, d in axes)


def _stack_bytes(p: Pass) -> int:
    largest = max(p.arrays.image.size, p.arrays.features.size) * p.given[0].dtype.itemsize
    return largest * p.window.size[0] // p.window.stride[0] if forms.stacks(p) else 0
