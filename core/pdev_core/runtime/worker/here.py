"""What the running worker is doing. In the caller, `member` and `link` stay None."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pdev_core.runtime.failures import Failure

if TYPE_CHECKING:
    from pdev_core.runtime.worker.member import Member

members: dict[int, Member] = {}  # by their groups' numbers
member: Member | None = None  # this worker's part in the group whose command it is running
command: tuple[Any, ...] = ()
link: Any = None  # the group's transport, while a user's function runs
plugin: Any = None  # on a worker of a type other than cpu: see plugins/hooks.py
address = -1  # by which this worker's peers know it
own_path: list[str] = []  # on a cluster, where the caller's sys.path may lead nowhere


def current_member() -> Member:
    if member is None:
        raise RuntimeError("this only runs on a worker")
    return member


def capture(error: BaseException) -> Failure:
    """`error` as the failure of the running command."""
    return current_member().failure_of(error, command)
