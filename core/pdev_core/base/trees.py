"""The one walker of nested containers. A *node* is a container, and all else is a *leaf*."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Path = tuple[Any, ...]  # The positions, keys and field names that lead to a part of a tree.
Kinds = type | tuple[type, ...]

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


class StructureError(ValueError):
    """Two structures that should match do not."""


class Slot:
    """Stands for leaf number `index` in a structure whose leaves were taken out."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.index,)


class NodeType(NamedTuple):
    """How to take one sort of container apart, and put a like one together."""

    keys: Callable[[Any], Iterable[Any]]
    children: Callable[[Any], Iterable[Any]]
    rebuild: Callable[[Any, list[Any]], Any]  # It takes the old node and the new children.
    static: Callable[[Any], Hashable] = type  # Nodes match only if this is equal.
    settings: Callable[[Any], dict[str, Any]] = lambda _: {}  # The user's part of that, by name.


def _positions(node: Sequence[Any]) -> range:
    return range(len(node))


@functools.lru_cache(1024)
def _field_names(kind: Any, static: bool) -> list[str]:
    return [x.name for x in dataclasses.fields(kind) if bool(x.metadata.get("static")) == static]


def _fields(node: Any) -> list[str]:
    return _field_names(node.__class__, False)


def _static_fields(node: Any) -> dict[str, Any]:
    return {name: getattr(node, name) for name in _field_names(node.__class__, True)}


def strays(node: Any) -> dict[str, Any]:
    """A dataclass's attributes that are no fields, and so are neither leaves nor static."""
    if _in_values(node.__class__) is not _DATACLASS:
        return {}
    fields = node.__dataclass_fields__
    return {name: x for name, x in getattr(node, "__dict__", {}).items() if name not in fields}


def stray_of_kind(tree: Any, kind: Kinds) -> str | None:
    """The name of such an attribute, anywhere in a tree, that holds an instance of `kind`."""
    for name, x in strays(tree).items():
        if find(x, kind):
            return f"{type(tree).__name__}.{name}"
    children = (values.children(tree) or {}).values()
    return next(filter(None, (stray_of_kind(child, kind) for child in children)), None)


def _static_of(settings: Callable[[Any], dict[str, Any]], node: Any) -> Any:
    """A trace is reused for equal static parts, so they must be immutable."""
    found = settings(node)
    try:
        hash(static := tuple(found.items()))
    except TypeError:
        raise TypeError(
            f"the static part of a {type(node).__name__} must be hashable, and is {found!r:.100}. "
            "Use tuples in place of lists and arrays."
        ) from None
    return static or type(node)


def _copy_with(keys: Any, put: Any, node: Any, children: list[Any]) -> Any:
    """A copy keeps what a constructor would not (a default factory), and skips its validation."""
    rebuilt = copy.copy(node)
    for key, child in zip(keys(node), children):
        put(rebuilt, key, child)
    return rebuilt


_NONE = NodeType(lambda _: (), lambda _: (), lambda *_: None)
_TUPLE = NodeType(_positions, iter, lambda _, children: tuple(children))
_NAMED_TUPLE = NodeType(_positions, iter, lambda node, children: node._make(children))
_LIST = NodeType(_positions, iter, lambda _, children: children)
_DICT = NodeType(iter, dict.values, lambda node, children: dict(zip(node, children)))
_OTHER_DICT = NodeType(
    iter,
    lambda node: [node[key] for key in node],
    functools.partial(_copy_with, iter, operator.setitem),
)
_DATACLASS = NodeType(
    _fields,
    lambda node: [getattr(node, name) for name in _fields(node)],
    functools.partial(_copy_with, _fields, object.__setattr__),
    functools.partial(_static_of, _static_fields),
    _static_fields,
)
_SLICE = NodeType(
    lambda _: range(3), lambda x: (x.start, x.stop, x.step), lambda _, parts: slice(*parts)
)
_BUILT_IN: dict[type, NodeType] = {tuple: _TUPLE, list: _LIST, dict: _DICT}
_wrappers: dict[type, NodeType] = {}
_registered: dict[type, NodeType] = {type(None): _NONE}


def register(kind: type, node_type: NodeType) -> None:
    """Make the instances of a class nodes in users' trees."""
    _registered[kind] = node_type
    _in_values.cache_clear()
    _with_wrappers.cache_clear()


def register_tree(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Hashable]],
    unflatten: Callable[[Any, list[Any]], Any],
) -> None:
    """Make a class a container, as tuples and dataclasses are.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` makes an object of
    them. The children that it gets may be placeholders, so it should only store them.
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError("register_tree takes a class, a flatten function and an unflatten function")
    if cls in _BUILT_IN or cls.__module__ in ("builtins", "numpy", "parallel_device"):
        raise ValueError(f"{cls.__name__} has its place in trees already, and cannot be registered")

    def parts(node: Any) -> tuple[list[Any], Any]:
        pair = flatten(node)
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], (tuple, list))):
            raise TypeError(
                f"the flatten function of {cls.__name__} must return (children, static), with the "
                "children in a tuple or a list"
            )
        return list(pair[0]), pair[1]

    def settings(node: Any) -> dict[str, Any]:
        return {"static": parts(node)[1]}

    node_type = NodeType(
        lambda node: _positions(parts(node)[0]),
        lambda node: parts(node)[0],
        lambda node, children: unflatten(parts(node)[1], children),
        functools.partial(_static_of, settings),
        settings,
    )
    register(cls, node_type)


def register_wrapper(kind: type, node_type: NodeType) -> None:
    """The instances of a class are leaves to users, and nodes to the library, which works on what
    they hold."""
    _wrappers[kind] = node_type
    _with_wrappers.cache_clear()


def _built_in(kind: type) -> NodeType | None:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    return _NAMED_TUPLE if is_named_tuple else _BUILT_IN.get(kind)


def converts_to_array(kind: type) -> bool:
    return hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")


def is_record(kind: type) -> bool:
    """Whether this is a dataclass that does not stand for one array, as `zarr.Array` does.

    One with several fields and no more of an array's ways than a conversion is still a record.
    """
    if not dataclasses.is_dataclass(kind) or not converts_to_array(kind):
        return dataclasses.is_dataclass(kind)
    fields = {field.name: str(field.type) for field in dataclasses.fields(kind)}
    has_metadata = any(re.search(r"\b(int|str|tuple)\b", text) for text in fields.values())
    ways = {"shape", "dtype", "__getitem__", "__len__"} & {*dir(kind), *fields}
    return len(fields) > 1 and not (ways or has_metadata)


@functools.lru_cache(1024)
def _in_values(kind: type) -> NodeType | None:
    if found := _registered.get(kind) or _built_in(kind):
        return found
    if issubclass(kind, dict):
        return _OTHER_DICT
    return _DATACLASS if is_record(kind) else None


@functools.lru_cache(1024)
def _with_wrappers(kind: type) -> NodeType | None:
    wrapping = (node for base, node in _wrappers.items() if issubclass(kind, base))
    return next(wrapping, None) or _in_values(kind)


@functools.lru_cache(1024)
def _in_arguments(kind: type) -> NodeType | None:
    return _SLICE if kind is slice else _built_in(kind)


class Walker:
    """Walks the trees whose nodes are of the types that `type_of` knows.

    Where a method takes `leaf`, the instances of those classes are leaves, whatever they are.
    """

    def __init__(self, type_of: Callable[[Any], NodeType | None], opens_arrays: bool) -> None:
        self._type_of, self._opens_arrays = type_of, opens_arrays

    def node_type(self, x: Any, leaf: Kinds = ()) -> NodeType | None:
        found = self._type_of(type(x))
        if found is None or isinstance(x, leaf):
            return None
        return None if found is _LIST and not self._opens_arrays and is_array_list(x) else found

    def children(self, x: Any) -> dict[Any, Any] | None:
        """A node's children by their keys, or None for a leaf."""
        node = self.node_type(x)
        return node and dict(zip(node.keys(x), node.children(x)))

    def settings(self, x: Any) -> dict[str, Any]:
        node = self.node_type(x)
        return node.settings(x) if node else {}

    def items(self, x: Any) -> dict[Any, Any] | None:
        """A node's children and its static parts, for where it is kept as a dict."""
        children = self.children(x)
        return None if children is None else children | self.settings(x)

    def rebuild(self, x: Any, children: dict[Any, Any]) -> Any:
        node = self.node_type(x)
        assert node is not None
        return node.rebuild(x, list(children.values()))

    def leaves(self, tree: Any, leaf: Kinds = ()) -> list[Any]:
        node, type_of = self.node_type(tree, leaf), self._type_of
        if node is None:
            return [tree]
        found = []
        for child in node.children(tree):
            if type_of(type(child)) is None:
                found.append(child)
            else:
                found += self.leaves(child, leaf)
        return found

    def paths(self, tree: Any) -> list[Path]:
        """The path to each of `leaves`."""
        children = self.children(tree)
        if children is None:
            return [()]
        return [(key, *path) for key, child in children.items() for path in self.paths(child)]

    def map(self, fn: Callable[..., Any], tree: Any, *others: Any, leaf: Kinds = ()) -> Any:
        node = self.node_type(tree, leaf)
        if not others:
            if node is None:
                return fn(tree)
            type_of, children = self._type_of, node.children(tree)
            mapped = [self.map(fn, x, leaf=leaf) if type_of(type(x)) else fn(x) for x in children]
            return node.rebuild(tree, mapped)
        ours, *theirs = map(self.children, (tree, *others))
        for other, its in zip(others, theirs):
            if self._structure(other, its) != self._structure(tree, ours):
                raise self._mismatch(tree, other)
        if node is None or ours is None:
            return fn(tree, *others)
        rows = [[x, *[each[key] for each in theirs if each]] for key, x in ours.items()]
        return node.rebuild(tree, [self.map(fn, *row, leaf=leaf) for row in rows])

    def _structure(self, x: Any, children: dict[Any, Any] | None) -> Any:
        node = self.node_type(x)
        return node and (type(x), node.static(x), set(children or ()))

    def _mismatch(self, tree: Any, other: Any) -> StructureError:
        ours, theirs = self._outline(tree), self._outline(other)
        return StructureError(f"structures differ: {ours} and {theirs}")

    def _outline(self, x: Any) -> str:
        node, name = self.node_type(x), type(x).__name__
        if x is None or node is None:
            return "None" if x is None else f"a single {name}"
        keys, static = list(node.keys(x)), node.settings(x) or node.static(x)
        if isinstance(x, dict):
            return f"a {name} with keys {keys}"
        return f"a {name} of {len(keys)}" + ("" if isinstance(static, type) else f" for {static!r}")

    def flatten(self, tree: Any) -> tuple[list[Any], Any]:
        """The leaves, and a skeleton that `unflatten` fills."""
        leaves: list[Any] = []

        def take(leaf: Any) -> Slot:
            leaves.append(leaf)
            return Slot(len(leaves) - 1)

        return leaves, self.map(take, tree)

    def unflatten(self, skeleton: Any, leaves: Iterable[Any]) -> Any:
        filling = list(leaves)
        return self.map(lambda slot: filling[slot.index], skeleton)

    def at_leaves(self, tree: Any, other: Any) -> list[Any]:
        """What `other` has where `tree` has leaves, in their order. None stands for any part."""
        children = self.children(tree)
        if children is None:
            return [other]
        if other is None or not children:
            return [None] * len(self.leaves(tree))
        theirs = containers.children(other)
        if theirs is None or theirs.keys() != children.keys():
            raise self._mismatch(tree, other)
        return [x for key, child in children.items() for x in self.at_leaves(child, theirs[key])]


# Users' values: tuples, lists, dicts, dataclasses and None. A list that spells an array is a leaf.
values = Walker(_in_values, opens_arrays=False)
# The same as a traced function sees them, to which each number in a list is a leaf of its own.
containers = Walker(_with_wrappers, opens_arrays=True)
# Users' values down to their tensors, as a tape sees them.
tensors = Walker(_with_wrappers, opens_arrays=False)
# The arguments of NumPy's functions, and so ops' attributes: tuples, lists, dicts and slices.
_arguments = Walker(_in_arguments, opens_arrays=True)

flatten, unflatten = values.flatten, values.unflatten
leaves_of, leaf_paths, items_at_leaves = values.leaves, values.paths, values.at_leaves


def tree_map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Call `fn` on each leaf of `tree`, with the matching leaves of `others`, keeping structure."""
    return values.map(fn, tree, *others)


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves, in the order in which `tree_map` visits them."""
    return values.leaves(tree)


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def map_naming_leaves(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree_map`, whose errors say which leaf they are about."""
    count = itertools.count()

    def call(*leaves: Any) -> Any:
        position = next(count)
        try:
            return fn(*leaves)
        except (TypeError, ValueError) as error:
            if path := leaf_paths(tree)[position]:
                where = f"In the {type(leaves[0]).__name__} at {path_text(path)}"
                if type(error) in (TypeError, ValueError):
                    error.args = (f"{str(error).rstrip('.')}. {where}.",)
                else:
                    error.add_note(where)
            raise

    return tree_map(call, tree, *others)


def find(argument: Any, kind: Kinds) -> list[Any]:
    """Each instance of these classes in a call's argument."""
    return [x for x in _arguments.leaves(argument, kind) if isinstance(x, kind)]


def substitute(argument: Any, kind: Kinds, fn: Callable[[Any], Any]) -> Any:
    """A call's argument, with `fn(x)` for each `x` that `find` gives."""
    return _arguments.map(lambda x: fn(x) if isinstance(x, kind) else x, argument, leaf=kind)
