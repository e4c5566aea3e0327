"""What the NNX and the Linen convolution layers share. This module does not import Flax."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.conv import products
from jax_ops._src.conv.api import conv, conv_transpose
from jax_ops._src.conv.upsampling import Upsampling
from jax_ops._src.core import checks, layers, windows
from jax_ops._src.core.dispatch import Implementation


def full_kernel_shape(
    layer: Any, in_features: int, out_features: int, names: layers.Counts
) -> tuple[int, ...]:
    inputs, outputs, groups = names.check(in_features, out_features, layer.feature_group_count)
    return (*layers.check_window(layer), outputs // groups, inputs)


def full_kernel_init(groups: int) -> jax.nn.initializers.Initializer:
    """LeCun normal, over the taps and the input channels of a group."""
    return jax.nn.initializers.variance_scaling(groups, "fan_in", "truncated_normal", -1, -2)


def full_conv(layer: Any, x: Any, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    x = layers.prepare(x, kernel.shape[-1], layer.dtype, *jax.tree.leaves((kernel, bias)))
    options = {
        "stride": layer.strides,
        "padding": layer.padding,
        "output_padding": layer.output_padding,
        "dilation": layer.kernel_dilation,
    }

    def function(x: jax.Array) -> jax.Array:
        Upsampling.of(x.shape[1:-1], kernel.shape[:-2], **options, names=windows.OF_LAYERS)
        return conv_transpose(
            x,
            kernel.astype(x.dtype),
            bias,
            **options,
            groups=layer.feature_group_count,
            precision=layer.precision,
            implementation=layer.implementation,
        )

    return layers.over_batch_axes(function, x, layer.kernel_size)


def _needs_lax(
    implementation: Implementation,
    x: jax.Array,
    kernel: jax.Array,
    dtype: Any,
    obstacles: dict[str, bool],
) -> bool:
    """Whether the ops cannot express a call. Under "cuda" that is an error."""
    obstacles = obstacles | {
        f"{x.ndim - 2} spatial axes": not 1 <= x.ndim - 2 <= windows.MAX_RANK,
        f"dtype {x.dtype}": x.dtype not in checks.FLOATS,
        f"a kernel of dtype {kernel.dtype} on {x.dtype}": kernel.dtype != x.dtype,
        f"preferred_element_type {dtype}": dtype is not None and jnp.dtype(dtype) != x.dtype,
    }
    reason = next((name for name, holds in obstacles.items() if holds), None)
    if checks.implementation(implementation) == "cuda" and reason:
        raise ValueError(
            f'implementation="cuda" cannot express {reason}. With None or "xla" it runs on lax.'
        )
    return reason is not None


def _on_lax(
    function: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    precision: Any,
    preferred_element_type: Any = None,
    **options: Any,
) -> jax.Array:
    """One of the convolutions of `lax`, with `precision` as the ops read it."""
    precision, dtype = products.resolve(precision, x.dtype)
    function = functools.partial(function, precision=precision, **options)
    if dtype == x.dtype:
        return function(x, kernel, preferred_element_type=preferred_element_type)
    y = function(x.astype(dtype), kernel.astype(dtype))
    return y.astype(x.dtype if preferred_element_type is None else preferred_element_type)


def _spans(kernel: jax.Array, dilation: Sequence[int]) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(kernel.shape[:-2], dilation, strict=True)]


@dataclasses.dataclass(frozen=True)
class ConvHook:
    """`lax.conv_general_dilated`, as far as Flax's `Conv` uses it."""

    implementation: Implementation

    @classmethod
    def unless(cls, own: Any, implementation: Implementation) -> Any:
        """A hook, unless the user gave the layer one."""
        if own in (None, lax.conv_general_dilated) or isinstance(own, cls):
            return cls(checks.implementation(implementation))
        if checks.implementation(implementation) == "cuda":
            raise ValueError('implementation="cuda" cannot use a conv_general_dilated of your own')
        return own

    def __call__(
        self, x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
    ) -> jax.Array:
        spatial, groups = x.shape[1:-1], options["feature_group_count"]
        strides = windows.per_axis("strides", strides, len(spatial))
        dilation = windows.per_axis("kernel_dilation", options["rhs_dilation"], len(spatial))
        if x.shape[-1] != kernel.shape[-2] * groups:
            raise ValueError(
                f"inputs must have {kernel.shape[-2] * groups} features on its last axis, "
                f"got {x.shape[-1]}"
            )
        if kernel.shape[-1] % groups:
            raise ValueError(
                f"feature_group_count must divide the layer's {kernel.shape[-1]} output features, "
                f"got {groups}"
            )
        spans = _spans(kernel, dilation)
        edges = (
            lax.padtype_to_pads(spatial, spans, strides, padding)
            if isinstance(padding, str)
            else padding
        )
        axes = list(zip(spatial, spans, edges, strict=True))
        symbolic = not all(isinstance(n, int | np.integer) for pair in edges for n in pair)
        obstacles = {
            "input_dilation": any(d != 1 for d in options["lhs_dilation"]),
            "negative padding": any(isinstance(n, int) and n < 0 for pair in edges for n in pair),
            "symbolic padding": symbolic and padding != "SAME",
            "a window larger than the padded input": any(
                checks.exceeds(span, n + sum(pair)) for n, span, pair in axes
            ),
        }
        dtype = options.get("preferred_element_type")
        if _needs_lax(self.implementation, x, kernel, dtype, obstacles):
            options |= {"window_strides": strides, "padding": padding}
            return _on_lax(lax.conv_general_dilated, x, kernel, **options)
        y = conv(
            x,
            kernel,
            stride=strides,
            padding=padding if symbolic else edges,
            dilation=dilation,
            groups=options["feature_group_count"],
            precision=options["precision"],
            implementation=self.implementation,
        )
        target = options.get("out_sharding")
        return y if target is None else jax.reshard(y, target)


def _upsample(
    layer: Any, x: jax.Array, kernel: jax.Array, padding: Any, strides: tuple
) -> jax.Array:
    """`lax.conv_transpose` with a layer's options. Its padding goes around the dilated input."""
    dilation = _per_axis("kernel_dilation", layer.kernel_dilation, x.ndim - 2)
    cuts = padding
    more: tuple = ()
    if isinstance(padding, str):
        obstacles = {f"padding {padding!r}": padding not in ("SAME", "VALID")}
    else:
        spans = _spans(kernel, dilation)
        both = [[k - 1 - n for n in pair] for k, pair in zip(spans, padding, strict=True)]
        cuts = [[max(n, 0) for n in pair] for pair in both]
        more = tuple(tuple(max(-n, 0) for n in pair) for pair in both)
        axes = zip(x.shape[1:-1], strides, spans, cuts, strict=True)
        obstacles = {
            "padding that leaves no window": any(
                isinstance(n, int) and (n - 1) * s + k <= sum(cut) for n, s, k, cut in axes
            )
        }
    obstacles["an empty image"] = 0 in x.shape[1:-1]
    dtype = getattr(layer, "preferred_element_type", None)
    if _needs_lax(layer.implementation, x, kernel, dtype, obstacles):
        options = {"strides": strides, "padding": padding, "rhs_dilation": dilation}
        options |= {"transpose_kernel": layer.transpose_kernel}
        return _on_lax(lax.conv_transpose, x, kernel, layer.precision, dtype, **options)
    if not layer.transpose_kernel:
        kernel = lax.rev(kernel, range(x.ndim - 2)).swapaxes(-1, -2)
    y = conv_transpose(
        x,
        kernel,
        stride=strides,
        padding=cuts,
        dilation=dilation,
        precision=layer.precision,
        implementation=layer.implementation,
    )
    return jnp.pad(y, [(0, 0), *more, (0, 0)]) if any(map(any, more)) else y


def _per_axis(name: str, value: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    return windows.per_axis(name, 1 if value is None else value, rank)


def _wrap(y: jax.Array, axis: int, period: int, round_down: bool) -> jax.Array:
    """Sums `y` around a circle, centred as Flax's "CIRCULAR" does."""
    length = y.shape[axis]
    before = ((period - length) % (2 * period) + (not round_down)) // 2 % period
    edges = [(0, 0)] * y.ndim
    edges[axis] = before, -(before + length) % period
    y = jnp.pad(y, edges)
    turns = y.shape[axis] // period
    return y.reshape(*y.shape[:axis], turns, period, *y.shape[axis + 1 :]).sum(axis)


def transposed_kernel_shape(layer: Any, in_features: int, out_features: int) -> tuple[int, ...]:
    channels = (out_features, in_features)[:: 1 if layer.transpose_kernel else -1]
    return (*layers.window_of(layer.kernel_size), *channels)


def masked(kernel: jax.Array, mask: Any) -> jax.Array:
    if mask is not None and mask.shape != kernel.shape:
        raise ValueError(f"mask must have the kernel's shape {kernel.shape}, got {mask.shape}")
    return kernel if mask is None else kernel * mask


def flax_conv_transpose(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, padding: Any
) -> jax.Array:
    """Flax's `ConvTranspose`, given promoted arrays and its canonical padding."""
    features = kernel.shape[-1 if layer.transpose_kernel else -2]
    if x.shape[-1:] != (features,):
        raise ValueError(f"inputs must have {features} features on its last axis, got {x.shape}")
    strides, circular = _per_axis("strides", layer.strides, kernel.ndim - 2), padding == "CIRCULAR"

    def function(x: jax.Array) -> jax.Array:
        y = _upsample(layer, x, kernel, "VALID" if circular else padding, strides)
        for axis, stride in enumerate(strides if circular else (), 1):
            y = _wrap(y, axis, x.shape[axis] * stride, layer.transpose_kernel)
        return y if bias is None else y + bias.reshape(*[1] * (y.ndim - 1), -1)

    return layers.over_batch_axes(function, x, kernel.shape[:-2])
