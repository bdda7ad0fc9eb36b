"""Keeping a trace true to the Python values around it.

A trace serves a call only while every place that the function can read holds what it held. A place
that the body itself changed is left out. One whose floats or tensors are replaced from outside,
such as a learning rate, is *promoted*: from then on it is an input, like an argument.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pdev_core.base.trees import containers
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.tracing.capture.trace import Restart
from pdev_core.tracing.python_state.places import (
    MISSING,
    Found,
    Path,
    Reader,
    element,
    is_writable,
    summary,
    write,
)
from pdev_core.tracing.python_state.rebinding import containers_in, edits_since
from pdev_core.tracing.python_state.signature import (
    holds_traced,
    is_input,
    is_plain,
    is_plain_throughout,
)

_LOST = object()  # It stands for a place that has changed, or that cannot be read.
_UNREADABLE = (LookupError, TypeError, AttributeError, ValueError)


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if type(then) is tuple:
        return len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(_is_same, now, then))
        )
    if type(then) in (int, str, bytes):
        return bool(now == then)
    return is_plain(then) and repr(now) == repr(then)  # This tells -0.0 from 0.0.


def unchanged(before: dict[Path, Found], after: dict[Path, Found]) -> dict[Path, Found]:
    """The places that a run of the body left as they were, or gave their first value."""
    kept: dict[Path, Found] = {}
    for path, found in after.items():
        parent, then = path[:-1], before[path].value if path in before else MISSING
        was_set = path[-1][0] is not element and (then is None or then is MISSING)
        length = (*parent, (summary, len))  # The items of a list that the body grows are a log.
        is_log = length in before and path != length and length not in kept
        is_traced = is_input(found.value) and holds_traced(found.value)
        is_reached = (len(parent) == 1 or parent in kept) and not is_log
        if is_reached and not is_traced and (was_set or _is_same(found.value, then)):
            kept[path] = found
    return kept


class Guard:
    """Tells whether some places still hold what they held.

    It keeps paths, and no holders, since a method's traces must not keep its object alive.
    """

    def __init__(self, places: dict[Path, Found], constant_roots: Sequence[Any] = ()) -> None:
        self._paths, self._constant_roots = list(places), constant_roots
        self._dead: list[Any] = []  # An object that has died may have left its id to another.
        self._watched = []
        self._steps: list[tuple[int, Reader, Any, int, Any]] = []
        numbers = {path: number for number, path in enumerate(places)}
        parents = {path[:-1] for path in places}
        for number, (path, (_, x)) in enumerate(places.items()):
            then = MISSING if path in parents and not is_plain_throughout(x) else x
            if not isinstance(x, (*ON_DEVICES, type)):
                with suppress(TypeError):
                    self._watched.append(weakref.ref(x, self._dead.append))
                    then = MISSING
            # `changes` appends what it reads to the roots, and counts back to a holder it has read.
            holder = numbers[path[:-1]] - number if path[:-1] in numbers else path[0]
            read, key = path[-1]
            self._steps.append((holder, read, key, id(x), then))

    def changes(self, roots: Sequence[Any], only_first: bool = False) -> list[Path]:
        """The places that differ, but not those below them."""
        found, changed = [*roots, *self._constant_roots], []
        first = len(found)
        for holder, read, key, identity, then in self._steps:
            try:
                x = read(found[holder], key)
            except _UNREADABLE:
                x = _LOST
            if id(x) != identity and (then is MISSING or not _is_same(x, then)):
                if found[holder] is not _LOST:
                    changed.append(self._paths[len(found) - first])
                if only_first:
                    break
                x = _LOST
            found.append(x)
        return [*changed, (0,)] if self._dead else changed


def _follow(roots: Sequence[Any], path: Path) -> Found:
    try:
        holder = functools.reduce(lambda x, step: step[0](x, step[1]), path[1:-1], roots[path[0]])
        return Found(holder, path[-1][0](holder, path[-1][1]))
    except _UNREADABLE:
        return Found(None, MISSING)


def _can_be_input(path: Path, found: Found) -> bool:
    leaves = containers.leaves(found.value)
    return (
        any(map(is_input, leaves))
        and all(is_input(x) or is_plain(x) for x in leaves)
        and is_writable(found.holder, path[-1])
        and not holds_traced(leaves)  # Another thread is tracing.
    )


class Promoted:
    """The places that are inputs of a function."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._demoted: set[Path] = set()

    def read(self, roots: Sequence[Any]) -> dict[Path, Found]:
        places = {path: _follow(roots, path) for path in self.paths}
        return {path: found for path, found in places.items() if _can_be_input(path, found)}

    def add(self, paths: Sequence[Path], roots: Sequence[Any]) -> None:
        known = {*self.paths, *self._demoted}
        new = [x for x in paths if x[1:] and x not in known and _can_be_input(x, _follow(roots, x))]
        self.paths = [x for x in self.paths if not any(x[: len(y)] == y for y in new)] + new

    def demote(self, paths: Collection[Path]) -> None:
        self._demoted.update(paths)
        self.paths = [path for path in self.paths if path not in paths]

    @contextmanager
    def standing_in(self, places: dict[Path, Found], stand_ins: Sequence[Any]) -> Iterator[None]:
        bound = [(*one, x, containers_in(x)) for one, x in zip(places.items(), stand_ins)]
        for path, (holder, _), stand_in, _ in bound:
            write(holder, path[-1], stand_in)
        changed = set()
        try:
            yield
        finally:
            for path, (holder, value), stand_in, seen in reversed(bound):
                read, key = path[-1]
                if read(holder, key) is not stand_in or edits_since(seen):
                    changed.add(path)
                write(holder, path[-1], value)
        if changed:  # The body itself changes these places, so they cannot be inputs.
            self.demote(changed)
            raise Restart
