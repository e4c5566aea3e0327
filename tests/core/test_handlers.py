"""Handlers check their buffers, so a wrong call fails instead of reading out of bounds."""

import jax
import numpy as np
import pytest

from jax_ops._src.core import extension
from jax_ops._src.core.windows import Window

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (1, 1, 1, 4)}, "wrong rank"),
        ({"thresholds": (1, 1, 1, 2)}, "thresholds has the wrong dtype or shape"),
        ({"weights": (1, 1, 1, 3, 1)}, "weights has the wrong dtype or shape"),
        ({"y": (1, 1, 1, 1, 1, 2, 1)}, "y has the wrong dtype or shape"),
        ({"table": 8}, "scratch buffer is too small"),
    ],
)
def test_hinge_forward(change, message):
    shapes = {
        "x": (1, 1, 1, 1, 1, 4),
        "thresholds": (1, 1, 1, 3),
        "weights": (1, 1, 1, 4, 1),
        "y": (1, 1, 1, 1, 1, 3, 1),
        "table": 32,
    } | change
    x, thresholds, weights, y = (np.ones(shape, "float32") for shape in list(shapes.values())[:4])
    with pytest.raises(Exception, match=f"hinge_forward: .*{message}"):
        results = extension.call(
            "hinge_forward",
            (y, extension.scratch(shapes["table"]), extension.scratch(0)),
            *(x, thresholds, np.zeros((1, 1, 1, 3), "int32"), weights),
            **Window.over((4,), 2, 1, 0, 1).attributes(),
            deterministic=False,
            fern=False,
            channels_last=False,
            planar=True,
        )
        jax.block_until_ready(results)
