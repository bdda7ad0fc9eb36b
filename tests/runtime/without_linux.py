"""Make this process look as macOS or Windows does to the library, by taking names away."""

import builtins
import ctypes
import mmap
import os
import select
import signal
import socket
import sys
import types

NOT_ON_MACOS = {
    os: "sched_getaffinity sched_setaffinity memfd_create eventfd pidfd_open posix_fadvise "
    "posix_fallocate fdatasync",
    select: "epoll EPOLLIN EPOLLOUT",
    socket: "TCP_KEEPIDLE",
    mmap: "MADV_REMOVE",
}
NOT_ON_WINDOWS = {
    os: "fork register_at_fork sched_yield getuid geteuid pread pwrite killpg setpgid sysconf",
    select: "poll POLLIN",
    signal: "SIGKILL SIGIO SIGALRM pthread_sigmask alarm",
    socket: "AF_UNIX",
    mmap: "MADV_DONTNEED MAP_PRIVATE MAP_SHARED",
}


def _refuse(owner, name, is_refused, error):
    real = getattr(owner, name)

    def guarded(first, *args, **kwargs):
        if is_refused(first):
            raise error(f"{name}({first!r}) does not work on this system")
        return real(first, *args, **kwargs)

    setattr(owner, name, guarded)


def _is_in_proc(path):
    return str(path).startswith(("/proc", "/sys"))


def pretend(system):
    # Other libraries choose their ways as they are imported, and need the real system for that.
    for name in ["numpy.random", "fsspec.implementations.local", "tqdm", "multiprocess.connection"]:
        __import__(name)
    for name in ["multiprocess.resource_tracker", "concurrent.futures.thread", "asyncio", "uuid"]:
        __import__(name)
    for missing in [NOT_ON_MACOS, NOT_ON_WINDOWS][: 1 + (system == "windows")]:
        for module, names in missing.items():
            for name in names.split():
                vars(module).pop(name, None)
    ctypes.CDLL = ctypes.PyDLL = lambda *args, **kwargs: types.SimpleNamespace()
    _refuse(builtins, "open", _is_in_proc, FileNotFoundError)
    _refuse(os, "readlink", _is_in_proc, FileNotFoundError)
    if system == "windows":
        sys.modules["fcntl"] = sys.modules["resource"] = None
        _refuse(os, "open", os.path.isdir, PermissionError)
        for name in ("read", "write"):
            _refuse(os, name, lambda fd: os.fstat(fd).st_mode >> 12 == 0o14, OSError)  # a socket
