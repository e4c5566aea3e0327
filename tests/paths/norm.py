import functools

from tests.norm import data
from tests.paths.case import Case


def case(label, shape, dtype, count=3, channel_axis=-1, activation="swish", **options):
    op = functools.partial(data.norm, channel_axis=channel_axis, activation=activation, **options)
    make = functools.partial(data.arrays, 0, shape, dtype, channel_axis, count)
    return Case(f"norm {label} {dtype}", op, make)


def shifted(label, shape, dtype, channel_axis=-1, **options):
    op = functools.partial(data.shifted(data.norm), channel_axis=channel_axis, **options)
    make = functools.partial(data.with_shift, 0, shape, dtype, channel_axis, each=True)
    return Case(f"norm shifted {label} {dtype}", op, make)


def cases():
    planar = functools.partial(case, channel_axis=1)
    for dtype in ("float32", "bfloat16"):
        yield case("one block", (4, 9, 16), dtype)
        yield case("bands", (8, 1500, 48), dtype, count=4)
        yield case("signs", (4, 300, 40), dtype, count=4, activation="leaky")
        yield case("a late residual", (4, 300, 40), dtype, count=4, add_last=True)
        yield case("odd channels", (3, 1001, 21), dtype)
        yield case("given statistics", (4, 700, 24), dtype, count=6)
        yield case("groups across tiles", (3, 500, 360), dtype, groups=2)
        yield case("many examples", (600, 20, 32), dtype, groups=8)
        yield case("a group too wide for the card", (1, 16, 400_000), dtype, groups=1)
        yield planar("planes", (5, 6, 4000), dtype, count=4, activation="relu")
        yield planar("even planes", (16, 20, 14, 14), dtype)
        yield planar("odd planes", (6, 12, 7, 7), dtype, count=4, groups=3)
        yield shifted("groups across tiles", (3, 500, 360), dtype, groups=2)
        yield shifted("odd channels", (3, 1001, 21), dtype, groups=3)
        yield shifted("planes", (5, 6, 4000), dtype, 1, groups=2)
    # On an H100 the last of these rounds is not full, in either pass.
    yield case("rounds", (23, 2000, 320), "float32", groups=32)
    yield case("rounds", (41, 2000, 320), "bfloat16", groups=32)
    yield shifted("rounds", (23, 2000, 320), "float32", groups=32)
    yield shifted("wide", (1, 16, 400_000), "float32", groups=1)
    yield case("more than the chip holds", (5, 40_000, 128), "bfloat16", groups=32)
    yield shifted("more than the chip holds", (5, 40_000, 128), "bfloat16", groups=32)
    yield case("more than the chip holds", (3, 333_333, 16), "float32")
