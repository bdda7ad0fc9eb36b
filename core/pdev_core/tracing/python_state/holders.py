"""The containers and objects through which a traced function reaches what it captures."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from pdev_core.eager.aliasing.views import root_of
from pdev_core.eager.tensor import Tensor
from pdev_core.numpy_api.random import Generator

_MOST_SEARCHED = 10_000
_CODE = (type, types.ModuleType, types.FunctionType)
_CONTAINERS = (list, tuple, dict)


def _contents(x: Any) -> Any:
    """The container that `x` is, or its `__dict__`, or None."""
    if not isinstance(x, _CONTAINERS):
        is_ours = str(type(x).__module__).startswith(("pdev_", "parallel_device"))
        x = None if is_ours or isinstance(x, _CODE) else getattr(x, "__dict__", None)
    return x if isinstance(x, _CONTAINERS) else None


def held_by(roots: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each item, with its container and key, near these objects. A `__dict__` is a container."""
    pending, seen, budget = collections.deque(roots), set(), _MOST_SEARCHED
    while pending:
        x = _contents(pending.popleft())
        if x is not None and id(x) not in seen and len(x) <= budget:
            seen.add(id(x))
            budget -= len(x)
            for key, item in list(x.items() if isinstance(x, dict) else enumerate(x)):
                yield x, key, item
                pending.append(item)


class Holdings:
    """Where captured tensors and generators were found, to notice when others take their places.

    It keeps the way there and no container, since a method's traces must not keep its object alive.
    """

    def __init__(
        self, owner: Callable[[], Any] | None, others: Sequence[Any], captured: Collection[int]
    ) -> None:
        self._owner = owner or type(None)
        self._others = [x for x in others if _contents(x) is not None]
        found = [self._owner(), *self._others]
        ways: dict[int, tuple[Any, ...]] = {id(_contents(x)): (i,) for i, x in enumerate(found)}
        self._held: dict[tuple[Any, ...], dict[Any, Any]] = {}
        for holder, key, item in held_by(found):
            way = ways.get(id(holder))
            tensor = item._state if isinstance(item, Generator) else item
            if way and isinstance(tensor, Tensor) and id(root_of(tensor)) in captured:
                self._held.setdefault(way, {})[key] = item
            elif way:
                ways.setdefault(id(_contents(item)), (*way, key))

    def __bool__(self) -> bool:
        return bool(self._held)

    def replaced_key(self) -> str | None:
        """The first place that now has another tensor or generator, in words."""
        roots = [self._owner(), *self._others]
        for way, items in self._held.items():
            try:
                holder: Any = roots
                for key in way:
                    holder = holder[key]
                    holder = holder if isinstance(holder, _CONTAINERS) else holder.__dict__
                for key, item in items.items():
                    if holder[key] is not item and isinstance(holder[key], (Tensor, Generator)):
                        return "/".join(map(str, (*way[1:], key)))
            except (LookupError, TypeError, AttributeError):  # removed, which is no replacement
                continue
        return None
