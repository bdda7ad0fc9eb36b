"""Stopping a user's function on a worker, without breaking step with its peers.

The caller writes the command's ticket to a pipe, which raises SIGIO here, and repeats that until it
has an answer. The handler raises only in the user's own code: the library's finishes what it has
begun, and calls `check` before it begins more.

A cluster's workers outlive their callers. The ticket -n stands for all of the nth caller's.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from pdev_core.runtime.system import linux

TICKET_BYTES = 8


class Cancelled(BaseException):
    """The caller no longer waits for this function."""


_pipe = -1
_tickets: set[int] = set()
_running: int | None = None
_caller = 1
requested = False


def listen(fd: int) -> None:
    global _pipe
    _pipe = fd
    signal.signal(signal.SIGIO, _on_signal)
    linux.signal_on_input(fd, os.getpid(), signal.SIGIO)
    _on_signal(signal.SIGIO, None)


def _on_signal(signum: int, frame: FrameType | None) -> None:
    global requested
    with suppress(BlockingIOError):
        _tickets.update(memoryview(os.read(_pipe, 8192 * TICKET_BYTES)).cast("q"))
    if _running is None or _tickets.isdisjoint((_running, -_caller)):
        return
    requested = True
    while frame is not None and frame.f_code is not _call.__code__:
        if str(frame.f_globals.get("__name__")).startswith(("pdev_collectives", "pdev_core")):
            return
        frame = frame.f_back
    if frame is not None:
        raise Cancelled


def next_caller() -> None:
    global _caller
    _caller += 1
    _tickets.clear()


def check() -> None:
    if requested:
        raise Cancelled


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def cancellable(ticket: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    global _running, requested
    _running = ticket
    try:
        if ticket in _tickets or -_caller in _tickets:
            raise Cancelled
        return _call(fn, args, kwargs)
    finally:
        _running, requested = None, False
        _tickets.difference_update([old for old in tuple(_tickets) if 0 < old <= ticket])
