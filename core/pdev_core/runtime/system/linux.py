"""What is particular to Linux, and what a caller on another system uses in its place.

Workers need Linux. The host device, checkpoints and the caller of a cluster do not, so what they
run reaches the system only through this module, and no module may need Linux to be imported.
"""

from __future__ import annotations

import ctypes
import functools
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any

from pdev_core.base.errors import Error

PRESENT = sys.platform == "linux" and hasattr(select, "epoll") and hasattr(os, "sched_getaffinity")
HAS_FILE_LOCKS = True  # A system that has them can also open a folder as a file.
try:
    import fcntl
    import resource
except ImportError:
    HAS_FILE_LOCKS = False

READABLE, WRITABLE = 1, 4  # They are epoll's numbers.
yield_core: Callable[[], None] = os.sched_yield if PRESENT else functools.partial(time.sleep, 0)


def require(*_: object) -> None:
    if not PRESENT:
        raise Error(
            "workers run only on Linux. On this system, use the host device, or attach to a "
            "server on Linux with pdev.connect(file), or run your program in WSL or a container."
        )


def c_function(name: str, holds_gil: bool = True) -> Any:
    library = ctypes.PyDLL if holds_gil else ctypes.CDLL
    return getattr(library(None), name) if PRESENT else require


def after_fork(in_child: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if PRESENT else os.cpu_count() or 1


def allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_address_space_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def signal_on_input(fd: int, receiver: int, signum: int) -> None:
    """Have the kernel signal `receiver` when the pipe has data, or its other end closes."""
    fcntl.fcntl(fd, fcntl.F_SETOWN, receiver)
    fcntl.fcntl(fd, fcntl.F_SETSIG, signum)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def flock(file: Any, *flags: str) -> None:
    """The flags are named as in `fcntl`, without `LOCK_`."""
    if not HAS_FILE_LOCKS:
        raise OSError("this system has no file locks")
    fcntl.flock(file, sum(getattr(fcntl, f"LOCK_{flag}") for flag in flags))


def start_writing_back(file: Any, count: int) -> None:
    """Send the last bytes that were written to the disk, which leaves little for the sync."""
    if PRESENT and count:
        os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)


class _Selector:
    """As much of epoll as a caller's few sockets need."""

    def __init__(self) -> None:
        self._wanted: dict[int, int] = {}
        self.register = self.modify = self._wanted.__setitem__
        self.unregister, self.close = self._wanted.pop, self._wanted.clear

    def poll(self, seconds: float, most: int = 0) -> list[tuple[int, int]]:
        wanted = self._wanted.copy()
        writers = [fd for fd, events in wanted.items() if events & WRITABLE]
        try:
            readable, writable, _ = select.select(wanted, writers, [], seconds)
        except OSError:  # Another thread has closed one, or there are none, which Windows refuses.
            time.sleep(seconds)
            return []
        return [(fd, WRITABLE if fd in writable else READABLE) for fd in {*readable, *writable}]


def poller() -> select.epoll | _Selector:
    return select.epoll() if PRESENT else _Selector()
