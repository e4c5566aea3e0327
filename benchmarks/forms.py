"""Times the forms of random convolutions, and scores the rule that picks among them."""

import argparse
import dataclasses
import functools
import json
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import lax
from tabulate import tabulate

from benchmarks import measure
from jax_ops._src.conv import forms, rule
from jax_ops._src.conv.passes import Operands, Pass
from jax_ops._src.core.windows import Window


@dataclasses.dataclass(frozen=True)
class Shape:
    """A convolution from an image of `channels` to features of `outputs` on a grid of `side`."""

    batch: int
    rank: int
    side: int
    channels: int
    outputs: int
    size: int
    stride: int
    dtype: str

    @classmethod
    def random(cls, rng: random.Random) -> "Shape":
        rank = rng.choice((1, 2, 2, 2, 3))
        windows = [(2, 2), (3, 2), (4, 2), (4, 2), (3, 1)]
        windows += [(5, 2), (7, 2), (4, 4), (8, 4), (16, 8), (16, 16)] if rank < 3 else []
        size, stride = rng.choice(windows)
        channels = rng.choice((1, 3, 3, 4, 10, 16, 21, 32, 64, 128))
        outputs = rng.choice((16, 21, 32, 64, 128, 256))
        side = rng.choice(((1024, 4000), (14, 32, 50), (12, 20))[rank - 1])
        # Large enough to hide the dispatch of a call.
        values = side**rank * (outputs + stride**rank * channels)
        batch = max(round(rng.uniform(40e6, 90e6) / values), 1)
        dtype = rng.choice(("bfloat16", "bfloat16", "float32"))
        return cls(batch, rank, side, channels, outputs, size, stride, dtype)

    def problem(self, wanted: int) -> Pass:
        image, padding = (self.side * self.stride,) * self.rank, (self.size - self.stride + 1) // 2
        window = Window.over(image, self.size, self.stride, padding, 1)
        shapes = (
            (self.batch, *image, self.channels),
            (*window.size, self.channels, self.outputs),
            (self.batch, *window.output(image), self.outputs),
        )
        arrays = Operands(*(jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes))
        return Pass(arrays, wanted, window, 1, lax.Precision.DEFAULT)


def _arrays(shape: Shape, key: jax.Array) -> list[jax.Array]:
    return [jax.random.normal(key, a.shape, a.dtype) for a in shape.problem(0).arrays]


def _program(p: Pass, form: str) -> Callable[..., jax.Array]:
    def function(*given: jax.Array) -> jax.Array:
        arrays = Operands._make((*given[: p.wanted], p.result, *given[p.wanted :]))
        return forms.FORMS[form](dataclasses.replace(p, arrays=arrays))

    return function


def _time(shapes: list[Shape]) -> list[dict[str, Any]]:
    """For each shape and pass, the time of each form that applies, in ms."""
    key, jobs, makers = jax.random.key(0), {}, {}
    with measure.Compiler() as compiler:
        for shape in shapes:
            start = compiler.lane()
            makers[shape] = start(functools.partial(_arrays, shape), key)
            for p in map(shape.problem, range(3)):
                jobs[shape, p.wanted] = {
                    form: start(_program(p, form), *p.given) for form in forms.applicable(p)
                }
    rows = []
    for shape in shapes:
        arrays, times = makers[shape].result()[0](key), {}
        for wanted, name in enumerate(Operands._fields):
            given, own = arrays[:wanted] + arrays[wanted + 1 :], jobs[shape, wanted]
            calls = {form: functools.partial(job.result()[0], *given) for form, job in own.items()}
            times[name] = measure.milliseconds(calls, jax.block_until_ready)
        rows.append({"shape": dataclasses.asdict(shape), "ms": times})
    return rows


def score(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The time that the rule takes for a pass, relative to the best form and to the direct one."""
    best, direct = [], []
    for row in rows:
        for wanted, name in enumerate(Operands._fields):
            times = row["ms"][name]
            chosen = times[rule.choose(Shape(**row["shape"]).problem(wanted))]
            best.append(chosen / min(times.values()))
            direct.append(chosen / times["direct"])
    return {
        "Passes": len(best),
        "Mean over best": statistics.geometric_mean(best),
        "Worst over best": max(best),
        "Mean over direct": statistics.geometric_mean(direct),
        "Worst over direct": max(direct),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forms", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file, whose sweeps are scored")
    parser.add_argument("--sweep", help="first time new shapes, and keep them under this name")
    parser.add_argument("--shapes", type=int, default=24)
    options = parser.parse_args()
    sweeps = json.loads(options.results.read_text()) if options.results.exists() else {}
    if options.sweep:
        rng = random.Random(options.sweep)
        sweeps[options.sweep] = _time([Shape.random(rng) for _ in range(options.shapes)])
        options.results.write_text(json.dumps(sweeps, indent=1) + "\n")
    table = [{"Sweep": name} | score(rows) for name, rows in sweeps.items()]
    print(tabulate(table, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
