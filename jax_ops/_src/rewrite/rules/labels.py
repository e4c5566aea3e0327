"""Recognises a program's ways to pick each example's class: a gather, or a one-hot array."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax

from jax_ops._src.rewrite import axes
from jax_ops._src.rewrite.axes import Axes
from jax_ops._src.rewrite.term import Term

# What a label out of range picks: 0; NaN; the nearest class; or that class with no gradient.
Outside = Literal["zero", "nan", "nearest", "frozen"]
MODES: dict[lax.GatherScatterMode, Outside] = {
    lax.GatherScatterMode.FILL_OR_DROP: "nan",
    lax.GatherScatterMode.CLIP: "nearest",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "frozen",
}


class Labels(NamedTuple):
    """`indices` are the program's own, after it has wrapped any negative ones."""

    indices: Term
    classes: Axes
    outside: Outside


def _counted(term: Term) -> Axes | None:
    """The axes that a term counts along, if it is an `arange`."""
    if term.op == "select_n" and len(term.args) == 3:  # Indexing wraps negative ones.
        test, kept, _ = term.args
        negative = test.op == "lt" and test.args[0].is_same(kept) and test.args[1].number == 0
        return _counted(kept) if negative else None
    if term.op != "iota" or not jnp.issubdtype(term.dtype, jnp.integer):
        return None
    found = axes.flat(term.layout[term.params["dimension"]])
    exact = term.dtype.itemsize >= 4 or axes.size(found) - 1 <= jnp.iinfo(term.dtype).max
    return found if exact else None


def one_hot(term: Term) -> Labels | None:
    """The labels of an array of flags, or of zeros and ones."""
    selects = term.op == "select_n" and [arg.number for arg in term.args[1:]] == [0, 1]
    flags = term.args[0] if selects or term.op == "convert_element_type" else term
    for indices, counter in flags.either_way("eq"):
        if (classes := _counted(counter)) and not indices.varies(classes):
            return Labels(indices, classes, "zero")
    return None


def gathered(term: Term) -> tuple[Term, Labels] | None:
    """The array and the labels of `take_along_axis`, or of `array[arange(n), labels]`."""
    if term.op != "gather" or term.params["mode"] not in MODES:
        return None
    (operand, indices), params = term.operands, term.params
    numbers, shape, result = params["dimension_numbers"], operand.aval.shape, term.layout
    outside, fill = MODES[params["mode"]], params["fill_value"]
    if outside == "nan" and fill is not None and not math.isnan(fill):
        return None
    picks = [group for place, group in enumerate(result) if place not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    layout = {place: picks[other] for place, other in pairs}
    sliced = [p for p in range(len(shape)) if p not in (*layout, *numbers.collapsed_slice_dims)]
    offsets = zip(sliced, numbers.offset_dims, strict=True)
    layout |= {p: result[other] for p, other in offsets if p not in numbers.start_index_map}
    sizes = {p: 1 if p in numbers.start_index_map else shape[p] for p in sliced}
    if any(params["slice_sizes"][p] != size for p, size in sizes.items()):
        return None

    parts = [indices]
    if indices.form.op == "concatenate" and indices.form.params["dimension"] == len(picks):
        parts = list(indices.form.args)
    if len(parts) != len(numbers.start_index_map):
        return None
    found = []
    for place, part in zip(numbers.start_index_map, parts, strict=True):
        index = term.at(part, *picks)
        counted = _counted(index)
        if counted is not None and axes.size(counted) == shape[place]:
            layout[place] = counted
        else:
            layout[place] = axes.fresh([shape[place]])
            found.append(Labels(index, layout[place], outside))
    if len(found) != 1 or any(p not in layout and n != 1 for p, n in enumerate(shape)):
        return None
    order = axes.flat(*(layout[place] for place in sorted(layout)))
    return (term.at(operand, order), found[0]) if len(set(order)) == len(order) else None
