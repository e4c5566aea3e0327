"""The calls of the norm kernels, which see `x` as (instances, outer, channels, inner).

An instance has statistics of its own: it is an index of the vmap axis, or in a group norm an
example.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._src.core import checks, extension, sharding
from jax_ops._src.core.op import Arrays
from jax_ops._src.core.vmap import fold, unfold, vmap_size_of
from jax_ops._src.norm import reference
from jax_ops._src.norm.options import Extra, Operands, Options, pack

# Room for blocks' partial results, for each channel. The kernels use no more blocks than that.
LEAST_PARTS, MOST_PARTS, VALUES_OF_A_PART = 16, 1024, 128
NO_EXTRA = Extra(False, False)


class _Call:
    """Puts operands into the kernels' shapes. One that is not given is an empty array."""

    def __init__(self, options: Options, given: Operands, *others: jax.Array | None) -> None:
        self.options, self.x = options, given.x
        self.vmap_size = vmap_size_of([a for a in (*given, *others) if a is not None])
        self.real = checks.compute_dtype(given.x)
        batch, *sizes = given.x.shape[1:]
        pixels, self.channels = sizes if options.channels_last else sizes[::-1]
        self.examples: int = 1 if options.groups is None else batch
        outer = batch if options.groups is None else 1
        outer, inner = (outer * pixels, 1) if options.channels_last else (outer, pixels)
        self.instances, self.groups = (
            self.vmap_size * self.examples,
            options.groups or self.channels,
        )
        self.shape = self.instances, outer, self.channels, inner
        self.operands = [
            self.like_x(given.x),
            self.parameter(given.scale),
            self.parameter(given.bias),
            self.like_x(given.residual),
            self.parameter(given.shift),
        ]

    def like_x(self, array: jax.Array | None) -> jax.Array:
        return jnp.zeros(0, self.real) if array is None else fold(array, self.vmap_size, self.shape)

    def parameter(self, array: jax.Array | None) -> jax.Array:
        if array is None or array.ndim == 2:
            return self.like_x(None) if array is None else array
        return fold(array, self.vmap_size, (self.instances, self.channels))

    def statistic(self, array: jax.Array | None) -> jax.Array:
        shape = self.instances, self.groups
        return self.like_x(None) if array is None else fold(array, self.vmap_size, shape)

    def run(
        self, handler: str, types: Sequence[tuple], *operands: jax.Array, sums: bool, **flags: bool
    ) -> list[jax.Array]:
        """`types` has the shape and dtype of each result, and whether it is wanted."""
        results = [jax.ShapeDtypeStruct(shape if w else (0,), dtype) for shape, dtype, w in types]
        if 0 in self.shape:
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        values = self.shape[1] * self.shape[3]
        parts = jax.core.min_dim(values // VALUES_OF_A_PART + LEAST_PARTS, MOST_PARTS) * sums
        room = extension.scratch(self.instances * self.channels * parts * 4 * self.real.itemsize)
        options = {
            "group": np.int32(self.channels // self.groups if self.options.groups else 1),
            "epsilon": np.float64(self.options.epsilon),
            "alpha": np.float64(self.options.alpha),
        }
        formula = self.options.activation
        *found, _ = extension.call(
            handler,
            [*results, room],
            *self.operands,
            *operands,
            formula=formula,
            options=options,
            **flags,
        )
        return list(sharding.vary_like(found, self.operands))

    def forward(self, statistics: Arrays, result: bool, extra: Extra) -> list[jax.Array]:
        """The result, the mean, the variance and `Extra`. Given no statistics, it makes them."""
        made = (self.instances, self.groups), self.real, not statistics
        packs = (math.prod(self.shape) // pack(self.x),), np.uint8, extra.signs
        means = (self.instances, self.channels), self.real, extra.means
        types = (self.shape, self.x.dtype, result), made, made, packs, means
        given = map(self.statistic, statistics or (None, None))
        add_last = self.options.add_last
        return self.run("norm_forward", types, *given, sums=not statistics, add_last=add_last)

    def backward(
        self, arrays: Arrays, d_statistics: Sequence[Any], wanted: Operands, fixed: bool
    ) -> list[jax.Array]:
        """From the mean, variance, signs and cotangent: the first four operands' gradients."""
        sums = (self.instances, self.channels), self.real, wanted.scale
        like_x = self.shape, self.x.dtype
        types = (*like_x, wanted.x), sums, sums, (*like_x, wanted.residual)
        operands = *arrays, *map(self.statistic, d_statistics)
        return self.run("norm_backward", types, *operands, sums=wanted.scale, fixed=fixed)


def statistics(options: Options, x: jax.Array) -> Arrays:
    """The mean and the variance of the whole batch."""
    _, mean, variance, *_ = _Call(options, Operands(x)).forward([], result=False, extra=NO_EXTRA)
    if options.names:
        return reference.moments(mean, options.names, variances=variance)
    return mean, variance


def forward(options: Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    given = options.operands(args)
    call = _Call(options, given)
    known = [given.mean, given.variance] if options.has.mean else []
    if options.names:  # The devices exchange their statistics between two launches.
        known = list(statistics(options, given.x))
    extra = options.extra if len(vmap_sizes) > (1 if options.has.mean else 3) else NO_EXTRA
    y, *made, signs, means = call.forward(known, result=True, extra=extra)

    shape = call.vmap_size, *given.x.shape[1:]
    results = [y.reshape(shape)]
    if not options.has.mean:
        examples = shape[:1] if options.groups is None else shape[:2]
        results += [array.reshape(*examples, call.groups) for array in known or made]
    shapes = Extra((*shape[:-1], shape[-1] // pack(y)), (*shape[:2], call.channels))
    pairs = compress(zip((signs, means), shapes, strict=True), extra)
    return [*results, *(array.reshape(own) for array, own in pairs)]


def _of_shift(call: _Call, saved: Operands, means: jax.Array, *sums: jax.Array) -> jax.Array:
    """A channel's sum of the gradient of `x`, from its sums for the scale and the bias."""
    shape = call.vmap_size, call.examples, call.groups, call.channels // call.groups

    def by_group(array: jax.Array) -> jax.Array:
        array = array if array.ndim == 3 else array[:, None]
        return array.reshape(*array.shape[:2], *shape[2:])

    scale = 1 if saved.scale is None else by_group(saved.scale)
    weighted, plain = (scale * array.reshape(shape) for array in sums)
    rate = lax.rsqrt(saved.variance + call.options.epsilon)[..., None]
    distance = (by_group(means) - saved.mean[..., None]) * rate
    through_statistics = plain.mean(3, keepdims=True) + distance * weighted.mean(3, keepdims=True)
    return rate * (plain - through_statistics)


def backward(options: Options, vmap_sizes: Sequence[int | None], *args: Any) -> Arrays:
    saved, (signs, means), (d_y, *d_statistics) = options.saved(args)
    call = _Call(options, saved, signs, means, d_y, *d_statistics)
    lengths = options.operands(vmap_sizes)
    wanted = Operands(*(length is not None for length in lengths))
    d_y = jnp.zeros_like(saved.x) if d_y is None else d_y
    d_statistics = d_statistics or [None, None]
    packs = (math.prod(call.shape) // pack(saved.x),)
    arrays = (
        *map(call.statistic, (saved.mean, saved.variance)),
        call.like_x(None) if signs is None else fold(signs, call.vmap_size, packs),
        call.like_x(d_y),
    )
    linear = options.residual_is_linear  # Then its gradient is the cotangent itself.
    asked = wanted._replace(scale=True, residual=wanted.residual and not linear)

    def through_statistics(d_scale: jax.Array, d_bias: jax.Array) -> Arrays:
        """What `y` gives to the gradients of a batch norm's mean and variance."""
        rate = lax.rsqrt(saved.variance + options.epsilon)
        factor = rate if saved.scale is None else rate * saved.scale
        return -factor * d_bias, -0.5 * factor * rate * d_scale

    if options.names:  # The devices exchange those between two launches.
        sums_alone = asked._replace(x=False, residual=False)
        _, d_scale, d_bias, _ = call.backward(arrays, [None, None], sums_alone, fixed=True)
        pairs = zip(through_statistics(d_scale, d_bias), d_statistics, strict=True)
        totals = lax.pmean(
            [own if more is None else own + more for own, more in pairs], options.names
        )
        d_x, _, _, d_residual = call.backward(
            arrays, totals, asked._replace(scale=False), fixed=True
        )
    else:
        found = call.backward(arrays, d_statistics, asked, fixed=options.has.mean)
        d_x, d_scale, d_bias, d_residual = found

    def of_parameter(gradient: jax.Array, like: jax.Array | None) -> jax.Array:
        each = gradient.reshape(call.vmap_size, call.examples, call.channels)
        return each if like is None or like.ndim == 3 else each.sum(1)

    gradients = Operands(
        d_x,
        of_parameter(d_scale, saved.scale),
        of_parameter(d_bias, saved.bias),
        arrays[-1] if linear else d_residual,
        wanted.shift and of_parameter(_of_shift(call, saved, means, d_scale, d_bias), saved.shift),
        *(through_statistics(d_scale, d_bias) if options.has.mean else ()),
    )
    triples = compress(
        zip(gradients, lengths, saved._replace(residual=saved.x), strict=True), wanted
    )
    return [unfold(gradient, call.vmap_size, n, like) for gradient, n, like in triples]
