"""Tiny workloads, and made-up results."""

import dataclasses
import itertools

from benchmarks.harness import results
from benchmarks.harness.workload import OURS, PASSES, REFERENCE, Workload
from benchmarks.ops import (
    activations,
)


def on_any_device(workload):
    """With the default, the reference and JAX's peers."""
    variant = f"{OURS} "
    anywhere = {name: f for name, f in workload.contenders.items() if not name.startswith(variant)}
    return dataclasses.replace(
        workload, contenders=anywhere, torch_contenders={}, queue_seconds=1e-4
    )


def relu(name="act/relu", **contenders):
    workload = on_any_device(activations._activation("relu", (3, 5), "float32", None))
    return dataclasses.replace(workload, name=name, contenders=workload.contenders | contenders)


def one_row():
    return [relu()]


def made_up(name, target=None, reference=9, commit="abc", device="NVIDIA H100 80GB HBM3", **peers):
    """A row in which we take 1 ms."""
    rest = {"scratch_bytes": 0, "data_bytes": 0, "compile_seconds": 0}
    times = {OURS: 1, f"{OURS} cuda": 0.1, REFERENCE: reference, **peers}
    contenders = {who: {p: {"ms": ms, **rest} for p in PASSES} for who, ms in times.items()}
    workload = Workload(name, "", None, (), dict.fromkeys(times), (1, 1), target)
    return results.Row(workload, {"device": device, "commit": commit}, contenders)


def on_device(row, **times):
    """The row, compared by its times on the device."""
    for who, which in itertools.product(row.contenders, PASSES):
        row.contenders[who][which]["device_ms"] = times.get(who, 0.5)
    return dataclasses.replace(row, workload=dataclasses.replace(row.workload, on_device=True))
