"""The places that a function can read: names, attributes and items.

The search starts at the function and its arguments, and follows only what the code that it has
found so far can name. So an attribute that no such code mentions is not a place.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import enum
import functools
import operator
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.sites import OWN_PACKAGES
from pdev_core.base.trees import find
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.tracing.python_state.bytecode import ANY_KEY, uses_of
from pdev_core.tracing.python_state.signature import is_plain, is_plain_throughout

Reader = Callable[[Any, Any], Any]
Step = tuple[Reader, Any]  # How to get from a holder to what it holds, and the key for that.
Path = tuple[Any, ...]  # The position of a root, and then steps.

MISSING = object()
MOST_PLACES = 5000
_MOST_COMPARED = 4096  # Of a larger array, only so many evenly spaced elements are compared.
_SHORT = 64  # A longer container of plain values is one place.
_EMPTY_CELL = types.CellType()
_NOT_CALLED = {"__init__", "__new__", "__repr__", "__del__", "__dict__", "__annotations__"}
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    np.vectorize: ("pyfunc",),
}
_MAPPINGS = (dict, collections.UserDict, collections.ChainMap, types.MappingProxyType)
_HIDDEN_DICTS: Any = (threading.local, *weakref.ProxyTypes)


# The readers. A step's reader also tells what sort of place it leads to.

element: Reader = operator.getitem


def attribute(holder: Any, name: str) -> Any:
    return holder.__dict__.get(name, MISSING)


def slot(holder: Any, name: str) -> Any:
    return getattr(holder, name, MISSING)


def item(holder: Any, key: Any) -> Any:
    return holder.get(key, MISSING)


def _key_itself(_: Any, key: Any) -> Any:
    return key


def global_name(function: Any, name: str) -> Any:
    return function.__globals__.get(name, MISSING)


def closure_name(function: Any, name: str) -> Any:
    cell = _cell(function, name)
    return MISSING if cell == _EMPTY_CELL else cell.cell_contents


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _module(_: Any, name: str) -> Any:
    return sys.modules.get(name)


def _contents(holder: Any, _: None) -> Any:
    return holder.get(MISSING) if type(holder) is ContextVar else holder()


def _base(kind: type, position: int) -> type:
    return kind.__mro__[position]


def summary(holder: Any, summarise: Callable[[Any], Any]) -> Any:
    return summarise(holder)


def _sample(values: Any) -> tuple[Any, ...]:
    x = np.asarray(values)
    return x.shape, x.dtype.str, x.flat[:: x.size // _MOST_COMPARED | 1].tobytes()


def _items(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return *mapping, *mapping.values()


def write(holder: Any, step: Step, value: Any) -> None:
    """Put a value where `step` reads it, without running the holder's own code."""
    read, key = step
    if read is closure_name:
        _cell(holder, key).cell_contents = value
    elif read is slot or isinstance(holder, type):
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)
    else:
        names = {attribute: "__dict__", global_name: "__globals__"}
        (getattr(holder, names[read]) if read in names else holder)[key] = value


def is_writable(holder: Any, step: Step) -> bool:
    if step[0] is slot:
        return not isinstance(holder, tuple(_PARTS))
    return step[0] in (attribute, global_name, closure_name) or (
        step[0] in (item, element) and isinstance(holder, (dict, list))
    )


def path_text(path: Path) -> str:
    """The names along a path, since the last function on it."""
    names: list[str] = []
    for read, key in path[1:]:
        names = [] if read in (global_name, closure_name) else names
        names += [str(key)] if read not in (summary, _base) and "__" not in str(key) else []
    return "/".join(names)


class _Origin(enum.Enum):
    KNOWN = "Python, NumPy or this library, whose objects say if they hold settings"
    INSTALLED = "another library, whose code is too much to follow"
    USER = "the user's own code"


@functools.lru_cache(1024)
def _origin(module: str, own_package: str) -> _Origin:
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    is_standard = not path or path.startswith(sysconfig.get_path("stdlib"))
    if package in (*OWN_PACKAGES, "numpy") or (package in sys.stdlib_module_names and is_standard):
        return _Origin.KNOWN
    return _Origin.INSTALLED if "-packages" in path and package != own_package else _Origin.USER


class Found(NamedTuple):
    holder: Any
    value: Any


class Search:
    """The search around one function. What it learns of the code carries over to its next run."""

    def __init__(self, fn: Any) -> None:
        self._package = str(getattr(fn, "__module__", "")).partition(".")[0]
        self._function = getattr(fn, "__func__", fn)
        self._codes: set[types.CodeType] = set()
        self._keys: dict[str, set[Any]] = collections.defaultdict(set)
        self._optional: set[str] = set()
        self._attributes_read: set[tuple[str, bool]] = set()
        self._reads_any_attribute = False

    def run(self, roots: Sequence[tuple[str, Any]], skipped: Collection[Path]) -> dict[Path, Found]:
        """Every place, nearest first. Each root comes with its name, if it has one."""
        while True:
            known = len(self._codes)
            found = self._walk(roots, skipped)
            if len(self._codes) == known:
                return found

    def _walk(self, roots: Sequence[Any], skipped: Collection[Path]) -> dict[Path, Found]:
        found: dict[Path, Found] = {}
        pending: collections.deque[tuple[Path, Any, Any]] = collections.deque(
            ((i,), x, self._keys_of(name)) for i, (name, x) in enumerate(roots)
        )
        seen = set()
        while pending and len(found) < MOST_PLACES:
            path, x, keys = pending.popleft()
            # The traced function's own names are in its signature, unless it calls itself.
            is_own = x is self._function and all(key == "__func__" for _, key in path[1:])
            if is_plain(x) or (id(x), keys, is_own) in seen:
                continue
            seen.add((id(x), keys, is_own))
            for step in self._steps(x, keys, is_own):
                read, key = step
                if (way := (*path, step)) not in skipped and len(found) < MOST_PLACES:
                    found[way] = Found(x, read(x, key))
                    is_whole = keys is None and isinstance(x, Mapping)
                    if read is not summary or key is type:
                        inner = None if is_whole else self._keys_of(key)
                        pending.append((way, found[way].value, inner))
        return found

    def _keys_of(self, name: Any) -> frozenset[str] | None:
        """The keys that are read of a dict with this name, or None if any may be."""
        keys = self._keys.get(name) if type(name) is str else None
        return None if not keys or ANY_KEY in keys or self._reads_any_attribute else frozenset(keys)

    def _origin_of(self, module: Any) -> _Origin:
        return _origin(str(module), self._package)

    def _steps(self, x: Any, keys: frozenset[str] | None, is_own: bool) -> Iterator[Step]:
        kind = type(x)  # `isinstance` would ask the object, which may be a proxy.
        if kind is types.FunctionType:
            yield from self._of_function(x, is_own)
        elif kind in _PARTS:
            yield from ((slot, name) for name in _PARTS[kind])
        elif kind in (weakref.ref, ContextVar):
            yield _contents, None
        elif issubclass(kind, (np.ndarray, array.array)) or kind.__name__ == "Series":
            yield summary, _sample
            if kind.__name__ == "MaskedArray":
                yield slot, "_mask"
        elif issubclass(kind, type):
            yield from self._of_class(x)
        elif issubclass(kind, types.ModuleType):
            if self._origin_of(x.__name__) is not _Origin.KNOWN:
                yield from self._attributes(x, vars(x), False)
        elif not issubclass(kind, ON_DEVICES):
            yield from self._of_container(x, keys)
            yield from self._of_object(x)

    def _of_function(self, function: Any, is_own: bool) -> Iterator[Step]:
        origin, code = self._origin_of(function.__globals__.get("__name__")), function.__code__
        yield from self._attributes(function, vars(function), False)
        if origin is not _Origin.USER:
            return
        uses = uses_of(code)
        if code not in self._codes:
            self._codes.add(code)
            self._optional |= uses.optional
            self._attributes_read |= uses.attributes
            self._reads_any_attribute |= uses.reads_any_attribute
            for name, key in uses.keys:
                self._keys[name].add(key)
        yield slot, "__code__"
        yield from ((slot, x) for x in ("__defaults__", "__kwdefaults__") if getattr(function, x))
        yield from ((_module, name) for name in uses.imports)
        if not is_own:
            yield from ((closure_name, name) for name in code.co_freevars)
            yield from ((global_name, x) for x in uses.globals if x in function.__globals__)

    def _of_class(self, kind: type) -> Iterator[Step]:
        if self._origin_of(kind.__module__) is _Origin.USER:
            special = [name for name, x in vars(kind).items() if name[:2] == "__" and callable(x)]
            is_made = kind.__name__ in self._keys
            yield from ((attribute, x) for x in special if is_made or x not in _NOT_CALLED)
            yield from self._attributes(kind, dir(kind), False)
            for position, base in enumerate(kind.__mro__):
                if position and self._origin_of(base.__module__) is _Origin.USER:
                    yield _base, position

    def _of_container(self, x: Any, keys: frozenset[str] | None) -> Iterator[Step]:
        kind = type(x)
        if issubclass(kind, _MAPPINGS):
            if keys is not None:
                yield from ((item, key) for key in sorted(keys))
            elif len(x) > _SHORT and all(map(is_plain, x.values())):
                yield summary, _items
            else:
                yield summary, tuple
                yield from ((item, key) for key in list(x))
                yield from ((_key_itself, key) for key in list(x) if not is_plain_throughout(key))
        elif issubclass(kind, (set, frozenset, bytearray, MappingView)):
            yield summary, tuple
        elif issubclass(kind, (list, tuple, collections.deque)):
            if len(x) > _SHORT and all(map(is_plain_throughout, x)):
                yield summary, tuple
            else:
                yield summary, len
                yield from ((element, position) for position in range(len(x)))

    def _of_object(self, x: Any) -> Iterator[Step]:
        kind = type(x)
        origins = {self._origin_of(base.__module__) for base in kind.__mro__}
        names = set(dir(kind)) if _Origin.USER in origins else set()
        slots = {n for n in names if type(getattr(kind, n, None)) is types.MemberDescriptorType}
        if names:
            yield summary, type
        yield from ((slot, name) for name in sorted(slots) if self._is_read(x, name, slot(x, name)))
        if kind.__dictoffset__ or (issubclass(kind, _HIDDEN_DICTS) and hasattr(x, "__dict__")):
            names = {*vars(x), *names} - slots
            yield from self._attributes(x, names, _Origin.INSTALLED in origins)

    def mentions(self, name: str) -> bool:
        return name in self._keys

    def _is_read(self, holder: Any, name: str, value: Any) -> bool:
        if name in getattr(type(holder), "_settings_for_traces", ()):  # As an optimiser's rate is.
            return True
        if name[:2] == "__" or type(holder).__module__.partition(".")[0] in OWN_PACKAGES:
            return name in ("__wrapped__", "__self__", "__func__")
        if (name, False) in self._attributes_read or name in self._optional:
            return True
        # A number or a list of losses is not what `optimiser.step()` or `self.loss(x)` calls.
        is_called = (name, True) in self._attributes_read and (value is MISSING or callable(value))
        is_method = isinstance(value, (classmethod, property, functools.cached_property))
        return is_called or self._reads_any_attribute or (is_method and self.mentions(name))

    def _attributes(self, x: Any, names: Collection[str], is_opaque: bool) -> Iterator[Step]:
        """Those that the holder lacks count too, since they may come to hide its class's."""
        is_tree = dataclasses.is_dataclass(type(x))  # The library itself reads a tree's tensors.
        for name in sorted({*map(str, names), *self._optional}):
            if (
                self._is_read(x, name, attribute(x, name))
                or (is_opaque and name in vars(x))
                or (is_tree and find(attribute(x, name), ON_DEVICES))
            ):
                yield attribute, name
