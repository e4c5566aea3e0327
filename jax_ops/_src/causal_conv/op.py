"""The causal convolution as an op: its axes and the dtypes of its operands."""

from itertools import compress

from jax_ops._src.causal_conv import cuda, reference
from jax_ops._src.causal_conv.options import Operands, Options
from jax_ops._src.core import checks, dispatch, sharding
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays, Op

MAX_SIZE = checks.INT32_MAX // 2  # `kMaxSize` in ffi/causal_conv/causal_conv.h.

_DATA, _STATE = ("batch", "step", "channel"), ("batch", "lag", "channel")
_AXES = _DATA, ("tap", "channel"), ("channel",), ("batch", "step"), _STATE, ("batch",)


def causal_conv(
    operands: Operands, activation: str, return_state: bool, implementation: Implementation
) -> Arrays:
    """The result, and the next state if that is asked for."""
    x, kernel, bias, _, state, _ = operands
    given = tuple(operand is not None for operand in operands)
    op = Op(
        name="causal_conv",
        options=Options(activation, given, return_state),
        ins=tuple(compress(_AXES, given)),
        outs=(_DATA, _STATE) if return_state else (_DATA,),
        independent=("batch", "channel"),
        batch="batch",
        reference=reference.causal_conv,
        forward=cuda.forward,
        backward=cuda.backward,
    )
    # Parameters are widened, so that their gradients are summed over devices before any rounding.
    # The data and the state need one dtype, which has to hold both.
    real = checks.compute_dtype(*(a for a in (x, kernel, bias, state) if a is not None))
    as_given = checks.compute_dtype(x) == real and (state is None or state.dtype == x.dtype)
    data = x.dtype if as_given else real
    pairs = zip(operands, (data, real, real, None, data, None), strict=True)
    args = (a if dtype is None else a.astype(dtype) for a, dtype in pairs if a is not None)
    y, *kept = (result.astype(x.dtype) for result in dispatch.run(op, implementation, *args))
    return sharding.like(y, x), *kept
