"""Runs the cases whose names start with one of the arguments, or all, on the kernels alone."""

import sys

import jax

from tests.paths import CASES

jax.config.update("jax_disable_most_optimizations", True)
chosen = [case for case in CASES if case.name.startswith(tuple(sys.argv[1:]) or "")]
for case in chosen:
    print(case.name, flush=True)
    jax.block_until_ready(case.run("cuda"))
print(f"{len(chosen)} cases ran")
