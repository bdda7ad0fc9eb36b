"""Devices as the user holds them, and the scope that says where new tensors go."""

from __future__ import annotations

import itertools
import os
from contextvars import ContextVar
from typing import Any, NamedTuple

from pdev_core.base.errors import PlacementError
from pdev_core.model.groups import Group, Options, group_of
from pdev_core.model.names import HOST_NAME

_DEFAULT_OPTIONS = Options()
_serials = itertools.count()


class Device:
    """Where tensors lie: the host, one worker, or several."""

    def __init__(self, group: Group, parts: tuple[str | Device, ...]) -> None:
        self._group = group
        self._parts = parts
        self._serial = next(_serials)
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
        return (os.getpid(),)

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

HOST = Device(group_of(HOST_NAME), (HOST_NAME,))
