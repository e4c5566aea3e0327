"""Chooses the CPU variants of the `sampled` tests that a run takes.

Each variant is a few compilations, and the ops share the mechanism that most of them test.
"""

import collections
import random
import subprocess
from pathlib import Path

OPS_FOR_A_CHECK, OPS_FOR_A_TEST = 1, 2


def commit():
    """The start of the hash of the commit under test, or "0" outside a repository."""
    try:
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "HEAD"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)[:12]
    except (OSError, subprocess.CalledProcessError):
        return "0"


def _op(item):
    params = item.callspec.params
    if "entry" in params:
        return params["entry"].name
    return item.callspec.indices.get("case", params.get("name"))


def choose(items, seed):
    """For each test or check, one variant each of a few ops. No op misses a whole convention."""
    tests = collections.defaultdict(lambda: collections.defaultdict(list))
    conventions = collections.defaultdict(list)
    for item in items:
        check = item.callspec.params.get("check")
        tests[item.nodeid.partition("[")[0], check][_op(item)].append(item)
        if check:
            conventions[check.partition("/")[0], _op(item)].append(item)

    chosen = set()
    for (test, check), ops in tests.items():
        rng = random.Random(f"{seed} {test} {check}")
        count = min(OPS_FOR_A_CHECK if check else OPS_FOR_A_TEST, len(ops))
        chosen.update(map(rng.choice, rng.sample(list(ops.values()), count)))
    for key, variants in conventions.items():
        if chosen.isdisjoint(variants):
            chosen.add(random.Random(f"{seed} {key}").choice(variants))
    return chosen
