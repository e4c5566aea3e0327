"""Takes values out of the caller's pytrees and puts others back, with nothing else changed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any

import jax

from jax_ops._src.core.op import merge


def is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def take(tree: Any, chosen: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Iterable], Any]]:
    """The chosen parts of a pytree, and a function that gives it with others in their places."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=chosen)
    mask, orders = tuple(map(chosen, leaves)), [list(each) for each in _dicts(tree, chosen)]
    taken = list(compress(leaves, mask))
    others = merge(mask, [None] * len(taken), leaves)

    def put(values: Iterable[Any]) -> Any:
        copy = jax.tree.unflatten(structure, merge(mask, values, others))
        for each, keys in zip(_dicts(copy, chosen), orders, strict=False):  # JAX has sorted them.
            each.update({key: each.pop(key) for key in keys})
        return copy

    return taken, put


def _dicts(tree: Any, is_leaf: Callable[[Any], bool]) -> Iterator[dict]:
    for leaf in jax.tree.leaves(tree, lambda part: type(part) is dict or is_leaf(part)):
        if type(leaf) is dict:
            yield leaf
            yield from _dicts([leaf[key] for key in sorted(leaf)], is_leaf)


def entries(container: Any) -> Iterator[tuple[Any, Any]]:
    """Each place in these nested dicts and lists, and in the tuples around them."""
    for key in container if isinstance(container, dict) else range(len(container)):
        if type(container[key]) in (dict, list, type(container)):
            yield from entries(container[key])
        else:
            yield container, key
