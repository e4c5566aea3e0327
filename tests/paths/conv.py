import functools

import jax_ops
from tests import expect
from tests.helpers import normal
from tests.paths.case import Case

# The images, the window's size, the channel multiplier, the dtype and the options.
DEPTHWISE = [
    ((3, 9, 14, 40), (3, 3), 1, "bfloat16", {"padding": 1}),  # Strips of 7,
    ((132, 16, 16, 8), (3, 3), 1, "float32", {"padding": 1}),  # of 8,
    ((132, 16, 16, 8), (3, 3), 1, "bfloat16", {"padding": 1}),
    ((66, 256, 64), (3,), 1, "float16", {"padding": ((2, 0),)}),  # and on 16 lanes.
    ((2, 15, 17, 12), (7, 7), 1, "bfloat16", {"padding": 3}),  # Copies of 8 bytes,
    ((2, 9, 10, 6), (5, 6), 1, "float16", {}),  # of 4,
    ((2, 9, 10, 7), (3, 3), 1, "bfloat16", {}),  # and of single channels.
    ((2, 70, 24), (31,), 1, "float16", {"padding": 15}),  # Runs of two lengths.
    ((2, 11, 14, 8), (3, 5), 1, "bfloat16", {"stride": 2, "padding": 2}),  # Phases,
    ((2, 11, 14, 8), (1, 2), 1, "float32", {"stride": 3}),  # and some without taps.
    ((2, 7, 8, 3, 8), (6, 6, 2), 1, "float32", {"padding": 1}),  # More runs than workers.
    ((2, 19, 3, 8), (5, 1), 1, "float32", {"dilation": 2}),  # The window slides down a column.
    ((1, 30000, 8), (2,), 1, "bfloat16", {"dilation": 12000}),  # Dozens of tiles for a block.
    ((2, 41, 6), (9,), 1, "float32", {"stride": 4, "dilation": 6, "padding": 9}),  # No tiles,
    ((1, 30, 31, 8), (25, 25), 1, "bfloat16", {"padding": 2}),  # also for a large window,
    ((2, 9, 10, 3), (2, 3), 5, "float32", {"stride": 2}),  # and for a multiplier.
]
# The same, with the outputs in the place of the multiplier.
NARROW = [
    ((2, 19, 21, 3), (3, 3), 72, "bfloat16", {"padding": 1}),  # Thin, with several column tiles,
    ((5, 250, 256, 1), (2, 2), 40, "float16", {}),  # and all of them in one block.
    ((2, 19, 21, 136), (3, 3), 3, "float16", {"padding": 1}),  # Chunks of channels.
    ((2, 20, 22, 3), (7, 7), 24, "bfloat16", {"stride": 2, "padding": 3}),  # Folded, and phases.
    ((2, 9, 11, 20), (3, 3), 20, "bfloat16", {"padding": 1, "groups": 5}),  # A ragged bundle.
    ((2, 9, 11, 12), (7, 1), 24, "bfloat16", {"stride": 2, "groups": 12}),  # A multiplier.
    ((2, 300, 16), (41,), 32, "float32", {"stride": 2, "padding": 20, "groups": 2}),
    ((2, 5, 9, 10, 32), (3, 3, 3), 64, "bfloat16", {"padding": 1}),  # The widest column tile,
    ((2, 5, 9, 10, 16), (3, 3, 3), 64, "float32", {"padding": 1}),  # also in float32.
    ((1, 9, 9, 9, 8), (8, 8, 8), 10, "bfloat16", {"padding": 1}),  # The most taps.
    ((2, 4, 6, 8, 12), (2, 2, 2), 18, "float16", {"stride": 2, "groups": 3}),
    ((1, 60000, 6), (2,), 10, "bfloat16", {"dilation": 25000}),  # Dozens of tiles for a block.
]
# Strided layers whose windows are gathered without tiles.
GATHERED = [
    ((2, 9, 10, 11, 32), (3, 3, 3), 64, "bfloat16", {"stride": 2, "padding": 1}),
    ((2, 9, 10, 11, 16), (3, 3, 3), 61, "float32", {"stride": 2}),  # Single channels.
    ((1, 5, 9, 11, 32), (1, 6, 6), 64, "float16", {"stride": 2}),  # Phases without taps.
    ((1, 150_001, 32), (16,), 58, "float16", {"stride": 2}),  # Two tiles for some warps.
]


def arrays(shape, kernel, dtype, biases):
    return normal(0, shape, dtype), normal(1, kernel, dtype), normal(2, (biases,), dtype)


def both_ways(name, shape, size, outputs, dtype, options, terms, transposed):
    options = {"groups": 1, "precision": "default"} | options
    kernel = *size, shape[-1] // options["groups"], outputs
    yield Case(
        f"conv {name} {shape} {size} {dtype}",
        functools.partial(jax_ops.conv, **options),
        functools.partial(arrays, shape, kernel, dtype, outputs),
        terms=terms,
    )
    if transposed:
        yield Case(
            f"conv {name} transposed {shape} {size} {dtype}",
            functools.partial(jax_ops.conv_transpose, **options),
            functools.partial(arrays, (*shape[:-1], outputs), kernel, dtype, shape[-1]),
            terms=terms,
        )


def cases():
    for shape, size, multiplier, dtype, options in DEPTHWISE:
        sizes = shape, size, shape[-1] * multiplier, dtype, options | {"groups": shape[-1]}
        yield from both_ways("depthwise", *sizes, expect.multilinear, "stride" in options)
    for shape, size, outputs, dtype, options in NARROW + GATHERED:
        # TensorFloat-32 has the 10 bits of float16.
        rounded = "float16" if dtype == "float32" else None
        terms = functools.partial(expect.multilinear, rounded=rounded)
        sizes = shape, size, outputs, dtype, options
        yield from both_ways("narrow", *sizes, terms, "stride" in options and "groups" in options)
