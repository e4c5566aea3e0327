"""The benchmark's sweep over the sizes of a convolution."""

import jax
import pytest

from benchmarks.ops import hinge_sweep
from benchmarks.ops.hinge_sweep import PASSES, SWEEPS, Layer


def test_all_layers_walk_the_same_number_of_trees():
    layers = [layer for sweep in SWEEPS.values() for layer in sweep.values()]
    assert {layer.visits // layer.depth for layer in layers} == {32 * 32**2 * 32 * 64}
    assert all(layer.pixels % layer.side**2 == 0 for layer in layers)


@pytest.mark.slow
def test_a_layer_is_timed_and_drawn(tmp_path):
    layer = Layer(pixels=8, side=2, groups=2, fan_in=1, fan_out=3, stride=2, depth=1, extra=2)
    cotangent, *_ = arrays = jax.eval_shape(layer.arrays, jax.random.key(0))
    assert jax.eval_shape(lambda *a: layer.run(PASSES[0], *a), *arrays).shape == cotangent.shape

    times = hinge_sweep.time_nodes({"Stride": {2: layer}})
    assert all(times["Stride"]["2"][which] > 0 for which in PASSES)
    hinge_sweep.draw(times, "this device", tmp_path / "sweep.svg")
    assert all(word in (tmp_path / "sweep.svg").read_text() for word in ("Stride", *PASSES))
