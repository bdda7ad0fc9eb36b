"""Python's `=` on items and attributes, as in `params["w"] = params["w"] - step`.

In an argument's own containers each call repeats it. Anywhere else it would happen once, and leave
a traced tensor in place of the user's, so it is undone and refused.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.eager.aliasing.views import root_of
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.variable import Variable
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.python_state.holders import held_by
from pdev_core.tracing.python_state.signature import holds_traced

Edit = tuple[tuple[Any, ...], list[Any], dict[Any, Any]]  # where, its keys, and its new items


def containers_in(x: Any, path: tuple[Any, ...] = ()) -> list[tuple[Any, Any, dict[Any, Any]]]:
    """Each container's path, itself, and its present items."""
    items = containers.children(x)
    if items is None:
        return []
    inner = [one for key, item in items.items() for one in containers_in(item, (*path, key))]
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
            for key, item in changed.items():
                object.__setattr__(target, key, item)


def known_by_identity(arguments: Any, others: Sequence[Any]) -> set[int]:
    """The ids of the variables that a function might compare, or look up as `slots[id(v)]`."""
    passed = {id(container) for _, container, _ in containers_in(arguments)}
    passed -= set(map(id, others))
    known = set()
    for holder, key, item in held_by([arguments, *others]):
        if isinstance(key, Variable) or (type(key) is int and isinstance(holder, dict)):
            known.add(key if type(key) is int else id(key))
        if isinstance(item, Variable) and id(holder) not in passed:
            known.add(id(item))
    return known


@contextmanager
def keeping_held_tensors(trace: Trace, roots: Sequence[Any]) -> Iterator[None]:
    held = [one for one in held_by(roots) if isinstance(one[2], Tensor)]
    try:
        yield
    finally:
        moved = [
            (holder, key, tensor)
            for holder, key, tensor in held
            if (key in holder if isinstance(holder, dict) else key < len(holder))
            if holder[key] is not tensor and isinstance(holder[key], Tensor)
        ]
        lost = [key for _, key, tensor in moved if id(root_of(tensor)) in trace.captures]
        for holder, key, tensor in moved if lost else ():
            holder[key] = tensor
    if lost:
        raise TraceError(
            f"{trace.name} rebinds the item or attribute {lost[0]!r} to another tensor, and "
            "Python's `=` runs only while tracing. Write into the tensor that is there, with `-=`, "
            "`t[...] = ` or a pdev.Variable's assign, or pass the container as an argument."
        )


def may_keep_state(roots: Sequence[Any]) -> bool:
    """Whether a trace left tensors in attributes or dicts. A list by itself is only a log."""
    holders = [x for x in roots if not isinstance(x, list)]
    return any(isinstance(item, Tensor) and holds_traced(item) for _, _, item in held_by(holders))
