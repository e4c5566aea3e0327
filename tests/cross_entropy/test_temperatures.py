"""A temperature for each row, against each row on its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.cross_entropy import data
from tests.cross_entropy.data import classes, in_blocks, positive
from tests.helpers import assert_close, kernel_calls, measure, normal

LABELS, TEACHER, KERNEL = classes(1, (2, 3), 6), normal(2, (2, 3, 6)), normal(3, (6, 6))
SUM = {"reduction": "sum"}


def picks(x, labels, **options):
    return data.log_probs(x, labels[..., None], **options)


def fused_picks(x, labels, **options):
    return data.linear_log_probs(x, KERNEL, labels[..., None], None, chunk_size=4, **options)


def fused_loss(x, labels, **options):
    return jax_ops.linear_cross_entropy(x, KERNEL, labels, chunk_size=4, **options)


def fused_divergence(x, teacher, **options):
    return jax_ops.linear_divergence(x, KERNEL, teacher, KERNEL, chunk_size=4, **options)


def classes_first(x, labels, **options):
    return jax_ops.cross_entropy(jnp.moveaxis(x, -1, 0), labels, axis=0, **options)


CASES = {
    "cross_entropy": (data.cross_entropy, LABELS, {"z_loss": 0.1, "softcap": 3.0, **SUM}),
    "classes first": (classes_first, LABELS, {"reduction": "none"}),
    "split": (in_blocks(data.cross_entropy, 1), LABELS, {"z_loss": 0.1, **SUM}),
    "log_probs": (picks, LABELS, {}),
    "kl": (data.divergence, TEACHER, SUM),
    "js": (data.divergence, TEACHER, {"kind": "js", **SUM}),
    "split js": (in_blocks(data.divergence, 2), TEACHER, {"kind": "js", **SUM}),
    "fused": (fused_loss, LABELS, SUM),
    "fused log_probs": (fused_picks, LABELS, {}),
    "fused classes": (fused_picks, LABELS, {"chunk_axis": "classes"}),
    "fused divergence": (fused_divergence, TEACHER, {"kind": "reverse_kl", **SUM}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_each_row_has_its_own(implementation, name):
    op, other, options = CASES[name]

    def total(x, other, temperature, implementation="xla"):
        own = {"temperature": temperature, "implementation": implementation}
        return op(x, other, **own, **options).sum()

    def row_by_row(x, temperature):
        every = jnp.broadcast_to(temperature, (2, 3))
        return jax.vmap(jax.vmap(total))(x, other, every).sum()

    def together(x, temperature):
        return total(x, other, temperature, implementation)

    args = normal(0, (2, 3, 6)), 0.5 + positive(4, (2, 1))
    expected = measure(jax.jit(jax.value_and_grad(row_by_row, (0, 1))), *args)
    assert_close(jax.jit(jax.value_and_grad(together, (0, 1)))(*args), expected)
    assert_close(jax.jit(jax.grad(together))(*args), expected[1][0])


@pytest.mark.parametrize("mapped", ["temperature", "softcap"])
def test_under_vmap(implementation, mapped):
    x, given = normal(0, (2, 3, 6)), {"temperature": positive(4, (2, 3)), "softcap": np.float32(3)}

    def step(value):
        options = given | {mapped: value, "implementation": implementation}
        return jax.value_and_grad(jax_ops.cross_entropy)(x, LABELS, **options)

    values = np.stack([given[mapped], 2 * given[mapped]])
    expected = measure(functools.partial(jax.lax.map, step), values)
    assert_close(jax.jit(jax.vmap(step))(values), expected)


def test_one_out_of_range_spoils_its_own_row(implementation):
    options = {"temperature": np.float32([1, -1, 2]), "implementation": implementation}
    loss = jax_ops.cross_entropy(normal(0, (3, 6)), LABELS[0], reduction="none", **options)
    assert np.isnan(loss).tolist() == [False, True, False]


def test_it_takes_no_second_pass(as_if_built):
    step = jax.value_and_grad(lambda x, t: jax_ops.cross_entropy(x, LABELS, temperature=t))
    assert kernel_calls(step, normal(0, (2, 3, 6)), positive(4, (3,))) == ["cross_entropy"]


@pytest.mark.parametrize("temperature", [np.ones(2), np.ones((2, 3, 1)), np.ones(3, bool)])
def test_mistakes(temperature):
    with pytest.raises((ValueError, TypeError), match=r"^temperature must"):
        jax_ops.cross_entropy(normal(0, (2, 3, 6)), LABELS, temperature=temperature)
