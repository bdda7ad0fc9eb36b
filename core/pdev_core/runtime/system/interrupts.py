"""Keep the user's code out of the caller while it is between two states.

A signal's handler can run between any two bytecodes, such as after a message has left and before
it is marked as sent, and the collector can run a `__del__` at any allocation. Either may raise, or
use a tensor. Blocking signals does not help, since another thread may take them, and a handler that
stays installed does not either, since Jupyter sets its own for each cell.
"""

from __future__ import annotations

import collections
import contextvars
import gc
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from types import FrameType
from typing import Any

from pdev_core.runtime.system import linux

# `signal` wraps this private module, and adds microseconds of enum lookups.
_signal: Any = sys.modules.get("_signal", signal)
_MAIN_THREAD = threading.main_thread().ident
_SIGNALS = sorted(_signal.valid_signals())


class _Shield:
    """`with shield:` puts off Python's signal handlers until the outermost block ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._seen: list[Any] = []  # The handler of each signal, at the last look.
        self._handlers: dict[int, Any] = {}  # Those that are Python's.
        self._pending: dict[int, FrameType | None] = {}
        self._stand_in = self._note

    def _note(self, signum: int, frame: FrameType | None) -> None:
        if self._depth:
            self._pending[signum] = frame
        else:  # It came while the handlers were being swapped.
            self._handlers[signum](signum, frame)

    def __enter__(self) -> None:
        if threading.get_ident() == _MAIN_THREAD:
            if not self._depth:
                self._swap_in()
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == _MAIN_THREAD:
            self._depth -= 1
            if not self._depth:
                self._swap_out()

    def _swap_in(self) -> None:
        seen = list(map(_signal.getsignal, _SIGNALS))
        if seen != self._seen:
            self._handlers = {
                signum: self._handlers[signum] if handler is self._stand_in else handler
                for signum, handler in compress(zip(_SIGNALS, seen), map(callable, seen))
            }
            self._seen = seen
        for signum in self._handlers:
            _signal.signal(signum, self._stand_in)

    def _swap_out(self) -> None:
        for signum, handler in self._handlers.items():
            if _signal.getsignal(signum) is self._stand_in:
                _signal.signal(signum, handler)
        if self._pending:
            self._run_pending()

    def _run_pending(self) -> None:
        signum, frame = self._pending.popitem()
        try:
            if callable(handler := _signal.getsignal(signum)):
                handler(signum, frame)
        finally:
            if self._pending:
                self._run_pending()

    def deliver(self) -> None:
        """Let held signals through, at a point where that is safe."""
        if self._pending and threading.get_ident() == _MAIN_THREAD:
            depth = self._depth
            try:
                self._depth = 0
                self._swap_out()
            finally:
                try:
                    self._swap_in()
                finally:
                    self._depth = depth


class _RuntimeLock:
    """A reentrant lock, under which the collector does not run."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        if getattr(self, "_paused", False):
            gc.enable()
        self._lock, self._depth, self._paused = threading.RLock(), 0, False

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if gc.isenabled():
            self._paused = True
            gc.disable()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        resumes = self._paused and not self._depth
        if resumes:
            self._paused = False
            gc.enable()
        self._lock.release()


@contextmanager
def handlers_outside() -> Iterator[None]:
    """Signal handlers run with the context variables from before this block, such as a trace's."""
    context = contextvars.copy_context()
    signals = _SIGNALS if threading.get_ident() == _MAIN_THREAD and not shield._depth else []
    handlers = {signum: x for signum in signals if callable(x := _signal.getsignal(signum))}

    def outside(signum: int, frame: FrameType | None) -> None:
        context.copy().run(handlers[signum], signum, frame)

    try:
        for signum in handlers:
            _signal.signal(signum, outside)
        yield
    finally:
        for signum, handler in handlers.items():
            if _signal.getsignal(signum) is outside:
                _signal.signal(signum, handler)


def is_collecting() -> bool:
    """Whether the collector is at work. It finalises the objects of a cycle in any order."""
    return next(reversed(_phases)) == "start"


shield = _Shield()
runtime_lock = _RuntimeLock()  # It guards the queue, the connections and the shared heap.
linux.after_fork(runtime_lock.renew)

# The callback is not Python code, which would swallow a Ctrl-C that landed in it.
_phases = collections.OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_phases.move_to_end)  # type: ignore[arg-type]
