"""What the ranks print, in whole lines.

TCP may cut a line anywhere. Its rest gets a moment to come, before another rank's output does.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial

from parallel_device._cluster.events import Events
from pdev_core.runtime.caller import remote

_HOLD_SECONDS = 0.1


class Printing:
    """`show` takes a rank, the kind of its stream, and bytes. The owner serves `events`."""

    def __init__(self, show: Callable[[int, int, bytes], None]) -> None:
        self.events, self._show = Events(), show
        # Each stream's unfinished line, and the time by which it must be shown.
        self._open_lines: dict[tuple[int, int], tuple[bytes, float]] = {}

    def watch(self, rank: int, kind: int, fd: int) -> None:
        self.events.watch(fd, partial(self._read, rank, kind, fd))

    def drain(self, rank: int) -> None:
        """Show all that this rank has printed so far."""
        for _ in range(16):  # another rank may print for ever
            if not self.events.serve(0):
                break
        self._show_open_lines(rank)

    def show_overdue(self) -> None:
        for (rank, _), (_, due) in list(self._open_lines.items()):
            if time.monotonic() > due:
                self._show_open_lines(rank)

    def _read(self, rank: int, kind: int, fd: int) -> None:
        try:
            data = os.read(fd, 1 << 20)
        except OSError:
            data = b""
        if not data:
            self.events.unwatch(fd)
        held, due = self._open_lines.pop((rank, kind), (b"", 0.0))
        lines, newline, rest = (held + data).rpartition(b"\n")
        if rest:
            is_same_line = held and not newline
            due = due if is_same_line else time.monotonic() + _HOLD_SECONDS
            self._open_lines[rank, kind] = rest, due
        if newline:
            self._show(rank, kind, lines + newline)

    def _show_open_lines(self, rank: int) -> None:
        for kind in (remote.STDOUT, remote.STDERR):
            if (rank, kind) in self._open_lines:
                self._show(rank, kind, self._open_lines.pop((rank, kind))[0])
