"""Small calls that together reach every kernel, for the tests and for compute-sanitizer."""

from tests.paths import (
    activations,
    boxes,
    causal_conv,
    conv,
    cross_entropy,
    hinge,
    im2col,
    norm,
    pool,
    resize,
    roi,
    softmax,
)

OPS = hinge, softmax, cross_entropy, roi, boxes, im2col, conv, causal_conv, activations, norm, pool
OPS += (resize,)
CASES = [case for op in OPS for case in op.cases()]
