"""Peers that are written in Torch. It is imported only when one of them runs."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp


def versions() -> dict[str, str]:
    packages = ("torch", "torchvision", "liger_kernel", "cut_cross_entropy")
    return {name: metadata.version(name) for name in packages if importlib.util.find_spec(name)}


@dataclasses.dataclass
class Compiled:
    """A function under `torch.compile`. Until its first call it pickles, if the function does."""

    function: Callable[..., Any]

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        import torch

        torch.compiler.reset()  # Or it stops compiling after a few shapes.
        return torch.compile(self.function, dynamic=False)

    def __call__(self, *args: Any) -> Any:
        return self.compiled(*args)


def eager_and_compiled(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"Torch": function, "torch.compile": Compiled(function)}


def passes(
    function: Callable[..., Any],
    differentiate: Sequence[int],
    cotangent: jax.Array,
    args: Sequence[jax.Array],
) -> tuple[Callable[[], tuple], Callable[[], tuple]]:
    """The forward pass and both passes, on copies of the arrays: some peers overwrite theirs."""
    import torch

    torch.backends.cudnn.benchmark = True
    tensors = [torch.from_dlpack(array).clone() for array in args]
    tensors = [t if t.is_floating_point() else t.long() for t in tensors]
    arrange = getattr(function, "arrange", lambda tensor: tensor)  # Into the peer's best layout.
    tensors = [arrange(t) for t in tensors]
    varied = [t.detach().requires_grad_(i in differentiate) for i, t in enumerate(tensors)]
    given = arrange(torch.from_dlpack(cotangent)) if cotangent.ndim else None

    def both() -> tuple:
        result = function(*varied)
        if not differentiate:
            return (result,)
        # To wake Torch's own thread for the backward pass can take longer than the pass.
        with torch.autograd.set_multithreading_enabled(False):
            return result, *torch.autograd.grad(result, [varied[i] for i in differentiate], given)

    return lambda: (function(*tensors),), both


def scratch_bytes(step: Callable[[], tuple]) -> int:
    """The most memory that a step holds besides its arguments and results, as XLA counts it."""
    import torch

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = sum(tensor.nbytes for tensor in step())
    return max(torch.cuda.max_memory_allocated() - before - results, 0)


def wait(_: Any) -> None:
    import torch

    torch.cuda.synchronize()


def to_jax(tensors: Sequence[Any]) -> list[jax.Array]:
    import torch

    dense = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
    wait(dense)
    return [jnp.from_dlpack(tensor) for tensor in dense]


def release() -> None:
    """Hands Torch's cached memory back, for JAX's next workload."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
