"""`send` and `recv`: what they do, whatever carries the messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from pdev_core.base.errors import CollectiveError


class _Link(Protocol):
    rank: int
    size: int
    count: int
    names: Sequence[str]

    def give_up(self, doing: str) -> Exception: ...


class Mail(ABC):
    def __init__(self, link: _Link) -> None:
        self._link = link
        self._arrived: defaultdict[tuple[int, Any], deque[Any]] = defaultdict(deque)

    @abstractmethod
    def send(self, value: Any, target: int, tag: Any) -> None:
        """Send a copy of `value`, and never wait for the receiver."""

    @abstractmethod
    def _next(self, source: int) -> tuple[Any, Any] | None:
        """The next tag and value from `source`, or None if none can ever come."""

    @abstractmethod
    def _leftovers(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        """The source, tag and value of each message that has not been taken."""

    def recv(self, source: int, tag: Any) -> Any:
        waiting = self._arrived[source, tag]
        while not waiting:
            message = self._next(source)
            if message is None:
                raise self._link.give_up(f"called recv(source={source}, tag={tag!r})")
            self._arrived[source, message[0]].append(message[1])
        if len(waiting) == 1:
            del self._arrived[source, tag]
        return waiting.popleft()

    def clear(self) -> None:
        """Once every device's function has ended: drop what was never received, and say so."""
        for source, (tag, value) in self._leftovers():
            self._arrived[source, tag].append(value)
        if not self._arrived:
            return
        left, self._arrived = self._arrived, defaultdict(deque)
        names, rank = self._link.names, self._link.rank
        listing = "".join(
            f"\n  {names[source]} called send(to={rank}, tag={tag!r}), and {names[rank]} returned "
            f"with {len(messages)} of them unread"
            for (source, tag), messages in list(left.items())
            if messages
        )
        if listing:
            raise CollectiveError(
                f"a message was never received:{listing}\nMatch every send with a recv."
            )
