"""Which form of forms.py computes a pass under `implementation=None`.

A convolution has three passes: its result and its two gradients. Each makes the kernel, the image
(the input of `conv`, or the result of `conv_transpose`) or the features (the other side).

cuDNN is slow on a strided convolution whose image has few channels, and a stride lets pixels become
channels. "folded" does that along the last axis, which moves no data. "blocks" does it along all
axes, and "columns" for whole windows, each for one more pass over memory. Columns repeat a pixel
for each window that covers it, so they pay if windows do not overlap, or if they are no larger than
the features.

The thresholds come from timings on an H100. Where those show no clear gain the pass stays direct,
so that `conv` does not lose to `lax`. To score a change against the recorded timings, with no GPU:

    python -m benchmarks.forms benchmarks/results/h100-forms.json

docs/conv.md tells users which layers gain.
"""

from jax_ops._src.conv import depthwise, forms
from jax_ops._src.conv.passes import IMAGE, Pass
from jax_ops._src.core import checks

SMALL = 2**22  # With fewer values in the image, a second kernel's launch would undo any gain.
THIN = 32  # cuDNN is slow on an image with fewer channels.
WIDE = 128  # A folded pixel with so many channels is enough for cuDNN to write at full speed.
DEEP = 256  # With so many features, a plain matrix product is faster than cuDNN's.


def choose_kernel(p: Pass) -> str:
    """The form under `implementation="cuda"`."""
    return "depthwise" if depthwise.suits(p) else "columns"


def choose(p: Pass) -> str:
    image, window, names = p.arrays.image, p.window, forms.applicable(p)
    rank, channels = len(window.size), image.shape[-1]
    if not isinstance(image.size, int):  # Symbolic, in `jax.export`.
        return "direct"
    if max(image.size, p.arrays.features.size) > checks.INT32_MAX:
        return "columns"  # It goes in chunks, where cuDNN's indices might not reach.
    if "depthwise" in names and channels == p.arrays.features.shape[-1]:
        # The small square windows of image models are the ones that cuDNN has fast kernels for.
        return "direct" if window.size in ((3, 3), (5, 5), (7, 7)) else "depthwise"
    # "blocks", "folded" and "as_2d" need a stride, and take neither groups nor dilation.
    if image.size < SMALL or not forms.is_plainly_strided(p):
        return "direct"
    outputs, patch = p.arrays.features.shape[-1], window.taps * channels
    # The columns that col2im sums are in float32.
    few_columns = patch * (2 if p.wanted == IMAGE else 1) <= outputs
    shuffled = "blocks" if window.overlaps and not few_columns else "columns"
    if rank == 3:  # XLA transposes the arrays of a direct 3-D convolution.
        if "as_2d" in names and p.wanted != IMAGE and channels % THIN == outputs % THIN == 0:
            return "as_2d"
        return "direct" if window.overlaps and channels >= THIN else shuffled
    if p.wanted == IMAGE:
        gains = channels < THIN or (rank == 2 and not window.overlaps)
        folds = window.stride[-1] * channels >= WIDE
    else:
        odd = channels < THIN and channels % 8 != 0  # cuDNN pads them, in a pass of its own.
        gains = channels <= 8 or (odd and (max(window.stride) > 2 or not window.overlaps))
        folds = not window.overlaps and outputs < DEEP
    if not gains:
        return "direct"
    return "folded" if (folds or rank == 1) and "folded" in names else shuffled
