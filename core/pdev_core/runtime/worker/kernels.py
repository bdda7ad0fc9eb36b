"""The kernels of the runtime's own commands, which run on a worker."""

from __future__ import annotations

from typing import Any

from pdev_core.base.errors import DeviceLostError
from pdev_core.runtime.failures import FailedInput
from pdev_core.runtime.worker import here


def join_group(names: tuple[str, ...], addresses: tuple[int, ...]) -> None:
    here.current_member().join(addresses.index(here.address), names, addresses)


def value_in_group(number: int, id: int) -> Any:
    return (here.members.get(number) or here.current_member()).values[id]


def leave_group(number: int) -> None:
    del here.members[number]


def check_plugin() -> None:
    if here.plugin:
        here.plugin.check()


def finish_work() -> None:
    """A GPU has a queue of its own. The pings that pace the caller do not wait for it."""
    if here.plugin:
        here.plugin.synchronize()


def same(array: Any) -> Any:
    return array


def same_unless_lost(id: int) -> Any:
    """A part that a restart lost is no error yet, if it is about to be replaced."""
    try:
        return here.current_member().values[id]
    except DeviceLostError as error:
        raise FailedInput(here.current_member().failure_of(error)) from None
