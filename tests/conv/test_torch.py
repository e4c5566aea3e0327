"""The same results as Torch, where it is installed."""

import numpy as np
import pytest

import jax_ops
from tests import expect
from tests.helpers import assert_close, normal


@pytest.mark.parametrize("groups", [1, 2])
def test_weights_of_a_conv_transpose_2d(implementation, groups, torch):
    options = {"stride": (2, 3), "padding": (1, 2), "output_padding": (1, 0), "dilation": (2, 1)}
    layer, x = (
        torch.nn.ConvTranspose2d(4, 6, (3, 4), groups=groups, **options),
        normal(0, (2, 4, 5, 6)),
    )
    weight, bias = (p.detach().numpy() for p in (layer.weight, layer.bias))
    expected = expect.alike(layer(torch.from_numpy(x)).detach().numpy())
    options |= {"groups": groups, "implementation": implementation}
    assert_close(jax_ops.conv_transpose(x, weight, bias, channel_axis=1, **options), expected)
    last = jax_ops.conv_transpose(
        np.moveaxis(x, 1, -1), weight.transpose(2, 3, 1, 0), bias, **options
    )
    assert_close(last, expected.map(lambda a: np.moveaxis(a, 1, -1)))
