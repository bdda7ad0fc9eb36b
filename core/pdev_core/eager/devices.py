"""Devices that have workers, and how names and scopes lead to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pdev_core.model.devices import HOST, Device, Scope, scope
from pdev_core.model.groups import Group, Options, group_of
from pdev_core.model.names import HOST_NAME, canonical
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.system import machine

Executor = Literal["async", "sync"]
Placement = Literal["silent", "warn", "explicit"]


class WorkerDevice(Device):
    """A device that keeps its workers alive."""

    def __init__(self, group: Group, parts: tuple[str | Device, ...], threads: int | None) -> None:
        super().__init__(group, parts)
        self._claim = pool.claim(self, group.leaves, threads)

    def _pids(self) -> tuple[int, ...]:
        self._check_open()
        return tuple(worker.pid for worker in pool.workers(self._group.leaves))

    def _close(self) -> None:
        self._closed, self._settles_placement = True, False
        self._claim.release()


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
        device = _plain_devices[name] = WorkerDevice(group_of(name), (name,), None)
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
