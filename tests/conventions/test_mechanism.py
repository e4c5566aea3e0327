"""Programs that once defeated the mechanism that all ops share."""

import functools

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, kernel_calls, normal, with_gradients
from tests.losses import data
from tests.oracles import losses


def mapped_losses(soft):
    logits, weights = normal(0, (2, 3, 4)), data.positive(1, (2, 3))
    return (
        (logits, data.positive(2, (2, 3, 4)))
        if soft
        else (logits, data.classes(2, (2, 3), 4), weights)
    )


@pytest.mark.parametrize("soft", [False, True], ids=["weights", "probabilities"])
def test_grad_of_vmap_of_a_mean_loss(route, soft):
    arrays, cotangent = mapped_losses(soft), np.float32([1, -2])
    op = jax.vmap(functools.partial(data.cross_entropy, implementation=route))
    each = [
        losses.cross_entropy(*example, cotangent=c)
        for c, *example in zip(cotangent, *arrays, strict=True)
    ]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    assert_close(jax.jit(with_gradients(op))(cotangent, *arrays), expected)


@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_grad_of_vmap_of_a_mean_loss_holds_the_backward_kernel(implementation, as_if_built):
    op = jax.vmap(functools.partial(data.cross_entropy, implementation=implementation))
    step = with_gradients(op), np.float32([1, -2]), *mapped_losses(False)
    assert kernel_calls(*step) == ["cross_entropy"] * 2
