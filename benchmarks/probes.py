"""The measurements of `memory` that are made from inside our own process."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import psutil

import parallel_device as pdev
from benchmarks import workloads
from benchmarks.implementations.with_ours import all_reduce, device, eager_mlp, tiny_op
from benchmarks.rows import SMALL_MLP
from benchmarks.workloads import DEVICES

MB = 10**6


def everyone() -> list[psutil.Process]:
    return [psutil.Process(), *map(psutil.Process, device.pids)]


def total_memory() -> int:
    """PSS divides a shared page among those who map it, so the total counts it once."""
    device.synchronize()
    return sum(process.memory_full_info().pss for process in everyone())


def use_and_rest() -> None:
    tiny_op().run(100)
    all_reduce(4).run(100)
    time.sleep(0.5)


def idle_memory() -> float:
    use_and_rest()
    command = [sys.executable, "-c", "import numpy; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        assert bare.stdout is not None
        bare.stdout.readline()
        baseline = psutil.Process(bare.pid).memory_info().rss
        bare.communicate(b"\n")
    return float(max(psutil.Process(pid).memory_info().rss for pid in device.pids) - baseline) / MB


def idle_cpu(seconds: float = 4) -> float:
    def used() -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in everyone()]

    use_and_rest()
    before = used()
    time.sleep(seconds)
    return 100 * max(end - start for start, end in zip(before, used())) / seconds


def copies(call: str, size: int = 2**27) -> float:
    """The memory that a large result takes on this machine, over its size."""
    use_and_rest()
    values = [workloads.summand(i, size) for i in range(DEVICES)]
    packed = device.pack(values)
    # A mapped page counts only once it is touched, so every device reads input and result in full.
    device.run(np.sum, packed)
    before = total_memory()
    result = device.replicate(values[0]) if call == "replicate" else getattr(pdev, call)(packed)
    device.run(np.sum, result)
    return (total_memory() - before) / (size * DEVICES if call == "all_gather" else size)


def growth(small: Callable[[], object], large: Callable[[], object]) -> float:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    ratios = [seconds(large) / seconds(small) for _ in range(6)]
    return statistics.median(ratios[1:])


def growth_in_ops() -> float:
    run = tiny_op().run
    return growth(lambda: run(20_000), lambda: run(200_000))


def growth_in_steps() -> float:
    run = eager_mlp(**SMALL_MLP).run
    return growth(lambda: run(200), lambda: run(2_000))


def growth_in_bytes() -> float:
    def there_and_back(size: int) -> Callable[[], object]:
        values = [workloads.summand(i, size) for i in range(DEVICES)]
        return lambda: np.asarray(pdev.all_reduce(device.pack(values)))

    # Both are too large for the caches and for malloc's heap, which would favour the smaller.
    return growth(there_and_back(36 * MB), there_and_back(360 * MB))


def training_growth() -> float:
    run = eager_mlp(**SMALL_MLP).run
    run(1_000)
    before = total_memory()
    run(99_000)
    return (total_memory() - before) / MB
