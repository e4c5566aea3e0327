"""Convolution as an op: its axes."""

from jax.extend.core.primitives import conv_general_dilated_p

from jax_ops._src.conv import cuda, reference
from jax_ops._src.conv.options import Options
from jax_ops._src.core.op import Op, Partitioning, numbered
from jax_ops._src.im2col.op import axes


def describe(options: Options) -> Op:
    patches = options.patches
    image, features = axes(patches, "pixel", "c"), axes(patches, "position", "o")
    taps = numbered("tap", len(patches.image))
    kernel = (*taps, "fan", "o") if patches.channels_last else ("o", "fan", *taps)
    bias = [("c" if options.transposed else "o",)] * bool(options.bias_dtype)
    return Op(
        name="conv_transpose" if options.transposed else "conv",
        options=options,
        ins=(features if options.transposed else image, kernel, *bias),
        outs=(image if options.transposed else features,),
        independent=("batch", "o") if options.groups == 1 else ("batch",),
        batch="batch",
        reference=reference.convolve,
        forward=cuda.forward,
        backward=cuda.backward,
        partitioning=Partitioning(reference.has_groups, reference.by_taps),
        counts_as=conv_general_dilated_p,
    )
