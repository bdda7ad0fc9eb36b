"""A group is the workers of a device, in order. Equal devices share one."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from typing import Any, Protocol

from pdev_core.base.arguments import seconds
from pdev_core.base.errors import Error
from pdev_core.model.names import HOST_NAME, is_task, type_of

# A name for a plain device; for a parallel one, a tuple of its components' layouts.
Layout = str | tuple["Layout", ...]


class Options:
    __slots__ = ("placement", "sync", "timeout")

    def __init__(
        self, executor: str = "async", placement: str = "silent", timeout: float | None = None
    ) -> None:
        if executor not in ("async", "sync"):
            raise ValueError(f"executor must be 'async' or 'sync', not {executor!r}")
        if placement not in ("silent", "warn", "explicit"):
            raise ValueError(f"placement must be 'silent', 'warn' or 'explicit', not {placement!r}")
        if timeout is not None and (timeout := seconds("timeout", timeout)) <= 0:
            raise ValueError(f"timeout must be more than 0 seconds, or None, not {timeout:g}")
        self.sync = executor == "sync"
        self.placement = placement
        self.timeout = timeout


class Worker(ABC):
    """A worker of this machine or of a cluster."""

    _serials = itertools.count()
    pid: int
    address: int  # Its peers know it by this: its pid, or its rank in a cluster.
    hub: object = None  # The caller's connection to its cluster, if it is in one.
    is_on_this_machine = False
    usual_threads: int | None = None  # This is set if the worker's own machine decides the count.

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.threads = threads
        self.serial = next(self._serials)
        self.ready = False
        self.waiting = False  # Whether it has reported that it is waiting for a peer.
        self.fate: str | None = None  # Once the worker has ended, this says how.

    @abstractmethod
    def cancel(self, ticket: int) -> None: ...

    @abstractmethod
    def lost_error(self) -> Error: ...

    def state(self) -> str:
        """The process's state as `ps` shows it, or "R" for running where that cannot be seen."""
        return "R"

    @abstractmethod
    def end_output(self) -> None:
        """Show what it has printed, and end the line."""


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
        self.leaves = () if layout == HOST_NAME else self.names  # The host is not a worker.
        self.workers: list[Worker] = []  # empty until the group is opened
        self.remote = is_task(self.names[0])
        self.audience = b""  # It names a cluster's workers to their hub.
        self.wiring: Wiring | None = None
        self.steps: dict[tuple[Any, ...], Any] = {}  # ops that are ready to run on these workers
        self.options = Options()  # These are those of the parallel device that was made last.


_groups: dict[Layout, Group] = {}


def group_of(layout: Layout) -> Group:
    return _groups.get(layout) or _groups.setdefault(layout, Group(layout))
