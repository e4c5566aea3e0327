"""The geometry of a transposed convolution, as that of the convolution whose adjoint it is."""

import dataclasses
from collections.abc import Sequence

from jax_ops._src.core import checks, windows
from jax_ops._src.core.windows import Padding, Sizes, Window

Pairs = tuple[tuple[int, int], ...]


def _named_cut(name: str, span: int, stride: int) -> tuple[int, int]:
    """What `lax.conv_transpose` cuts off the two ends. A negative cut adds zeros."""
    excess = span - stride
    if name == "VALID" or excess <= 0:
        return 0, min(excess, 0)
    return excess // 2, excess - excess // 2


@dataclasses.dataclass(frozen=True)
class Upsampling:
    """
    Attributes:
      window: On an image of shape `image`, it has one position for each pixel of the input.
      edges: Zeros to add around that image, or if negative pixels to drop. Mostly None: only a
        result that runs a whole stride past the last window needs them.
    """

    window: Window
    image: tuple[int, ...]
    edges: Pairs | None

    @classmethod
    def of(
        cls,
        spatial: Sequence[int],
        size: tuple[int, ...],
        stride: Sizes,
        padding: Padding,
        output_padding: Sizes,
        dilation: Sizes,
        names: windows.Names = windows.OF_OPS,
    ) -> "Upsampling":
        rank = len(spatial)
        strides = windows.per_axis(names.stride, stride, rank)
        dilations = windows.per_axis(names.dilation, dilation, rank)
        more = windows.per_axis("output_padding", output_padding, rank, least=0)
        bare = Window(size, strides, dilations, ((0, 0),) * rank)
        if isinstance(padding, str):
            name = checks.choice("padding", padding, ("SAME", "VALID"))
            if any(more):
                raise ValueError(f"output_padding must be 0 with padding {name!r}, got {more}")
            cuts = tuple(_named_cut(name, k, s) for k, s in zip(bare.span, strides, strict=True))
        else:
            if any(m >= max(s, d) for m, s, d in zip(more, strides, dilations, strict=True)):
                raise ValueError(
                    f"output_padding must be less than the larger of {names.stride} {strides} and "
                    f"{names.dilation} {dilations}, got {more}"
                )
            pairs = zip(windows.pairs(padding, rank), more, strict=True)
            cuts = tuple((low, high - m) for (low, high), m in pairs)

        whole = tuple((n - 1) * s + k for n, s, k in zip(spatial, strides, bare.span, strict=True))
        image = tuple(n - low - high for n, (low, high) in zip(whole, cuts, strict=True))
        too_large = any(checks.exceeds(n, checks.INT32_MAX) for n in (*whole, *image))
        if 0 in spatial or too_large or any(checks.exceeds(1, n) for n in image):
            raise ValueError(
                f"x and the result must have sizes from 1 to 2**31 - 1, but x of size "
                f"{tuple(spatial)} with a kernel of size {size}, {names.stride} {strides}, "
                f"{names.dilation} {dilations}, padding {padding!r} and output_padding {more} "
                f"gives {image}"
            )
        if any(-high >= s for (_, high), s in zip(cuts, strides, strict=True)):
            return cls(bare, whole, tuple((-low, -high) for low, high in cuts))
        padding = tuple((low, max(high, 0)) for low, high in cuts)
        return cls(Window.over(image, size, strides, padding, dilations, names), image, None)
