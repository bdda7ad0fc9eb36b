"""What is particular to Linux, and what a caller on another system uses in its place.

Workers need Linux. The host device, checkpoints and the caller of a cluster do not, so what they
run reaches the system only through this module, and no module may need Linux to be imported.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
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


# Limits


def _read(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


def _cgroup_folders(controller: str, root: str, membership: str) -> Iterator[str]:
    """This process's cgroup and its ancestors, any of which may set a limit (v1 and v2)."""
    with suppress(OSError), open(membership) as file:
        for entry in file.read().splitlines():
            _, controllers, path = entry.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                steps = path.rstrip("/").split("/")
                for depth in range(1, len(steps) + 1):
                    yield os.path.join(root, controllers, *steps[:depth])


def cpu_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    quotas = [math.inf]
    for folder in _cgroup_folders("cpu", root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = [int(word) for name in files for word in _read(f"{folder}/{name}")]
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if PRESENT else os.cpu_count() or 1


def memory_figure(name: str, file: str = "/proc/meminfo") -> int:
    words = _read(file)
    return int(words[words.index(f"{name}:") + 1]) * 1024


def memory_limit(
    root: str = "/sys/fs/cgroup",
    membership: str = "/proc/self/cgroup",
    memory: float = math.inf,
    swap: float = 0,
) -> float:
    """How much of this memory and swap, together, the cgroups allow."""

    def limit(*names: str) -> float:
        limits = [math.inf]
        for folder in _cgroup_folders("memory", root, membership):
            for name in names:
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int(_read(f"{folder}/memory.{name}")[0]))
        return min(limits)

    apart = min(memory, limit("max", "limit_in_bytes")) + min(swap, limit("swap.max"))
    return min(apart, limit("memsw.limit_in_bytes"))


@functools.cache
def total_memory() -> int:
    if not PRESENT:  # Only Linux grants more memory than there is, and so needs a check.
        return sys.maxsize
    return int(memory_limit(memory=memory_figure("MemTotal"), swap=memory_figure("SwapTotal")))


def parents_directory() -> str:
    """A path to the parent's working directory, which works even once that has been deleted."""
    return f"/proc/{os.getppid()}/cwd"


def allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_address_space_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


# Processes


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id")[0]


def pid_space() -> str:
    """A name that two processes share if a pid means the same process to both."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}" if PRESENT else ""


def network_space() -> str:
    """A name that two processes share if they have the same loopback interface."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/net')}"


def _process_status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat, from the third."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return [b"Z"]


def process_state(pid: int) -> str:
    """The kernel's letter for a process: T if it is stopped, Z if it has ended."""
    return _process_status(pid)[0].decode()


def is_alive(pid: int) -> bool:
    return process_state(pid) not in "ZX"


def running_on(pid: int) -> int | None:
    """The core that a process runs on or queues for, unless it is asleep."""
    status = _process_status(pid)
    return int(status[36]) if status[0] == b"R" else None


def resident_bytes(pid: int) -> tuple[int, int]:
    """A process's memory, now and at its peak."""
    status = f"/proc/{pid}/status"
    return memory_figure("VmRSS", status), memory_figure("VmHWM", status)


# Files and sockets


def anonymous_file() -> int:
    """A descriptor of a file in memory. conda's Pythons are built without `os.memfd_create`."""
    close_on_exec = 1
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"parallel-device", close_on_exec)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def descriptor_path(pid: int, fd: int) -> str:
    """The path by which to open a file that another process has open."""
    return f"/proc/{pid}/fd/{fd}"


def shared_mappings() -> Iterator[tuple[range, str, int]]:
    """The addresses, present path and offset of each file that this process maps as shared."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, *rest = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
            if permissions.endswith("s"):
                start, stop = (int(bound, 16) for bound in span.split("-"))
                yield range(start, stop), rest[-1], int(offset, 16)


def file_mapped_at(address: int) -> tuple[str, int] | None:
    """The present path of the file that writes to this address reach, and the offset in it."""
    if not PRESENT:
        return "", 0
    for addresses, path, offset in shared_mappings():
        if address in addresses:
            return path, offset + address - addresses.start
    return None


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
