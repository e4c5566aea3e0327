"""The examples, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

from jax_ops.diagnostics import why_no_kernels

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *args):
    return subprocess.check_output(
        [sys.executable, "-m", f"examples.{name}", *args], text=True, cwd=EXAMPLES.parent
    )


def test_digits():
    output = run("digits")
    assert f"Implementation: {'xla' if why_no_kernels() else 'cuda'}" in output
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 96
