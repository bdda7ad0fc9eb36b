"""POSIX semaphores in shared memory.

They order memory on every processor, cost no system call unless one has to sleep, and cannot be
left locked by a killed process. Those that take one return 0 once they have it.
"""

import ctypes
import time

Semaphore = ctypes.c_void_p  # the address of its 32 bytes

_libc, _libc_holding_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
post = _libc_holding_gil.sem_post
try_wait = _libc_holding_gil.sem_trywait


def initialise(semaphore: Semaphore) -> None:
    _libc.sem_init(semaphore, 1, 0)


def wait_for(semaphore: Semaphore, seconds: float) -> int:
    deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return int(_libc.sem_timedwait(semaphore, deadline))


_own = ctypes.create_string_buffer(32)
_OWN = Semaphore(ctypes.addressof(_own))
initialise(_OWN)


def fence() -> None:
    """Earlier reads and writes are done before any later one. It is a release, then an acquire."""
    post(_OWN)
    try_wait(_OWN)
