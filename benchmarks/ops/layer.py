"""What the workloads of the norms, pools and resizes share: short ops, timed on the device."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax

from benchmarks.harness.workload import OURS, REFERENCE, Pair, Workload


class Layer(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def floor(self) -> Pair: ...

    @property
    def ours(self) -> Callable[..., jax.Array]: ...

    def arrays(self, key: jax.Array) -> list[jax.Array]: ...


def workload(
    name: str,
    layer: Layer,
    peers: dict[str, Any],
    target: float | None,
    differentiate: tuple[int, ...] = (0,),
    **fields: Any,
) -> Workload:
    """`target` is for both passes together, and `fields` are further ones of `Workload`."""
    return Workload(
        name=name,
        description=layer.description,
        arrays=layer.arrays,
        differentiate=differentiate,
        contenders={
            OURS: layer.ours,
            REFERENCE: functools.partial(layer.ours, implementation="xla"),
            **peers,
        },
        floor=layer.floor,
        target=None if target is None else (None, target),
        on_device=True,
        queue_seconds=0.005,
        **fields,
    )
