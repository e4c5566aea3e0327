"""What the runner needs to know about a row of the benchmark."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

OURS = "jax_ops"  # The op with implementation=None.
REFERENCE = "reference"  # The op with implementation="xla".
FLAX = "flax"  # A whole model with its framework's own layers.
ACCELERATED = "accelerate"  # The same source, with `jax_ops.accelerate` around its loss.

# The limits of an H100 80GB HBM3, for the floors.
COPY_BYTES_PER_MS = 3.025e9
BF16_FLOPS_PER_MS = 798e9
MULTIPLY_ADDS_PER_MS = 29.6e9  # In float32, without tensor cores.
SHARED_ACCESSES_PER_MS = 132 * 1.98e6  # Each multiprocessor serves one warp-wide word a cycle.

QUEUE_SECONDS = 0.03

PASSES = ("forward", "both")
Pair = tuple[float, float]  # Milliseconds, for each of the passes.
Target = tuple[float | None, float]  # The forward pass alone may have none.


def near(rng: random.Random, size: int) -> int:
    """A random size within 40% of `size`."""
    return max(round(size * rng.uniform(0.6, 1.4)), 1)


@dataclasses.dataclass(frozen=True)
class Workload:
    """
    Attributes:
      arrays: Makes the arguments of the contenders from a random key.
      differentiate: The positions of the arguments whose gradients are timed. Without any, the
        second pass only repeats the first.
      contenders: Functions that compute the same result. Names that start with `OURS` are the
        library's, and so is `REFERENCE`. The others are peers.
      reference: The contender that every result is checked against.
      torch_contenders: More peers, which take and give Torch tensors.
      tolerance: The relative error that a contender may have, if rounding allows less.
      inexact_peers: Peers that are known to round more than that, and the error that each may have.
      composite: Several ops, between which values are rounded to the first argument's dtype.
      queue_seconds: The length of a timed queue of calls.
      autotuned: Whether compiling is mostly cuDNN's search for algorithms. A worker process does
        that, so the workload must pickle.
      on_device: Whether contenders are compared by their time on the device, since to dispatch a
        call can take longer than it runs. With peers in Torch, the workload must then pickle too.
      large: Whether XLA's search for its products' algorithms takes much of the card's memory.
      floor: The least time that the card's nearest limit allows.
      target: The times to reach.
    """

    name: str
    description: str
    arrays: Callable[[jax.Array], Sequence[jax.Array]]
    differentiate: tuple[int, ...]
    contenders: Mapping[str, Callable[..., jax.Array]]
    floor: Pair
    target: Target | None = None
    reference: str = REFERENCE
    autotuned: bool = False
    on_device: bool = False
    large: bool = False
    tolerance: float = 1e-3
    inexact_peers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    composite: bool = False
    queue_seconds: float = QUEUE_SECONDS
    torch_contenders: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    @property
    def needs_worker(self) -> bool:
        """Whether it takes seconds to compile under a lock of the process, as Torch does too.

        Workers share the card's memory, which only workloads of a layer's size leave room for.
        """
        return self.autotuned or (self.on_device and bool(self.torch_contenders))
