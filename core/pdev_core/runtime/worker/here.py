"""What the running worker is doing. In the caller, `member` and `link` stay None."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pdev_core.base.arrays import DType
from pdev_core.model.link import Link
from pdev_core.runtime.worker.member import Member


class Backend(Protocol):
    """What a worker asks of a device type other than `cpu`. `backends.hooks` explains each."""

    member: type[Member]

    def check(self) -> None: ...
    def synchronize(self) -> None: ...
    def live_bytes(self, held: Iterable[Any]) -> int: ...
    def to_host(self, value: Any, /) -> Any: ...
    def lend(self, value: Any) -> Any: ...
    def lend_to_write(self, values: dict[int, Any], id: int) -> Any: ...
    def lend_on_host(self, native: Any) -> Any: ...
    def take_back(self, values: dict[int, Any], key: int) -> None: ...
    def as_result(self, leaf: Any) -> Any: ...
    def take(self, leaf: Any, dtype: DType) -> Any: ...
    def natives_to_host(self, tree: Any) -> Any: ...
    def holds_native(self, tree: Any) -> bool: ...
    def as_values(self, tree: Any) -> Any: ...
    def as_natives(self, tree: Any, numpys_too: bool = False) -> Any: ...
    def with_values(self, function: Callable[[Any], Any], tree: Any) -> Any: ...
    def as_input(self, leaf: Any) -> Any: ...
    def collective(self, kernel: Any, link: Any, arrays: Sequence[Any], attrs: Any) -> Any: ...
    def call(self, name: str, kernel: Any, inputs: Any, attrs: dict[str, Any]) -> Any: ...


members: dict[int, Member] = {}  # by their groups' numbers
member: Member | None = None  # this worker's part in the group whose command it is running
link: Link | None = None  # the group's link, while a user's function runs
plugin: Backend | None = None
is_alone = False
address = -1  # by which this worker's peers know it
own_path: list[str] = []  # on a cluster, where the caller's sys.path may lead nowhere


def current_member() -> Member:
    if member is None:
        raise RuntimeError("this only runs on a worker")
    return member


def is_busy() -> bool:
    """Whether this is a worker that is running a command."""
    return member is not None and member.running is not None


def is_among_peers() -> bool:
    """Whether other devices are running this command too. An item of a `map` is on its own."""
    return member is not None and member.running is not None and not is_alone
