"""The primitive that carries a call through JAX's transformations.

It picks the kernel or the reference when it is lowered. Each transformation binds it again, with
one more step in its call:

- A linear op is its own tangent, and its transpose is its adjoint op.
- Any other op has a tangent that the reference computes, and whose transpose is the backward
  kernel. Reverse mode thus runs on the kernels, and forward mode works too. Under
  `implementation="cuda"` that tangent can only be transposed.
- All further derivatives come from the reference.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Recompute
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_ops._src.core import extension, partition, sharding, vmap
from jax_ops._src.core.call import Call, with_axis
from jax_ops._src.core.op import Arrays, Mask, merge

# Its parameters are the `call`, the `types` of its results, and `on_gpu`, its program there. Only
# from such a parameter does `jit` learn of a custom partitioning, and lower with the devices.
call_p = Primitive("jax_ops_call")
call_p.multiple_results = True


def _reference(call: Call, *args: jax.Array, portable: bool = False) -> Arrays:
    partitioning = call.op.partitioning
    if partitioning and partitioning.fails(jax.make_jaxpr(call.reference)(*args).jaxpr):
        return partition.on_automatic_mesh(call, Call.reference, *args, portable=portable)
    return call.reference(*args)


def _launch(call: Call, *shards: jax.Array) -> Arrays:
    if not call.has_kernel:  # The op of a sharded reduction may have none.
        return call.reference(*shards)
    return sharding.vary_like(vmap.launch(call, *shards), shards)


def _on_gpu(call: Call, *args: jax.Array) -> Arrays:
    if call.implementation == "xla" or not call.has_kernel:
        return _reference(call, *args)
    return partition.on_automatic_mesh(call, _launch, *args)


def _bind_shards(call: Call, *shards: jax.Array) -> Arrays:
    on_gpu: ClosedJaxpr | None = None
    try:
        traced = on_gpu = jax.make_jaxpr(functools.partial(_on_gpu, call))(*shards)
    except Exception as error:
        if call.implementation == "cuda" and not isinstance(error, extension.NotBuilt):
            raise
        # Only a GPU needs the kernel calls. Lowering for one traces them again, and so raises.
        traced = jax.make_jaxpr(call.reference)(*shards)
    return tuple(call_p.bind(*shards, call=call, types=tuple(traced.out_avals), on_gpu=on_gpu))


def bind(call: Call, *args: jax.Array) -> Arrays:
    """The results of `call`, on the kernel or the reference."""
    if not _awaits_transposition(call):
        _require_kernel(call)
    return partition.on_explicit_mesh(call, _bind_shards, *args)


def _awaits_transposition(call: Call) -> bool:
    """Whether it is a tangent whose transpose is the op's backward pass."""
    return len(call.derivatives) == 1 and call.steps[-1].kind == "tangent"


def _refuse(call: Call, reason: str) -> NoReturn:
    raise RuntimeError(
        f'{call.op.name} cannot run with implementation="cuda": {reason}. '
        'With implementation=None or "xla" it runs anywhere.'
    )


def _require_kernel(call: Call) -> None:
    if call.implementation != "cuda" or call.has_kernel:
        return
    if call.is_backward or not call.derivatives:
        _refuse(call, f"it has no {'backward' if call.is_backward else 'forward'} kernel")
    raise TypeError(
        f'{call.op.name} with implementation="cuda" has first derivatives in reverse mode '
        'only. For forward mode or higher derivatives, pass implementation=None or "xla".'
    )


def _run_eagerly(*args: jax.Array, **params: Any) -> Arrays:
    # To find the source of a NaN or infinity, `jit` would bind the primitive again, without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(functools.partial(call_p.bind, **params))(*args)
    for kind, mode, found in ("nan", jax.debug_nans, jnp.isnan), ("inf", jax.debug_infs, jnp.isinf):
        if mode.value and any(found(result).any() for result in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {params['call']}")
    return results


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"jax_ops is using the slower jnp references of its ops: {obstacle}.", stacklevel=1
    )


def lower_kernel(
    ctx: mlir.LoweringRuleContext, *args: Any, call: Call, on_gpu: ClosedJaxpr | None, **_: Any
) -> Any:
    function = jaxpr_as_fun(on_gpu) if on_gpu else functools.partial(_on_gpu, call)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def lower_reference(ctx: mlir.LoweringRuleContext, *args: Any, call: Call, **params: Any) -> Any:
    module = ctx.module_context
    _require_kernel(call)
    if call.implementation == "cuda":
        platforms = ", ".join(p for p in module.platforms if p != "cuda")
        _refuse(call, f"the program is being compiled for {platforms}, not for an NVIDIA GPU")
    # A custom partitioning needs the devices, and would keep an export from being serialised.
    exported = module.lowering_parameters.for_export
    portable = exported or getattr(module.axis_context, "device_assignment", None) is None
    function: Callable = functools.partial(_reference, call, portable=portable)
    if call.op.composite and call.implementation is None and call.has_kernel:
        if not portable:
            return lower_kernel(ctx, *args, call=call, **params)
        function = functools.partial(_launch, call)
    elif getattr(module.axis_context, "num_devices", 0) == 1 and not (exported and call.steps):
        # Nothing is partitioned. An export may yet be, but only its derivatives would go wrong.
        function = call.reference
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _lower_for_gpu(ctx: mlir.LoweringRuleContext, *args: Any, call: Call, **params: Any) -> Any:
    if call.implementation == "xla" or call.op.composite or not call.has_kernel:
        return lower_reference(ctx, *args, call=call, **params)
    obstacle = extension.obstacle() if call.op.built_in else None
    if obstacle is None:
        try:
            return lower_kernel(ctx, *args, call=call, **params)
        except extension.NotBuilt as reason:
            obstacle = str(reason)
    if call.implementation == "cuda":
        _refuse(call, obstacle)
    _warn_once(obstacle)
    return lower_reference(ctx, *args, call=call, **params)


def _batch(args: Arrays, dims: Sequence[int | None], *, call: Call, **_: Any) -> tuple:
    args = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims, strict=True)]
    mapped = tuple(d is not None for d in dims)
    batched = call.then("vmap", mapped)
    # A `vmap` over a `custom_jvp` maps a tangent in reverse mode too. If that is the tangent of a
    # mapped call, the kernel stays in reach. Many tangents at one point, as in `jacfwd`, are not.
    if _awaits_transposition(call) and any(mapped[: sum(call.parent.kept)]):
        kept = call.parent.kept
        operands = merge(kept, mapped, [True] * len(kept))[: len(call.op.ins)]
        swapped = call.parent.then("vmap", operands).then(*call.steps[-1])
        needed = [swapped.vmap_axes[0] in axes for axes in swapped.ins]
        if any(operands) and all(compress(needed, mapped)):
            batched, args = swapped, with_axis(args, mapped, needed)
    results = bind(batched, *args)
    return results, [0] * len(results)


def _jvp(args: Arrays, tangents: Sequence[Any], *, call: Call, **params: Any) -> tuple:
    if call.op.adjoint:
        return call_p.bind(*args, call=call, **params), bind(call, *tangents)
    wanted, count = tuple(not isinstance(t, ad.Zero) for t in tangents), len(call.outs)
    primal = call
    if call.op.residuals and not call.derivatives:
        # The reference makes a gradient that `backward` lacks from the operands, and so all others.
        saves = all(compress(call.op.on_kernel or (), wanted))
        primal = dataclasses.replace(call, saves=saves or call.saves)
    if len(primal.outs) > count:
        results = _bind_shards(primal, *args)
    else:
        results = call_p.bind(*args, call=call, **params)
    tangent = primal.then("tangent", wanted)
    if not _awaits_transposition(tangent):
        _require_kernel(tangent)
    types, moving = [t.to_tangent_aval() for t in params["types"]], call.differentiable
    given = *compress((*args, *results), primal.kept), *compress(tangents, wanted)
    pushed = call_p.bind(*given, call=tangent, types=tuple(types[:moving]), on_gpu=None)
    return results[:count], [*pushed, *map(ad.Zero, types[moving:])]


def _gradients(call: Call, wanted: Mask, read: Mask, *args: jax.Array) -> list[Any]:
    """From the residuals and cotangents of a call of the op itself, the wanted gradients."""
    gradients: list[Any] = [None] * len(wanted)
    on_kernel = (call.implementation != "xla" and call.op.on_kernel) or (True,) * len(wanted)
    if call.op.residuals and not call.saves:
        on_kernel = (False,) * len(wanted)
    for side, implementation in ((True, call.implementation), (False, "xla")):
        mask = tuple(w and k == side for w, k in zip(wanted, on_kernel, strict=True))
        if any(mask):
            backward = dataclasses.replace(call, implementation=implementation)
            gradients = merge(mask, bind(backward.then("pullback", mask, read), *args), gradients)
    return list(compress(gradients, wanted))


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, **_: Any) -> list:
    skips = call.op.skips_zeros and _awaits_transposition(call)
    read = tuple(not (skips and isinstance(c, ad.Zero)) for c in cotangents)
    if not any(read):
        return [None] * len(args)
    cotangents = tuple(map(ad.instantiate_zeros, compress(cotangents, read)))
    if call.op.adjoint:
        return list(
            bind(dataclasses.replace(call, op=call.op.adjoint(call.op.options)), *cotangents)
        )
    linear = tuple(map(ad.is_undefined_primal, args))
    if _awaits_transposition(call):
        count = sum(call.parent.kept)
        gradients = _gradients(call.parent, call.steps[-1].mask, read, *args[:count], *cotangents)
        return merge(linear, compress(gradients, linear[count:]))
    # The call is linear in these operands, so its pullback ignores their values.
    args = tuple(ad.zeros_like_aval(a.aval) if u else a for a, u in zip(args, linear, strict=True))
    return merge(linear, bind(call.then("pullback", linear), *args, *cotangents))


def _checkpoint(
    policy: Callable[..., Any], unknown: Mask, available: Mask, equation: JaxprEqn
) -> tuple:
    """Splits a call between the passes of `jax.checkpoint`, whose policies know only JAX's own ops.

    Returns:
      The call in the forward and in the backward pass, or None; for each result whether it is
      unknown in the first and available in the second; and the operands to keep for the second.
    """
    count, pairs = len(equation.outvars), zip(equation.invars, available, strict=True)
    kept = [operand for operand, there in pairs if isinstance(operand, Var) and not there]
    if any(unknown):
        return None, equation, [True] * count, [True] * count, kept
    call, shown = equation.params["call"], []
    if call.op.counts_as:
        inside = jax.make_jaxpr(call.reference)(*(operand.aval for operand in equation.invars)).eqns
        shown = [seen for seen in inside if seen.primitive is call.op.counts_as]
    for seen in shown or [equation]:
        verdict = policy(seen.primitive, *(operand.aval for operand in seen.invars), **seen.params)
        if verdict is Recompute or not verdict:
            return equation, equation, [False] * count, [True] * count, kept
    return equation, None, [False] * count, [False] * count, []


call_p.def_impl(_run_eagerly)
call_p.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(call_p, lower_reference)
mlir.register_lowering(call_p, _lower_for_gpu, platform="cuda")
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
partial_eval.partial_eval_jaxpr_custom_rules[call_p] = _checkpoint  # type: ignore[assignment]
