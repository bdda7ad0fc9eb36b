"""Devices as the user holds them, their options, and the scope that says where new tensors go."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from pdev_core.base.arguments import seconds
from pdev_core.base.errors import PlacementError
from pdev_core.model.groups import Group, group_of
from pdev_core.model.names import HOST_NAME, canonical
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.system import machine

Executor = Literal["async", "sync"]
Placement = Literal["silent", "warn", "explicit"]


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


_DEFAULT_OPTIONS = Options()
_serials = itertools.count()


class Device:
    """Where tensors lie: the host, one worker, or several. It keeps its workers alive."""

    def __init__(self, group: Group, parts: tuple[str | Device, ...], threads: int | None) -> None:
        self._group = group
        self._parts = parts
        self._serial = next(_serials)
        self._claim = pool.claim(self, group.leaves, threads)
        self._closed = False
        # An op whose inputs all lie here runs here, whatever the scope says.
        self._settles_placement = group.parallel

    @property
    def _options(self) -> Options:
        current = scope.get()
        if current is not None and current.options is not None and current.device == self:
            return current.options
        return _DEFAULT_OPTIONS

    def _check_open(self) -> None:
        if self._closed:
            raise PlacementError(
                f"{self} is closed, and so are the tensors made through it. Make a new "
                "ParallelDevice, and read what you need before close()."
            )

    def _pids(self) -> tuple[int, ...]:
        self._check_open()
        return tuple(worker.pid for worker in pool.workers(self._group.leaves)) or (os.getpid(),)

    def _close(self) -> None:
        self._closed, self._settles_placement = True, False
        self._claim.release()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._group is self._group

    def __hash__(self) -> int:
        return hash(self._group)

    def __repr__(self) -> str:
        return self._group.name

    def __deepcopy__(self, memo: Any) -> Device:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{self} belongs to this process and cannot be pickled. Inside run, use "
            "pdev.device_id() and pdev.device_count()."
        )


class Scope(NamedTuple):
    device: Device
    options: Options | None
    outer: Scope | None


scope: ContextVar[Scope | None] = ContextVar("scope", default=None)

HOST = Device(group_of(HOST_NAME), (HOST_NAME,), None)
_plain_devices: weakref.WeakValueDictionary[str, Device] = weakref.WeakValueDictionary()


def as_device(where: str | Device) -> Device:
    if isinstance(where, Device):
        where._check_open()
        return where
    name = canonical(where)
    if name == HOST_NAME:
        return HOST
    device = _plain_devices.get(name)
    if device is None:
        device = _plain_devices[name] = Device(group_of(name), (name,), None)
    return device


def default_device(where: str | Device | None = None) -> Device:
    """`where` if it is given, else where the scope says."""
    if where is None:
        current = scope.get()
        where = HOST if current is None else current.device
    return as_device(where)


def enter_scope(device: Device, options: Options | None = None) -> None:
    device._check_open()
    scope.set(Scope(device, options, scope.get()))


def leave_scope() -> None:
    current = scope.get()
    scope.set(current and current.outer)


@contextmanager
def on_device(
    device: str | Device,
    *,
    executor: Executor = "async",
    placement: Placement = "silent",
    threads: int | None = None,
    timeout: float | None = None,
) -> Iterator[Device]:
    """Place new tensors, and ops with no parallel input, on one device.

    The options hold inside the block, but for `threads`, which stays with the worker.
    """
    options = Options(executor, placement, timeout)
    machine.check_threads(threads)
    target = as_device(device)
    if threads is not None:
        pool.set_threads(target._group.leaves, threads)
    enter_scope(target, options)
    try:
        yield target
    finally:
        leave_scope()
