"""Nested tuples, named tuples, lists, dicts and dataclasses, with None as the empty structure."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_NUMBERS = (int, float, complex, np.number, np.bool_)


def is_array_list(node: Any) -> bool:
    """Whether this is a list that spells one array: all numbers, all strings or all bytes."""
    if type(node) is not list:
        return False
    types: set[type] = set()
    rows = [node]
    while rows:
        row = rows.pop()
        found = set(map(type, row))
        if not all(issubclass(t, (*_NUMBERS, str, bytes)) for t in found - {list, tuple}):
            return False
        if found & {list, tuple}:
            rows.extend(item for item in row if type(item) in (list, tuple))
        types |= found - {list, tuple}
    return any(all(issubclass(t, kind) for t in types) for kind in (_NUMBERS, str, bytes))


def children_of(node: Any) -> dict[Any, Any] | None:
    """A container's items by position, key or field name; None for a leaf."""
    if node is None:
        return {}
    if isinstance(node, dict):
        return node
    if type(node) is tuple or (isinstance(node, tuple) and hasattr(node, "_make")):
        return dict(enumerate(node))
    if type(node) is list:
        return None if is_array_list(node) else dict(enumerate(node))
    if hasattr(type(node), "__dataclass_fields__"):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, children: dict[Any, Any]) -> Any:
    if node is None:
        return None
    if isinstance(node, (tuple, list)):
        return getattr(node, "_make", type(node))(children.values())
    # A copy keeps what a constructor would not (a default factory), and skips its validation.
    rebuilt = copy.copy(node)
    for key, child in children.items():
        if isinstance(node, dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


class StructureError(ValueError):
    """Two structures that should match do not."""


def _outline(node: Any) -> str:
    children = children_of(node)
    if node is None or children is None:
        return "None" if node is None else f"a single {type(node).__name__}"
    if isinstance(node, dict):
        return f"a {type(node).__name__} with keys {list(node)}"
    return f"a {type(node).__name__} of {len(children)}"


def tree_map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Call `fn` on each leaf of `tree`, with the matching leaves of `others`, keeping structure."""
    children = children_of(tree)
    rest = [children_of(other) for other in others]
    for other, theirs in zip(others, rest):
        if children is None and theirs is None:
            continue
        same_type = children is not None and theirs is not None and type(other) is type(tree)
        if not same_type or set(children or ()) != set(theirs or ()):
            raise StructureError(f"structures differ: {_outline(tree)} and {_outline(other)}")
    if children is None:
        return fn(tree, *others)
    mapped = {
        key: tree_map(fn, child, *[theirs[key] for theirs in rest if theirs])
        for key, child in children.items()
    }
    return rebuild(tree, mapped)


class Slot:
    """Stands for leaf number `index` in a structure whose leaves were taken out."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.index,)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a skeleton that `unflatten` fills."""
    leaves: list[Any] = []

    def take(leaf: Any) -> Slot:
        leaves.append(leaf)
        return Slot(len(leaves) - 1)

    return leaves, tree_map(take, tree)


def unflatten(skeleton: Any, leaves: Iterable[Any]) -> Any:
    filling = list(leaves)
    return tree_map(lambda slot: filling[slot.index], skeleton)


def items_at_leaves(tree: Any, other: Any) -> list[Any]:
    """What `other` has where `tree` has leaves, in `flatten`'s order. None stands for any part."""
    children = children_of(tree)
    if children is None:
        return [other]
    if other is None or not children:
        return [None] * len(flatten(tree)[0])
    theirs = dict(enumerate(other)) if type(other) is list else children_of(other)
    if theirs is None or theirs.keys() != children.keys():
        raise StructureError(f"structures differ: {_outline(tree)} and {_outline(other)}")
    return [x for key, child in children.items() for x in items_at_leaves(child, theirs[key])]


def leaf_paths(tree: Any) -> list[tuple[Any, ...]]:
    """The positions, keys and field names that lead to each leaf, in `flatten`'s order."""
    children = children_of(tree)
    if children is None:
        return [()]
    return [(key, *path) for key, child in children.items() for path in leaf_paths(child)]


def substitute(argument: Any, kind: type | tuple[type, ...], fn: Callable[[Any], Any]) -> Any:
    """A call's argument, with `fn(x)` for each `x` of this kind in its sequences and slices."""
    if isinstance(argument, kind):
        return fn(argument)
    container = type(argument)
    if container is tuple or container is list:
        return container([substitute(item, kind, fn) for item in argument])
    if container is dict:
        return {key: substitute(item, kind, fn) for key, item in argument.items()}
    if container is slice:
        return slice(*substitute((argument.start, argument.stop, argument.step), kind, fn))
    if isinstance(argument, tuple) and hasattr(argument, "_make"):
        return argument._make(substitute(tuple(argument), kind, fn))
    return argument


def find(argument: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """All that `substitute` would replace."""
    found: list[Any] = []
    substitute(argument, kind, found.append)
    return found
