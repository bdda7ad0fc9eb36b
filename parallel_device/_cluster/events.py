"""The hub's event loop."""

from __future__ import annotations

import select
from collections.abc import Callable


class Events:
    """Calls a function for each descriptor that is ready."""

    def __init__(self) -> None:
        self.poller = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._handlers[fd] = handler
        self.poller.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self.poller.unregister(fd)

    def serve(self, seconds: float) -> bool:
        ready = self.poller.poll(seconds)
        for fd, _ in ready:
            if fd in self._handlers:
                self._handlers[fd]()
        return bool(ready)
