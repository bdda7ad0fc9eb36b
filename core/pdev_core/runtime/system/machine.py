"""What this process may really use of the machine."""

import os

from pdev_core.base.arguments import integer
from pdev_core.runtime.system import linux


def usable_cores() -> int:
    return max(1, int(min(linux.allowed_cores(), linux.cpu_quota())))


def check_allocation(nbytes: int, what: str, memory: int | None = None) -> None:
    """Refuse now what the kernel would grant, and later kill a process for.

    `memory` is that of the machine in question, if it is not this one.
    """
    if nbytes > (memory := memory or linux.total_memory()):
        raise MemoryError(
            f"{what} needs {nbytes / 2**30:,.1f} GiB, and the machine has "
            f"{memory / 2**30:,.1f} GiB. Use a smaller shape or dtype."
        )


def check_threads(threads: int | None) -> None:
    if threads is not None and integer("threads", threads) < 1:
        raise ValueError(f"threads must be at least 1, or None, not {threads}")


def working_directory() -> str | None:
    """The working directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
