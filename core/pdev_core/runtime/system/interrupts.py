"""Hold Ctrl-C back while the caller is between two states.

KeyboardInterrupt can be raised between any two bytecodes, such as after a message has left and
before it is marked as sent. Blocking the signal does not help, since another thread may take it,
and a handler that stays installed does not either, since Jupyter sets its own for each cell.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds of enum lookups
import threading
from types import FrameType
from typing import Any

_MAIN_THREAD = threading.main_thread().ident


class _Shield:
    """`with shield:` puts off SIGINT's handler until the outermost block ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._handler: Any = None
        self._pending = False

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self._pending = True

    def __enter__(self) -> None:
        if threading.get_ident() == _MAIN_THREAD:
            if not self._depth:
                self._pending = False
                self._handler = _signal.getsignal(_signal.SIGINT)
                if callable(self._handler):
                    _signal.signal(_signal.SIGINT, self._note)
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == _MAIN_THREAD:
            self._depth -= 1
            if not self._depth and callable(self._handler):
                _signal.signal(_signal.SIGINT, self._handler)
                if self._pending:
                    self.deliver()

    def deliver(self) -> None:
        """Let a held Ctrl-C through, at a point where that is safe."""
        if self._pending and threading.get_ident() == _MAIN_THREAD:
            self._pending = False
            self._handler(_signal.SIGINT, None)


shield = _Shield()
