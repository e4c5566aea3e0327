"""Cross entropy fused with the product that makes its logits, a chunk of rows at a time."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import checks, sharding
from jax_ops._core.op import Arrays, Axes, Call, Mask, Op, Spread, numbered
from jax_ops.losses import entropy, lowering, totals
from jax_ops.losses.options import Operands, Request, check_classes, check_weights

CHUNK_ELEMENTS = 2**27
LEAST_CHUNK = 1024  # With fewer rows, reading the kernel and its gradient would take the time.


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    **options: Any,
) -> Any:
    """`cross_entropy(hidden @ kernel + bias, labels, **options)`, without ever holding the logits.

    The kernel's gradient is summed in float32. A NaN in an ignored row of `hidden` reaches no
    gradient.

    Args:
      hidden: `(..., D)`.
      kernel: `(D, classes)`.
      labels: Class indices, in the shape of `hidden` without its last axis.
      bias: `(classes,)`.
      transpose_kernel: Whether `kernel` is `(classes, D)`, as a tied embedding is.
      precision: That of the matrix products, as in `jnp.dot`.
      chunk_size: The most rows of logits that exist at once. By default 2**27 logits, and at
        least 1024 rows.
      **options: Those of `cross_entropy`, except `axis`.

    Example:
      >>> import jax.numpy as jnp, jax_ops
      >>> hidden, embedding = jnp.ones((2, 5, 16)), jnp.ones((100, 16))
      >>> labels = jnp.zeros((2, 5), int)
      >>> loss = jax_ops.linear_cross_entropy(hidden, embedding, labels, transpose_kernel=True)
      >>> print(f"{jnp.exp(loss):.1f}")
      100.0
    """
    hidden, kernel = checks.floating("hidden", hidden), checks.floating("kernel", kernel)
    labels, transposed = (
        checks.indices("labels", labels),
        checks.flag("transpose_kernel", transpose_kernel),
    )
    if hidden.ndim == 0:
        raise ValueError(f"hidden must have shape (..., D), got {hidden.shape}")
    depth = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[transposed] != depth:
        needed = f"(classes, {depth})" if transposed else f"({depth}, classes)"
        raise ValueError(f"kernel must have shape {needed} to match hidden, got {kernel.shape}")
    classes = kernel.shape[not transposed]
    check_classes("kernel", kernel.shape, classes)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must have shape {hidden.shape[:-1]}, got {labels.shape}")
    bias = None if bias is None else checks.floating("bias", bias)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"bias must have shape ({classes},), got {bias.shape}")
    if checks.integer("axis", options.pop("axis", -1), -checks.INT32_MAX) not in (-1, labels.ndim):
        raise ValueError("axis must be -1: the classes of a product come last")
    weights, class_weights = check_weights(
        options.pop("weights", None), options.pop("class_weights", None), labels.shape, classes
    )
    chunk = max(CHUNK_ELEMENTS // classes, LEAST_CHUNK) if chunk_size is None else chunk_size
    plan = _Plan(
        Request.of(1, **options), transposed, precision, checks.integer("chunk_size", chunk, 1)
    )
    return _linear_cross_entropy(
        plan, _Inputs(hidden, kernel, bias, labels, weights, class_weights)
    )


class _Inputs(NamedTuple):
    hidden: Any
    kernel: Any
    bias: Any
    labels: Any
    weights: Any
    class_weights: Any
    scale: Any = None


@dataclasses.dataclass(frozen=True)
class _Plan:
    request: Request
    transposed: bool
    precision: Any
    chunk: int

    def product(self, spec: str, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
        """An `einsum` over rows, depth and classes, in which K is the kernel's two axes."""
        spec = spec.replace("K", "cd" if self.transposed else "dc")
        return jnp.einsum(spec, a, b, precision=self.precision, preferred_element_type=dtype)  # type: ignore[call-overload]


@functools.partial(jax.jit, static_argnums=0)
def _linear_cross_entropy(plan: _Plan, given: _Inputs) -> Any:
    request, classes = plan.request, given.kernel.shape[not plan.transposed]
    example = jnp.zeros_like(given.hidden).sum(-1)  # Only its type is used.
    labels, weights = jax.tree.map(
        lambda a: sharding.like(a, example), (given.labels, given.weights)
    )
    real = checks.compute_dtype(*jax.tree.leaves(given))
    reduction = totals.Reduction.of(request, labels, weights, given.class_weights, classes, real)
    given = given._replace(labels=labels, weights=weights, scale=reduction.scale)

    # On an explicit mesh each device goes through its own rows. The rows come first, to keep their
    # sharding if the kernel is sharded over the same devices.
    rows, kernel = numbered("row", labels.ndim), ("depth", "class")[:: -1 if plan.transposed else 1]
    axes = _Inputs((*rows, "depth"), kernel, ("class",), rows, rows, ("class",), ())
    names = request.loss.results
    op = Op(
        name="linear_cross_entropy",
        options=(plan, jax.tree.structure(given)),
        ins=tuple(own for own, array in zip(axes, given, strict=True) if array is not None),
        outs=((), *[rows] * len(names)),
        split=rows,
        batch=None,
        lowering=_on_shard,
        spread=Spread("class", _spread),
    )
    call = Call.of(op, request.implementation)
    total, *results = sharding.on_explicit_mesh(call, call.lowering, *jax.tree.leaves(given))
    summed = request.reduction != "none"
    return reduction.finish(total if summed else None, dict(zip(names, results, strict=True)))


def _spread(options: tuple[_Plan, Any], _: str | None, names: Axes, *args: jax.Array) -> Arrays:
    plan, tree = options
    request = dataclasses.replace(plan.request, axis_name=names)
    return _on_shard((dataclasses.replace(plan, request=request), tree), *args)


def _on_shard(options: tuple[_Plan, Any], *args: jax.Array) -> Arrays:
    """The scaled sum of one device's rows, then their results."""
    plan, tree = options
    given, request = tree.unflatten(args), plan.request
    # Marked here, a shared parameter's gradient is summed over devices once, not for each chunk.
    parameters = given.kernel, given.bias, given.class_weights
    kernel, bias, class_weights = jax.tree.map(
        lambda a: sharding.vary_like([a], [given.hidden, given.labels])[0], parameters
    )
    given = given._replace(kernel=kernel, bias=bias, class_weights=class_weights)

    def value(*arrays: Any) -> tuple:
        return _value(plan, _Inputs(*arrays))

    def with_gradients(wanted: Mask, *arrays: Any) -> tuple:
        return _value_and_gradients(plan, wanted, _Inputs(*arrays))

    # A float16 gradient would underflow before a loss scale reaches it.
    narrow = jnp.result_type(given.hidden, given.kernel) == "float16"
    if request.reduction != "none" and request.axis_name is None and not narrow:
        value = totals.in_one_pass(value, with_gradients, 3)
    total, results = value(*given)
    return (total, *(results[name] for name in request.loss.results))


class _Chunks:
    """Deals rows out in turn, so that each chunk is sharded as evenly as the rows are."""

    def __init__(self, plan: _Plan, given: _Inputs) -> None:
        self.shape = given.labels.shape
        self.rows = rows = math.prod(self.shape)
        fewest = (rows + plan.chunk - 1) // plan.chunk
        self.count: Any = jax.core.max_dim(fewest, 1)
        if isinstance(rows, int):  # A few more chunks may avoid padding, and split evenly.
            nearby = range(self.count, 2 * self.count)
            self.count = max(nearby, key=lambda n: math.gcd(rows // n, 8) if rows % n == 0 else 0)
        self.size = (rows + self.count - 1) // self.count

    def split(self, array: jax.Array) -> jax.Array:
        inner = array.shape[len(self.shape) :]
        padding = [(0, self.size * self.count - self.rows)] + [(0, 0)] * len(inner)
        padded = jnp.pad(array.reshape(self.rows, *inner), padding)
        return padded.reshape(self.size, self.count, *inner).swapaxes(0, 1)

    def join(self, array: jax.Array) -> jax.Array:
        inner = array.shape[2:]
        flat = array.swapaxes(0, 1).reshape(self.size * self.count, *inner)
        return flat[: self.rows].reshape((*self.shape, *inner))

    def inputs(self, given: _Inputs) -> tuple[jax.Array, ...]:
        """Hidden states, labels and weights. Padding has weight 0."""
        weights = jnp.ones_like(given.labels, "float32") if given.weights is None else given.weights
        return tuple(map(self.split, (given.hidden, given.labels, weights)))


def _live(plan: _Plan, given: _Inputs, labels: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
    """Which rows pass a gradient back, and which have a bad label."""
    classes = totals.all_classes(plan.request, given.kernel.shape[not plan.transposed])
    ignored, bad = lowering.judge(plan.request.loss, labels, classes)
    return ~(ignored | bad | (weights == 0)), bad


def _rows(
    plan: _Plan,
    given: _Inputs,
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    scale: Any = None,
) -> dict[str, jax.Array]:
    limit = entropy.limit_of(plan.request, logits.shape[1])
    operands = Operands(logits, labels, weights, given.class_weights, limit, scale=scale)
    return entropy.of_rows(plan.request, operands)


def _logits(plan: _Plan, hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = plan.product("rd,K->rc", hidden, kernel)
    return logits if bias is None else logits + bias


def _summary(plan: _Plan, given: _Inputs, chunks: _Chunks, results: dict[str, jax.Array]) -> tuple:
    results = jax.tree.map(chunks.join, results)
    _, bad = _live(plan, given, given.labels, given.labels)
    return totals.scaled_sum(results["loss"], bad, given.scale), results


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(checks.compute_dtype(array))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded_logits(
    plan: _Plan, hidden: jax.Array, live: jax.Array, parameters: tuple, _: tuple
) -> jax.Array:
    """The logits. Parameters' tangents arrive on wide copies, which `scan` then sums in float32."""
    return _logits(plan, hidden, *parameters)


def _guarded_logits_jvp(plan: _Plan, args: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (hidden, live, (kernel, _), _), (d_hidden, _, _, (d_kernel, d_bias)) = args, tangents
    logits = _guarded_logits(plan, *args)
    alive = jnp.where(live[:, None], hidden, 0)
    change = _logits(plan, d_hidden, kernel, None) + _logits(
        plan, alive, d_kernel.astype(kernel.dtype), None
    )
    if d_bias is not None:
        change = _wide(change) + d_bias
    return logits, change.astype(logits.dtype)


_guarded_logits.defjvp(_guarded_logits_jvp)


def _value(plan: _Plan, given: _Inputs) -> tuple:
    """Its backward pass makes each chunk's logits again."""
    chunks, parameters = _Chunks(plan, given), (given.kernel, given.bias)
    wide = jax.tree.map(_wide, parameters)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(inputs: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        hidden, labels, weights = inputs
        live, _ = _live(plan, given, labels, weights)
        logits = _guarded_logits(plan, hidden, live, parameters, wide)
        return _rows(plan, given, logits, labels, weights)

    return _summary(plan, given, chunks, lax.map(step, chunks.inputs(given)))


def _value_and_gradients(plan: _Plan, wanted: Mask, given: _Inputs) -> tuple:
    """Three products for each chunk, as many as with the whole logits."""
    chunks, product = _Chunks(plan, given), jnp.result_type(given.hidden, given.kernel)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: tuple, inputs: tuple[jax.Array, ...]) -> tuple:
        (d_kernel, d_bias), (hidden, labels, weights) = sums, inputs
        logits = _logits(plan, hidden, given.kernel, given.bias)
        results = _rows(plan, given, logits, labels, weights, scale=given.scale)
        gradient = results.pop("gradient")
        if d_bias is not None:
            d_bias += gradient.sum(0, d_bias.dtype)
        gradient = gradient.astype(product)
        if d_kernel is not None:
            alive = jnp.where(_live(plan, given, labels, weights)[0][:, None], hidden, 0)
            d_kernel += plan.product("rd,rc->K", alive, gradient, checks.compute_dtype(gradient))
        d_hidden = plan.product("rc,K->rd", gradient, given.kernel) if wanted[0] else None
        return (d_kernel, d_bias), (d_hidden, results)

    real = checks.compute_dtype(*jax.tree.leaves(given[:3]))
    zeros = tuple(
        jnp.zeros_like(a, real) if w else None for a, w in zip(given[1:3], wanted[1:], strict=True)
    )
    sums, (d_hidden, results) = lax.scan(step, zeros, chunks.inputs(given))
    return _summary(plan, given, chunks, results), (jax.tree.map(chunks.join, d_hidden), *sums)
