"""POSIX semaphores in shared memory.

They order memory on every processor, cost no system call unless one has to sleep, and cannot be
left locked by a killed process. Those that take one return 0 once they have it.
"""

import ctypes
import time
from typing import Any

from pdev_core.runtime.system import linux

Semaphore = ctypes.c_void_p  # the address of its 32 bytes

post, try_wait, _init = map(linux.c_function, ("sem_post", "sem_trywait", "sem_init"))
_timed_wait = linux.c_function("sem_timedwait", holds_gil=False)


def initialise(semaphore: Semaphore) -> None:
    _init(semaphore, 1, 0)


def wait_for(semaphore: Semaphore, seconds: float) -> int:
    deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return int(_timed_wait(semaphore, deadline))


_own = ctypes.create_string_buffer(32)
if linux.PRESENT:
    _init(_own, 1, 0)


def fence(post: Any = post, take: Any = try_wait, own: Any = _own) -> None:
    """Earlier reads and writes are done before any later one. It is a release, then an acquire.

    Finalisers call it at exit, when the module's names may be gone, so it keeps its own.
    """
    post(own)
    take(own)
