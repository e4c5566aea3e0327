"""Every op through each check of `check_op`, on every route, against its oracle."""

import functools

import pytest

from jax_ops.testing import CHECKS, check_op
from tests.conventions.table import TABLE
from tests.helpers import floats

BODIES = "xla", "cuda"
ROUTES = *BODIES, "default", "host-default", "host-cuda"
ON_GPU = "cuda", "gpu-default"


def routes(check):
    """Where the mechanism has no part in a check, the two bodies of code are enough."""
    if check == "determinism/repeats":
        return "default", "gpu-default"
    plain = "dtypes/", "determinism/", "operands/", "modes/debug_nans", "modes/checkify"
    if check == "modes/export":
        return *BODIES, "default"  # On several devices, the kernels cannot be exported.
    if check == "transforms/jvp":
        return *ROUTES, "gpu-default"
    return BODIES if check.startswith(plain) else ROUTES


def applies(check, entry):
    count, floating = len(entry.names), len(floats(entry.arrays()))
    if "nested_vmap" in check:
        return count > (2 if "second" in check else 1)
    if "indices" in check:
        return floating < count
    return floating > 1 or "_with_float" not in check


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("check", "entry", "route"),
    [
        pytest.param(
            check,
            entry,
            route,
            id=f"{check}-{entry.name}-{route}",
            marks=[pytest.mark.gpu] * (route in ON_GPU),
        )
        for entry in TABLE
        for check in CHECKS
        if applies(check, entry)
        for route in routes(check)
    ],
    indirect=["route"],
)
def test_convention(check, entry, route):
    op = entry.op
    if check == "determinism/repeats" and entry.takes_deterministic:
        op = functools.partial(op, deterministic=True)
    # Where a check needs a longer batch, examples would otherwise repeat.
    batch = 8 if check.startswith(("sharding/", "determinism/")) else 4
    passed = check_op(
        op,
        *entry.arrays(batch=batch),
        batched=entry.batched,
        implementation=route,
        oracle=entry.oracle,
        checks=check,
        no_gradient=entry.constant,
        rounds_products=entry.rounds_products,
    )
    assert passed == (check,)
