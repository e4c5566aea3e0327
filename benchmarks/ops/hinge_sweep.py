"""Varies one size of a hinge convolution at a time, and plots its time for each visited node."""

import argparse
import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import matplotlib
from matplotlib.figure import Figure

import jax_ops
from benchmarks.harness import measure, run

QUEUE_SECONDS = 0.005
PASSES = ("forward", "both passes", "both passes, deterministic")
Times = dict[str, dict[str, dict[str, float]]]  # Picoseconds a node, by size, value and pass.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A 2-D convolution in float32 with channels last. The defaults are those of `hinge/base`.

    Attributes:
      pixels: Of the whole batch's result.
      side: Of the result's images.
    """

    pixels: int = 32768
    side: int = 32
    groups: int = 1
    fan_in: int = 32
    fan_out: int = 64
    size: int = 3
    stride: int = 1
    depth: int = 6
    extra: int = 1

    @property
    def visits(self) -> int:
        return self.pixels * self.groups * self.fan_in * self.fan_out * self.depth

    def arrays(self, key: jax.Array) -> tuple[jax.Array, ...]:
        """A cotangent, and the op's arguments."""
        channels, outputs = self.groups * self.fan_in, self.groups * self.fan_out
        images, side = self.pixels // self.side**2, self.side
        keys = jax.random.split(key, 3)
        options: dict = {"kernel_size": (self.size,) * 2, "groups": self.groups}
        return (
            jax.random.normal(keys[0], (images, side, side, outputs, self.extra)),
            jax.random.normal(keys[1], (images, side * self.stride, side * self.stride, channels)),
            *jax_ops.hinge.init(
                keys[2], channels, outputs, self.depth, extra=(self.extra,), **options
            ),
        )

    def run(self, which: str, cotangent: jax.Array, *arrays: jax.Array) -> object:
        """One of `PASSES`."""
        x, thresholds, ordinals, weights = arrays
        options: dict = {"stride": self.stride, "deterministic": which == PASSES[2]}

        def op(x: jax.Array, thresholds: jax.Array, weights: jax.Array) -> jax.Array:
            trees = thresholds, ordinals, weights
            return jax_ops.hinge_conv(x, *trees, self.size, padding="SAME", **options)

        y, pullback = jax.vjp(op, x, thresholds, weights)
        return y if which == PASSES[0] else (y, pullback(cotangent))


def _grouped(groups: int) -> Layer:
    """As many trees as the base has, in groups that are about as wide at both ends."""
    trees = Layer.fan_in * Layer.fan_out // groups
    fan_in = 2 ** int(math.log2(trees) / 2)
    return Layer(groups=groups, fan_in=fan_in, fan_out=trees // fan_in)


# All of these walk the same number of trees.
SWEEPS: dict[str, dict[int, Layer]] = {
    "Depth": {n: Layer(depth=n) for n in range(1, 13)},
    "Side of the window": {n: Layer(size=n) for n in (1, 2, 3, 5, 7, 9, 11)},
    "Values in a leaf": {n: Layer(extra=n) for n in (1, 2, 3, 4, 8)},
    "Groups": {n: _grouped(n) for n in (1, 2, 8, 32, 128, 512, 2048)},
    "Stride": {n: Layer(stride=n) for n in (1, 2, 3, 4)},
    "Side of the image": {n: Layer(side=n) for n in (2, 4, 8, 16, 32, 64, 128)},
}


def time_nodes(sweeps: Mapping[str, Mapping[int, Layer]]) -> Times:
    key, jobs = jax.random.key(0), {}
    with measure.Compiler() as compiler:
        for layer in dict.fromkeys(one for sweep in sweeps.values() for one in sweep.values()):
            start, types = compiler.lane(), jax.eval_shape(layer.arrays, key)
            passes = {which: start(functools.partial(layer.run, which), *types) for which in PASSES}
            jobs[layer] = start(layer.arrays, key), passes

    found = {}
    for layer, (make, passes) in jobs.items():
        arrays = make.result()[0](key)
        calls = {
            which: functools.partial(job.result()[0], *arrays) for which, job in passes.items()
        }
        times = measure.milliseconds(calls, jax.block_until_ready, QUEUE_SECONDS)
        found[layer] = {which: round(1e9 * ms / layer.visits, 3) for which, ms in times.items()}
    return {
        title: {str(value): found[layer] for value, layer in sweep.items()}
        for title, sweep in sweeps.items()
    }


@matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9})
def draw(times: Times, device: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    plots = figure.subplots(2, math.ceil(len(times) / 2), sharey=True, squeeze=False).ravel()
    for plot, (title, points) in zip(plots, times.items(), strict=False):
        for which in PASSES:
            plot.plot(list(points), [point[which] for point in points.values()], ".-", label=which)
        plot.set(xlabel=title, yscale="log")
        plot.grid(axis="y", which="both", linewidth=0.3)
        plot.spines[["top", "right"]].set_visible(False)
    figure.supylabel(f"Picoseconds for each visited node, {device}")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks hinge-sweep", description=__doc__)
    parser.add_argument("file", type=Path, help="the JSON file of times; the plot goes beside it")
    parser.add_argument("--time", action="store_true", help="measure anew; else only plot the file")
    options = parser.parse_args(arguments)
    if options.time:
        run.require_kernels()
        options.file.parent.mkdir(parents=True, exist_ok=True)
        record = {"device": jax.devices()[0].device_kind, "picoseconds": time_nodes(SWEEPS)}
        options.file.write_text(json.dumps(record, indent=1) + "\n")
    elif not options.file.is_file():
        parser.error(f"there is no file {options.file}; measure it with --time")

    saved = json.loads(options.file.read_text())
    for title, points in saved["picoseconds"].items():
        print(f"{title}: {' / '.join(PASSES)}")
        for value, point in points.items():
            print(f"{value:>6}  {' / '.join(f'{point[which]:.2f}' for which in PASSES)}")
    draw(saved["picoseconds"], saved["device"], options.file.with_suffix(".svg"))
