"""What this process may really use of the machine."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from pdev_core.base.arguments import integer
from pdev_core.runtime.system import linux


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


def usable_cores() -> int:
    return max(1, int(min(linux.allowed_cores(), cpu_quota())))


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
    if not linux.PRESENT:  # The guard is against Linux's way of granting more than there is.
        return sys.maxsize
    return int(memory_limit(memory=memory_figure("MemTotal"), swap=memory_figure("SwapTotal")))


def check_allocation(nbytes: int, what: str, memory: int | None = None) -> None:
    """Refuse now what the kernel would grant, and later kill a process for.

    `memory` is that of the machine in question, if it is not this one.
    """
    if nbytes > (memory := memory or total_memory()):
        raise MemoryError(
            f"{what} needs {nbytes / 2**30:,.1f} GiB, and the machine has "
            f"{memory / 2**30:,.1f} GiB. Use a smaller shape or dtype."
        )


def check_threads(threads: int | None) -> None:
    if threads is not None and integer("threads", threads) < 1:
        raise ValueError(f"threads must be at least 1, or None, not {threads}")


def working_directory() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id")[0]


def pid_space() -> str:
    """Equal in processes to which a pid means the same process."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}" if linux.PRESENT else ""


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


def running_on(pid: int) -> int | None:
    """The core that a process runs on or queues for, unless it is asleep."""
    status = _process_status(pid)
    return int(status[36]) if status[0] == b"R" else None


def resident_bytes(pid: int) -> tuple[int, int]:
    """A process's memory, now and at its peak."""
    status = f"/proc/{pid}/status"
    return memory_figure("VmRSS", status), memory_figure("VmHWM", status)


def is_alive(pid: int) -> bool:
    return process_state(pid) not in "ZX"


def anonymous_file() -> int:
    """A descriptor of a file in memory. conda's Pythons are built without `os.memfd_create`."""
    close_on_exec = 1
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"parallel-device", close_on_exec)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def file_mapped_at(address: int) -> tuple[str, int] | None:
    """The present path of the file that writes to this address reach, and the offset in it."""
    if not linux.PRESENT:
        return "", 0
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, *rest = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
            start, stop = (int(bound, 16) for bound in span.split("-"))
            if start <= address < stop and permissions.endswith("s"):
                return rest[-1], int(offset, 16) + address - start
    return None
