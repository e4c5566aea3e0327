"""The benchmark: `python -m benchmarks --help`. docs/benchmarks.md states the method."""
