"""The benchmark's one command. Without a subcommand it is `time`."""

import importlib
import os
import sys
from collections.abc import Sequence

# A module is imported when its command runs, so that timing does not wait for Flax or Matplotlib.
COMMANDS = {
    "time": ("ops.run", "times tables or rows of ops beside their peers; the default"),
    "models": ("models.run", "times a training step of whole models"),
    "record": ("report.record", "puts a run's figures among the recorded ones, and reports"),
    "report": ("report.pages", "writes the pages and the chart from the recorded figures"),
    "references": ("ops.references", "times the references on a CPU, beside plain jnp"),
    "forms": ("ops.conv.forms", "times the forms of a convolution, and scores the rule"),
    "hinge-sweep": ("ops.hinge_sweep", "plots the time of hinge_conv as one size changes"),
}


def main(arguments: Sequence[str]) -> None:
    if arguments and arguments[0] in ("-h", "--help"):
        print("usage: python -m benchmarks [COMMAND] ...\n\nEach command has its own --help.\n")
        print("\n".join(f"  {name:12} {text}" for name, (_, text) in COMMANDS.items()))
        return
    name, *rest = arguments if arguments and arguments[0] in COMMANDS else ("time", *arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Torch needs memory too.
    importlib.import_module(f"benchmarks.{COMMANDS[name][0]}").main(rest)


if __name__ == "__main__":
    main(sys.argv[1:])
