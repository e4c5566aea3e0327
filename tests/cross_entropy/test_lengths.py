"""Every row length up to 4096, on the kernels. One program holds many lengths, to compile less."""

import jax
import numpy as np
import pytest

from jax_ops._src.cross_entropy.op import CrossEntropy
from jax_ops._src.row_loss.operands import Operands
from jax_ops._src.row_loss.stored import Stored
from jax_ops._src.softmax import cuda as softmax_calls
from jax_ops._src.softmax.options import Options as Softmax
from tests import expect
from tests.cross_entropy.data import classes
from tests.helpers import assert_close, normal

STEP = 64
LOSS = CrossEntropy(axis=1, implementation="cuda", ignore_index=None)


def passes(x, cotangent, labels, scale):
    (y,) = softmax_calls.softmax(Softmax(1, 2), (1,), x)
    given = Operands(logits=x, labels=labels, scale=scale)
    found = Stored().forward(LOSS, given, {"loss": 1, "d_logits": 1})
    return (
        y,
        softmax_calls.softmax_backward(Softmax(1, 2, True), (1,), x, cotangent),
        (found["loss"], found["d_logits"]),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("first", range(1, 4097, STEP))
def test_row_lengths(first, dtype):
    inputs = [
        (
            normal(n, (1, 9, n), dtype),
            normal(0, (1, 9, n), dtype),
            classes(n, (1, 9), n),
            np.ones(1, "float32"),
        )
        for n in range(first, first + STEP)
    ]
    results = jax.device_get(jax.jit(lambda inputs: [passes(*own) for own in inputs])(inputs))
    for got, (x, cotangent, labels, _) in zip(results, inputs, strict=True):
        y, _ = expect.softmax(x, cotangent=cotangent)
        _, gradient = expect.softmax(x, log=True, cotangent=cotangent)
        loss = expect.cross_entropy(x, labels, cotangent=1, reduction="none")
        assert_close(got, (y, gradient, loss))
