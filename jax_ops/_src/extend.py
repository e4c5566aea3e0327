"""The published face of the op mechanism: a checked description, and a plainer kernel contract."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks, dispatch, op, vmap
from jax_ops._src.core.call import Call
from jax_ops._src.core.dispatch import Implementation
from jax_ops._src.core.op import Arrays, Axes


def include_dir() -> str:
    """The folder to give a C++ compiler with `-I`, for headers such as `<jax_ops/handler.h>`.

    They also need the folder that `jax.ffi.include_dir()` gives, and C++17.
    """
    return str(Path(__file__).parents[1] / "include")


class Op:
    """An op with a reference in `jnp` and, if you have them, CUDA kernels.

    Calling it checks the operands against their axes. It then works under `jit`, `grad`, `jvp`,
    `vmap` and sharding as the library's own ops do.

    Args:
      name: Names the op in errors and profiles.
      operands: For each operand in order, its name and the names of its axes, as in
        `{"x": "row channel", "scale": "channel"}`. Axes of one name have one size.
      results: The axes of the result, or a tuple of them for several results.
      reference: `reference(*operands, **options)` gives the result, or the tuple of them, in plain
        `jnp`. It defines the op: it runs wherever no kernel does, and JAX differentiates it.
      forward: `forward(*operands, **options)` gives the same through `jax.ffi.ffi_call`. It sees
        one device's arrays, none of them empty. Each has one more axis in front, of one length for
        all, which stands for the caller's `vmap`s. So do its results.
      backward: `backward(wanted, *operands, *residuals, *cotangents, **options)` gives a tuple with
        each operand's gradient, on arrays of the same form. `wanted` has a flag for each operand,
        and a gradient that is not wanted may be None. Gradients are cast to their operands' dtypes.
      independent: The axes along which the op can be cut into parts that need nothing from each
        other. Shards of these stay on their devices. A result or gradient without such an axis has
        to be the sum of the parts' ones. A `vmap` becomes more of the first of these axes that
        leads every array that has it, and then copies no other operand.
      indices: The operands that are integers. They reach the functions as int32, and a value too
        large for that stays out of range. All other operands are floating.
      auxiliary: How many of the last results have no gradient, and so no cotangent.
      residuals: The axes of an array that the forward pass hands to `backward`, or a tuple of them
        for several. `reference` and `forward` then give one tuple, of the results and then these.
        The caller does not see them. Each must have all the independent axes.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jax_ops import extend
      >>> scaled = extend.Op(
      ...     "scaled",
      ...     operands={"x": "row channel", "scale": "channel"},
      ...     results="row channel",
      ...     reference=lambda x, scale, *, power: x**power * scale[None],
      ...     independent="row channel",
      ... )
      >>> print(jax.grad(lambda s: scaled(jnp.full((3, 2), 2.0), s, power=2).sum())(jnp.ones(2)))
      [12. 12.]
    """

    def __init__(
        self,
        name: str,
        *,
        operands: Mapping[str, str],
        results: str | Sequence[str],
        reference: Callable[..., Any],
        forward: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
        independent: str = "",
        indices: Sequence[str] = (),
        auxiliary: int = 0,
        residuals: str | Sequence[str] = (),
    ) -> None:
        if not (isinstance(operands, Mapping) and operands):
            raise TypeError(f"operands must be a dict of at least one operand, got {operands!r}")
        self._single = isinstance(results, str)
        self._operands = {key: _axes(f"operands[{key!r}]", axes) for key, axes in operands.items()}
        self._indices = (indices,) if isinstance(indices, str) else tuple(indices)
        if not set(self._indices) <= set(operands):
            raise ValueError(f"indices must be some of {tuple(operands)}, got {indices!r}")
        functions = {"reference": reference, "forward": forward, "backward": backward}
        for key, function in functions.items():
            if not callable(function) and (function is not None or key == "reference"):
                raise TypeError(f"{key} must be a function, got {function!r}")
        self._reference, self._forward, self._backward = reference, forward, backward

        ins = tuple(self._operands.values())
        outs, extra = _each("results", results), _each("residuals", residuals)
        if not outs:
            raise ValueError(f"results must have the axes of at least one result, got {results!r}")
        free = _axes("independent", independent)
        if not set(free) <= set().union(*ins):
            raise ValueError(f"independent must name axes of the operands, got {independent!r}")
        if not all(set(free) <= set(axes) for axes in extra):
            raise ValueError(
                f"residuals must each have the independent axes {independent!r}, since every part "
                f"of the op hands on its own, got {residuals!r}"
            )
        leading = (a for a in free if all(a not in axes[1:] for axes in ins + outs + extra))
        self._gives, kept = outs + extra, (True,) * len(ins) + (False,) * len(outs)
        self._described = op.Op(
            name=name,
            options=None,
            ins=ins,
            outs=outs,
            independent=free,
            batch=next(leading, None),
            reference=_reference,
            forward=None if forward is None else _forward,
            backward=None if backward is None else _backward,
            residuals=op.Residuals(kept, extra) if extra else None,
            auxiliary=checks.integer("auxiliary", auxiliary, 0, len(outs)),
            built_in=False,
        )

    def __repr__(self) -> str:
        return f"Op({self._described.name!r})"

    def __call__(
        self, *operands: ArrayLike, implementation: Implementation = None, **options: Any
    ) -> Any:
        """Runs the op.

        Args:
          *operands: In the order of their description.
          implementation: `"cuda"`, `"xla"`, or None for the kernels wherever they can run.
          **options: Static and hashable, for the op's functions. If there is one called
            `deterministic`, None in it is resolved from `XLA_FLAGS` first.
        """
        arrays = self._check(operands)
        if "deterministic" in options:
            options["deterministic"] = checks.deterministic(options["deterministic"])
        for key, value in options.items():
            try:
                hash(value)
            except TypeError:
                raise TypeError(f"{key} must be static and hashable, got {value!r}") from None
        # With the types, since 1, 1.0 and True are equal but would make different attributes.
        typed = tuple((key, options[key], type(options[key])) for key in sorted(options))
        described = dataclasses.replace(self._described, options=_Options(self, typed))
        results = dispatch.run(described, implementation, *arrays)
        return results[0] if self._single else tuple(results)

    def _check(self, operands: Sequence[ArrayLike]) -> list[jax.Array]:
        if len(operands) != len(self._operands):
            raise TypeError(
                f"{self._described.name} takes the operands {', '.join(self._operands)}, "
                f"got {len(operands)}"
            )
        arrays, sizes = [], dict[str, Any]()
        for (name, axes), operand in zip(self._operands.items(), operands, strict=True):
            array = (checks.indices if name in self._indices else checks.floating)(name, operand)
            pairs = list(zip(axes, array.shape, strict=False))
            if array.ndim != len(axes) or any(sizes.get(axis, n) != n for axis, n in pairs):
                needed = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes)
                raise ValueError(f"{name} must have shape ({needed}), got {array.shape}")
            sizes.update(pairs)
            arrays.append(array)
        return arrays


def _axes(argument: str, text: str) -> Axes:
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string of axis names, got {text!r}")
    names = tuple(text.split())
    usable = all(n.isidentifier() and n[0].isalpha() and not n.startswith("vmap") for n in names)
    if not usable or len(set(names)) < len(names):
        raise ValueError(
            f"{argument} must be distinct names, separated by spaces, that start with a letter "
            f"and not with 'vmap', got {text!r}"
        )
    return names


def _each(argument: str, texts: str | Sequence[str]) -> tuple[Axes, ...]:
    return tuple(_axes(argument, text) for text in ([texts] if isinstance(texts, str) else texts))


@dataclasses.dataclass(frozen=True)
class _Options:
    op: Op
    typed: tuple[tuple[str, Any, type], ...]

    def call(self, function: Any, *args: Any) -> Any:
        return function(*args, **{key: value for key, value, _ in self.typed})

    def results(self, name: str, function: Any, *operands: jax.Array) -> Arrays:
        found, alone = self.call(function, *operands), self.op._single and len(self.op._gives) == 1
        if isinstance(found, tuple | list) == alone:
            needed = "one array" if alone else "a tuple of arrays"
            raise ValueError(f"{name} of {self.op} must give {needed}, got {type(found).__name__}")
        return (found,) if alone else tuple(found)


def _types(arrays: Any) -> list[str]:
    return [f"{array.dtype}{list(array.shape)}" for array in arrays]


def _reference(options: _Options, *operands: jax.Array) -> Arrays:
    results = options.results("the reference", options.op._reference, *operands)
    ins, outs = options.op._described.ins, options.op._gives
    sizes: dict[str, Any] = {}
    if [result.ndim for result in results] != [len(axes) for axes in outs] or any(
        sizes.setdefault(axis, n) != n
        for axes, array in zip(ins + outs, (*operands, *results), strict=True)
        for axis, n in zip(axes, array.shape, strict=True)
    ):
        raise ValueError(
            f"the reference of {options.op} must give results with the axes {outs}, "
            f"got {_types(results)} from {_types(operands)}"
        )
    return results


def _whole(arrays: Arrays) -> tuple[int, list[jax.Array]]:
    """The length of the vmap axis, and the arrays with the shared ones copied along it."""
    size = vmap.vmap_size_of(arrays)
    return size, [jnp.broadcast_to(array, (size, *array.shape[1:])) for array in arrays]


def _forward(options: _Options, vmap_sizes: Sequence[int], *args: jax.Array) -> Arrays:
    operands, mapped = _whole(args)[1], jax.vmap(functools.partial(_reference, options))
    if any(0 in operand.shape for operand in operands):
        return mapped(*operands)[: len(vmap_sizes)]
    results = options.results("forward", options.op._forward, *operands)
    if _types(results) != (needed := _types(jax.eval_shape(mapped, *operands))):
        raise ValueError(f"forward of {options.op} must give {needed}, got {_types(results)}")
    return results[: len(vmap_sizes)]


def _backward(options: _Options, vmap_sizes: Sequence[int | None], *args: jax.Array) -> Arrays:
    (size, arrays), wanted = _whole(args), tuple(n is not None for n in vmap_sizes)
    operands = arrays[: len(wanted)]
    if any(0 in array.shape for array in arrays):
        call = Call(dataclasses.replace(options.op._described, options=options), "xla", saves=True)
        found = op.merge(wanted, jax.vmap(call.then("pullback", wanted).reference)(*arrays))
    else:
        found = options.call(options.op._backward, wanted, *arrays)
    if not isinstance(found, tuple | list) or len(found) != len(wanted):
        raise ValueError(f"backward of {options.op} must give a tuple of {len(wanted)} gradients")
    gradients = []
    for name, n, operand, gradient in zip(
        options.op._operands, vmap_sizes, operands, found, strict=True
    ):
        if n is None:
            continue
        if (shape := getattr(gradient, "shape", None)) != operand.shape:
            raise ValueError(
                f"backward of {options.op} must give {name} a gradient of shape {operand.shape}, "
                f"got {shape}"
            )
        gradients.append(vmap.unfold(gradient, size, n, operand))
    return gradients
