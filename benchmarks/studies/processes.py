"""What Linux says that processes hold. Memory is in MB."""

import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from benchmarks.implementations.with_ours import device

MB = 10**6


def everyone() -> list[psutil.Process]:
    """The caller and its workers, once those have done all that is queued."""
    device.synchronize()
    return [psutil.Process(), *map(psutil.Process, device.pids)]


def resident(process: psutil.Process) -> float:
    return float(process.memory_info().rss) / MB


def peak_resident(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / MB


def total_memory(processes: Iterable[psutil.Process]) -> float:
    """PSS divides a shared page among those who map it, so the total counts it once."""
    return float(sum(process.memory_full_info().pss for process in processes)) / MB


def shared_segments(process: psutil.Process) -> int:
    mappings = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return sum(mapping.split()[1].endswith("s") for mapping in mappings)
