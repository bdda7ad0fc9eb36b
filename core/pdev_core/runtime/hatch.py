"""A hatch passes one small message each way between the caller and a worker, in shared memory.

That takes no system call, and so a third less time than their socket. But it wakes nobody, and
keeps no order with the socket. So the caller uses it only just after a reply, when the worker is
still spinning and has read all that was sent; and the worker looks in it before it runs anything
that came by the socket.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
from typing import Any

from multiprocess.connection import Connection

from pdev_core.runtime.system import semaphores
from pdev_core.runtime.system.semaphores import Semaphore, post, try_wait

PATIENCE = 100  # looks, which last about as long as the other side's turn
_TRAY, _SEMAPHORE = 4096, 64  # bytes for each direction, and of those before the message


class Hatch:
    def __init__(self, fd: int, is_callers: bool) -> None:
        memory = memoryview(mmap.mmap(fd, 0))
        trays = memory[:_TRAY], memory[_TRAY:]
        outgoing, incoming = trays if is_callers else trays[::-1]
        self._put, self._outgoing = _semaphore_in(outgoing), outgoing[_SEMAPHORE:]
        self._got, self._incoming = _semaphore_in(incoming), incoming[_SEMAPHORE:]

    @classmethod
    def create(cls) -> tuple[Hatch, Any]:
        """The caller's side, and its file as a connection, which a new process can be given."""
        file = Connection(os.memfd_create("pdev-hatch"))
        os.ftruncate(file.fileno(), 2 * _TRAY)
        hatch = cls(file.fileno(), True)
        semaphores.initialise(hatch._put)
        semaphores.initialise(hatch._got)
        return hatch, file

    def put(self, pickled: bytes) -> bool:
        """Returns whether it fits. The other side must have taken the last one."""
        if len(pickled) > _TRAY - _SEMAPHORE:
            return False
        self._outgoing[: len(pickled)] = pickled
        post(self._put)
        return True

    def take(self, looks: int = 1) -> Any:
        """The message, or None."""
        got = self._got
        for _ in range(looks):
            if not try_wait(got):
                return pickle.loads(self._incoming)
        return None


def _semaphore_in(tray: memoryview) -> Semaphore:
    return Semaphore(ctypes.addressof(ctypes.c_char.from_buffer(tray)))
