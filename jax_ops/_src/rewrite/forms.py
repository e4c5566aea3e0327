"""One form for the many ways to write the same equation."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation, JaxprEqn

from jax_ops._src.core.checks import FLOATS


class Form(NamedTuple):
    """
    Attributes:
      op: Mostly a primitive's name. `"view"` has the same elements in the same order, perhaps in a
        wider type. `"round"` is a cast to a narrower floating type. `"constant"` has one `value`
        everywhere. None is what no rule may look into.
      value: A number, or a symbolic size.
    """

    op: str | None
    args: Sequence[Any] = ()
    params: Mapping[str, Any] = {}
    value: Any = None


UNKNOWN = Form(None)
MOVES = ("view", "transpose", "broadcast_in_dim")  # These compute nothing.
POWERS = {0.5: "sqrt", -0.5: "rsqrt"}
FOLDS: dict[str | None, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "gt", "lt")},
    **dict.fromkeys((*MOVES, "round", "convert_element_type", "stop_gradient"), lambda x: x),
}


def view(node: Any) -> Form:
    return node.form if node.form.op == "constant" else Form("view", [node])


def holds(wide: Any, narrow: Any) -> bool:
    """Whether both are floating types, and the first has every value of the second."""
    return (
        wide in FLOATS and narrow in FLOATS and (wide == narrow or wide.itemsize > narrow.itemsize)
    )


def is_enabled(dtype: Any) -> bool:
    """A function may enable 64 bits for itself, where its replacements would not have them."""
    return dtype not in FLOATS or jax.dtypes.canonicalize_dtype(dtype) == dtype


def is_annotated(equation: JaxprEqn) -> bool:
    """Whether its author has said where or how XLA is to run it."""
    # From JAX 0.12.1 on, `compute_on` is a primitive of its own, which no rule enters.
    return bool(getattr(equation.ctx, "compute_type", None) or equation.ctx.xla_metadata)


def _is_ordinary(aval: Any) -> bool:
    """Whether it is an array of real numbers or flags that is not empty."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and (aval.dtype in FLOATS or aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer))
        and 0 not in aval.shape
    )


def of_value(aval: Any, value: Any) -> Form:
    if not _is_ordinary(aval) or isinstance(value, jax.core.Tracer):
        return UNKNOWN
    if aval.size == 1:
        return Form("constant", value=np.asarray(value).astype(aval.dtype).item())
    if aval.ndim == 1 and aval.dtype not in FLOATS and not isinstance(value, jax.Array):
        value = np.asarray(value)  # What NumPy has worked out for an index.
        if (value == value[0]).all():
            return Form("constant", value=value[0].item())
        if aval.dtype != bool and (value == np.arange(aval.size)).all():
            return Form("iota", params={"dimension": 0})
    return UNKNOWN


def of_equation(equation: JaxprEqn, args: Sequence[Any]) -> Form:
    """That of its first result."""
    result: Any = equation.outvars[0].aval
    avals = result, *(arg.aval for arg in args)
    if equation.effects or is_annotated(equation) or not all(map(_is_ordinary, avals)):
        return UNKNOWN
    if equation.primitive.name == "dim_as_value":
        return Form("constant", value=equation.params["dim"])
    form = _renamed(Form(equation.primitive.name, args, equation.params), result)
    if form.op in FOLDS and all(arg.form.op == "constant" for arg in form.args):
        return _folded(form, result.dtype)
    return form


def _renamed(form: Form, result: Any) -> Form:
    op, args, params, _ = form
    if op == "convert_element_type" and {result.dtype, args[0].aval.dtype} <= set(FLOATS):
        return Form("view" if holds(result.dtype, args[0].aval.dtype) else "round", args)
    if op in ("squeeze", "pvary", "copy") or (op == "reshape" and params["dimensions"] is None):
        return Form("view", args)
    if op == "reshard" and (
        args[0].form.op == "constant" or args[0].aval.sharding.spec == result.sharding.spec
    ):
        return Form("view", args)
    if op in ("slice", "dynamic_slice", "gather") and _takes_all(form, result):
        return Form("view", args[:1])
    if op == "select_n" and args[0].form.op == "constant" and args[0].aval.dtype == bool:
        return Form("view", [args[1 + args[0].form.value]])
    if op == "psum" and params["axis_index_groups"] is None:  # As `vmap` leaves it.
        return Form("reduce_sum", args, params) if _are_positions(params["axes"]) else form
    if op in ("square", "integer_pow", "pow"):
        power = args[1].form.value if op == "pow" else params.get("y", 2)
        if args[0].aval.shape == result.shape and (power == 2 or power in POWERS):
            return Form("mul", [args[0]] * 2) if power == 2 else Form(POWERS[power], args[:1])
    return form


def _are_positions(axes: Sequence[Any]) -> bool:
    return all(isinstance(axis, int | np.integer) for axis in axes)


def _takes_all(form: Form, result: Any) -> bool:
    """Whether a slice or a gather gives its whole operand, as for `x[..., 0]` with one element."""
    operand, *indices = form.args
    if form.op != "gather":
        return operand.aval.shape == result.shape
    whole = tuple(form.params["slice_sizes"]) == operand.aval.shape
    return whole and operand.aval.size == result.size and indices[0].form.value == 0


def _folded(form: Form, dtype: Any) -> Form:
    values = [arg.form.value for arg in form.args]
    symbolic = any(map(jax.export.is_symbolic_dim, values))
    if symbolic:  # Whether it equals a number is not known, and it mixes with whole numbers only.
        numbers = [value for value in values if not jax.export.is_symbolic_dim(value)]
        if form.op == "eq" or any(number % 1 != 0 for number in numbers):
            return form
        values = [int(value) if isinstance(value, float) else value for value in values]
    try:
        value = FOLDS[form.op](*values)
    except InconclusiveDimensionOperation:
        return form
    if jax.export.is_symbolic_dim(value):
        return Form("constant", value=value) if dtype.itemsize >= 4 else form
    with np.errstate(all="ignore"):
        rounded = np.asarray(value).astype(dtype).item()
    return Form("constant", value=rounded) if dtype in FLOATS or rounded == value else form
