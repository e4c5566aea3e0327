"""What Flax layers of several ops share. This module does not import Flax."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks, windows
from jax_ops._src.core.windows import Sizes

Layer = TypeVar("Layer", bound=type)


class _Constructor:
    """A class's signature, from its own `__init__`: a subclass may have another.

    An `__init__` that only forwards its arguments lists the real ones in its attribute `forwarded`.
    """

    def __get__(self, instance: Any, owner: Any) -> inspect.Signature:
        if instance is not None:  # The signature of an instance is that of its call.
            raise AttributeError("__signature__")
        init = owner.__init__
        return getattr(init, "forwarded", None) or inspect.signature(functools.partial(init, None))


def shows_signature(cls: Layer) -> Layer:
    """For an NNX layer, whose metaclass would show `inspect` only `(*args, **kwargs)`."""
    cls.__signature__ = _Constructor()  # type: ignore[attr-defined]
    return cls


def forwards_to(flax_class: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For an `__init__` that takes keywords of its own, and Flax's, which vary by version."""
    theirs = inspect.signature(functools.partial(flax_class.__init__, None))

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(init).parameters.values() if p.kind is p.KEYWORD_ONLY]
        signature = theirs.replace(parameters=[*theirs.parameters.values(), *own])

        @functools.wraps(init)
        def checked(self: Any, *args: Any, **keywords: Any) -> None:
            try:
                signature.bind_partial(*args, **keywords)  # A misspelling is blamed first.
                signature.bind(*args, **keywords)
            except TypeError as error:
                known = ", ".join(signature.parameters)
                message = f"{flax_class.__name__}() {error}. Its arguments are {known}"
                raise TypeError(message) from None
            init(self, *args, **keywords)

        checked.forwarded = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def window_of(kernel_size: Sizes) -> tuple[int, ...]:
    """As in Flax's convolutions, an int is a window of one axis."""
    return tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,)


class Counts(NamedTuple):
    """The caller's words for the counts of features and groups, for errors."""

    inputs: str = "in_features"
    outputs: str = "out_features"
    groups: str = "feature_group_count"

    def check(self, inputs: int, outputs: int, groups: int, least: int = 1) -> tuple[int, int, int]:
        """The three counts. `least` is that of the outputs."""
        inputs = checks.integer(self.inputs, inputs, 1)
        outputs = checks.integer(self.outputs, outputs, least)
        groups = checks.integer(self.groups, groups, 1)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{self.groups} must divide both {self.inputs}, {inputs}, and {self.outputs}, "
                f"{outputs}, got {groups}"
            )
        return inputs, outputs, groups


NNX, LINEN = Counts(), Counts("the number of features of x", "features")


def check_window(layer: Any) -> tuple[int, ...]:
    """Checks what needs no input under the layer's own names, and gives the window's size."""
    size = window_of(layer.kernel_size)
    if not 1 <= len(size) <= windows.MAX_RANK:
        raise ValueError(f"kernel_size must have 1 to 3 entries, got {layer.kernel_size!r}")
    windows.per_axis("strides", layer.strides, len(size))
    windows.per_axis("kernel_dilation", layer.kernel_dilation, len(size))
    return windows.per_axis("kernel_size", size, len(size))


def window_options(layer: Any, x: jax.Array) -> dict[str, Any]:
    """The window's keywords for an op on `x`, checked under the layer's own names."""
    options = {
        "stride": layer.strides,
        "padding": layer.padding,
        "dilation": layer.kernel_dilation,
    }
    size = window_of(layer.kernel_size)
    windows.Window.over(x.shape[1:-1], size, **options, names=windows.OF_LAYERS)
    return options


def features_of(x: ArrayLike) -> int:
    shape = checks.array("x", x).shape
    if not shape:
        raise ValueError("x must have its features on a last axis, got a scalar")
    return shape[-1]


def prepare(
    x: ArrayLike, in_features: int, dtype: DTypeLike | None, *parameters: jax.Array
) -> jax.Array:
    """The input in the layer's dtype. By default that is its promotion with the parameters."""
    x = checks.array("x", x)
    if x.shape[-1:] != (in_features,):
        raise ValueError(f"x must have {in_features} features on its last axis, got {x.shape}")
    return x.astype(dtype or checks.common_dtype(x, *parameters))


def over_batch_axes(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, kernel_size: Sizes
) -> jax.Array:
    """A convolution with any number of batch axes, as Flax's take."""
    batch_rank = x.ndim - len(window_of(kernel_size)) - 1
    # An int on an image is far more likely a mistake than a 1-D window with two batch axes.
    if batch_rank < 0 or (batch_rank > 1 and not isinstance(kernel_size, Sequence)):
        raise ValueError(
            f"kernel_size must have one entry for each spatial axis of x, as in (3, 3) for images, "
            f"got {kernel_size!r} for x of shape {x.shape}"
        )
    batch = x.shape[:batch_rank]
    y = function(x.reshape(math.prod(batch), *x.shape[batch_rank:]))
    return y.reshape(*batch, *y.shape[1:])
