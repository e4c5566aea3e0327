"""Runs the cases whose names start with one of the arguments, or all, on the kernels alone."""

import sys

import jax

from tests import spy
from tests.paths import CASES
from tests.paths.case import NO_GRAPHS

spy.stop_poisoning()
chosen = [case for case in CASES if case.name.startswith(tuple(sys.argv[1:]) or "")]
for case in chosen:
    print(case.name, flush=True)
    lowered, arrays = case.lower_spied()
    program = lowered.compile(NO_GRAPHS)
    jax.block_until_ready(program(*arrays))
    spy.misaligned(program, arrays, spy.EVERY_BUFFER)
print(f"{len(chosen)} cases ran")
