"""A group is the workers of a device, in order. Equal devices share one."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Protocol

from pdev_core.model.names import HOST_NAME, is_task, type_of

if TYPE_CHECKING:
    from pdev_core.runtime.caller.process import Worker
    from pdev_core.runtime.caller.remote import Hub

# A name for a plain device; for a parallel one, a tuple of its components' layouts.
Layout = str | tuple["Layout", ...]


class Wiring(Protocol):
    """The caller's side of what connects a group's workers to each other."""

    def waiting_ranks(self) -> list[int]:
        """The devices that are waiting for a peer."""


def _leaves(layout: Layout) -> tuple[str, ...]:
    if isinstance(layout, str):
        return (layout,)
    return tuple(leaf for part in layout for leaf in _leaves(part))


def _name(layout: Layout) -> str:
    if isinstance(layout, str):
        return layout
    return f"ParallelDevice([{', '.join(map(_name, layout))}])"


class Group:
    _numbers = itertools.count()

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.number = next(self._numbers)
        self.name = _name(layout)
        self.parallel = not isinstance(layout, str)
        self.names = _leaves(layout)
        self.size = len(self.names)
        self.is_mixed = len(set(map(type_of, self.names))) > 1
        self.leaves = () if layout == HOST_NAME else self.names  # those that are workers
        self.workers: list[Worker] = []  # empty until the group is opened
        self.remote = is_task(self.names[0])
        self.hub: Hub | None = None  # with the audience, how commands reach a cluster's workers
        self.audience = b""
        self.wiring: Wiring | None = None
        self.steps: dict[tuple[Any, ...], Any] = {}  # ops that are ready to run on these workers
        self.options: Any = None  # of the parallel device that was made last


_groups: dict[Layout, Group] = {}


def group_of(layout: Layout) -> Group:
    return _groups.get(layout) or _groups.setdefault(layout, Group(layout))
