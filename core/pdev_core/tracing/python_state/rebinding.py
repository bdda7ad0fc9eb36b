"""Python's `=` on items and attributes, as in `params["w"] = params["w"] - step`.

In an argument's own containers each call repeats it. Anywhere else it would happen once, and leave
a traced tensor in place of the user's, so it is undone and refused.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.eager.aliasing.views import root_of
from pdev_core.eager.global_array import ON_DEVICES, local_of
from pdev_core.eager.variable import Variable
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.python_state.places import Found, Path, item, write
from pdev_core.tracing.python_state.signature import holds_traced

Edit = tuple[tuple[Any, ...], list[Any], dict[Any, Any]]  # where, its keys, and its new items


def containers_in(x: Any, path: tuple[Any, ...] = ()) -> list[tuple[Any, Any, dict[Any, Any]]]:
    """Each container's path, itself, and its present items."""
    items = containers.children(x)
    if items is None:
        return []
    inner = [one for key, child in items.items() for one in containers_in(child, (*path, key))]
    return [(path, x, dict(items)), *inner]


def edits_since(seen: Sequence[tuple[Any, Any, dict[Any, Any]]]) -> list[Edit]:
    edits = []
    for path, container, before in seen:
        after = containers.children(container) or {}
        changed = {k: x for k, x in after.items() if k not in before or before[k] is not x}
        if changed or list(after) != list(before):
            edits.append((path, list(after), changed))
    return edits


def apply_edits(arguments: Any, edits: Sequence[Edit]) -> None:
    def step(container: Any, key: Any) -> Any:
        return (containers.children(container) or {})[key]

    targets = [functools.reduce(step, path, arguments) for path, _, _ in edits]
    for target, (_, keys, changed) in zip(targets, edits):
        items = {**(containers.children(target) or {}), **changed}
        if isinstance(target, list):
            target[:] = [items[key] for key in keys]
        elif isinstance(target, dict):
            target.clear()
            for key in keys:
                target[key] = items[key]
        else:
            for key, child in changed.items():
                object.__setattr__(target, key, child)


def known_by_identity(arguments: Any, places: dict[Path, Found]) -> set[int]:
    """The ids of the variables that a function might compare, or look up as `slots[id(v)]`."""
    nodes = [x for _, x, _ in containers_in(arguments)]
    keys = [key for x in nodes if isinstance(x, dict) for key in x]
    keys += [path[-1][1] for path in places if path[-1][0] is item]
    numbers = {key for key in keys if type(key) is int}
    held = [*keys, *[found.value for found in places.values()]]
    held += [x for x in nodes if id(x) in numbers]
    return numbers | {id(local_of(x)) for x in held if isinstance(x, Variable)}


@contextmanager
def keeping_held_tensors(trace: Trace, places: dict[Path, Found]) -> Iterator[None]:
    def is_replaced(path: Path, found: Found) -> bool:
        with suppress(LookupError):
            now = path[-1][0](found.holder, path[-1][1])
            return now is not found.value and isinstance(now, ON_DEVICES)
        return False

    held = {path: found for path, found in places.items() if isinstance(found.value, ON_DEVICES)}
    try:
        yield
    finally:
        moved = {path: found for path, found in held.items() if is_replaced(path, found)}
        lost = [
            path for path, (_, x) in moved.items() if id(root_of(local_of(x))) in trace.captures
        ]
        for path, (holder, tensor) in moved.items() if lost else ():
            write(holder, path[-1], tensor)
    if lost:
        raise TraceError(
            f"{trace.name} rebinds the name, item or attribute {lost[0][-1][1]!r} to another "
            "tensor, and Python's `=` runs only while tracing. Write into the tensor that is "
            "there, with `-=`, `t[...] = ` or a pdev.Variable's assign, or pass the container as "
            "an argument."
        )


def may_keep_state(places: dict[Path, Found]) -> bool:
    """Whether a trace left tensors where it can read them. A list by itself is only a log."""
    return any(
        isinstance(x, ON_DEVICES)
        and holds_traced(x)
        and not (len(path) == 2 and type(holder) is list)
        for path, (holder, x) in places.items()
    )
