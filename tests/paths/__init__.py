"""Small calls that together reach every kernel, for the tests and for compute-sanitizer."""

from tests.paths import hinge

CASES = [*hinge.cases()]
