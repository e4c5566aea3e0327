"""Small calls that together reach every kernel, for the tests and for compute-sanitizer."""

from tests.paths import activations, cross_entropy, hinge, im2col, roi, softmax

FAMILIES = hinge, softmax, cross_entropy, roi, im2col, activations
CASES = [case for family in FAMILIES for case in family.cases()]
