"""Saving and loading 1 GB beside `np.savez` and `np.load`, and the caller's memory meanwhile.

Files go in the temporary directory (TMPDIR), and are read back from the page cache.
"""

import os
import re
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import print_failures, print_line, verdict
from benchmarks.team import Failure, Team
from benchmarks.workloads import DEVICES

ROWS, COLUMNS = 250_000, 1000  # of float32
MOST_MB = 50


@dataclass(frozen=True)
class Case:
    name: str
    arrays: int = 1
    axis: int | None = 0  # None for replicated
    load_on: int = DEVICES
    relayed: bool = False  # as if the devices could not reach the path
    bound: float | None = 1.0


CASES = [
    Case("sharded"),
    Case("replicated", axis=None),
    Case("layers", arrays=250, axis=None),
    Case("resharded", axis=1, load_on=DEVICES + 1, bound=None),
    Case("relayed", load_on=DEVICES + 1, relayed=True, bound=None),
]


def _whole(index: int, rows: int) -> Any:
    return np.arange(index, index + rows, dtype="f4")[:, None] + np.arange(COLUMNS, dtype="f4") / 4


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _measured(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the MB by which this process's memory peaked."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _resident("VmRSS"), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, (_resident("VmHWM") - before) / 1e6


def _register_relayed() -> None:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    class Relayed(LocalFileSystem):  # local to this function, so workers cannot have it
        protocol = "relayed"

    fsspec.register_implementation("relayed", Relayed, clobber=True)


def measure(case: Case, rounds: int) -> dict[str, tuple[float, float, float]]:
    """For `save` and `load`: our median seconds, NumPy's, and our most MB."""
    import parallel_device as pdev

    _register_relayed()
    folder = Path(os.environ["BENCH_SCRATCH"])
    path = f"relayed://{folder}/ours" if case.relayed else f"{folder}/ours"
    device, target = pdev.ParallelDevice(DEVICES), pdev.ParallelDevice(case.load_on)
    arrays = [_whole(i, ROWS // case.arrays) for i in range(case.arrays)]
    tree = device.replicate(arrays) if case.axis is None else device.shard(arrays, case.axis)
    reshard = None if target == device else case.axis
    pdev.save(path, device.device_ids)  # so that imports are not timed
    target.run(lambda: pdev.load and None)

    def numpy_save() -> None:
        with open(folder / "numpy.npz", "wb") as file:
            np.savez(file, *arrays)
            file.flush()
            os.fsync(file.fileno())

    def numpy_load() -> list[Any]:
        with np.load(folder / "numpy.npz") as archive:
            return list(archive.values())

    work = {
        "save": {"ours": lambda: pdev.save(path, tree), "numpy": numpy_save},
        "load": {"ours": lambda: pdev.load(path, target, reshard), "numpy": numpy_load},
    }
    seconds, megabytes = defaultdict(list), defaultdict(float)
    for turn in range(rounds):
        shutil.rmtree(folder / "ours")
        (folder / "numpy.npz").unlink(missing_ok=True)
        for verb, calls in work.items():
            for who in sorted(calls, reverse=turn % 2 == 1):
                result, took, grown = _measured(calls[who])
                seconds[verb, who].append(took)
                megabytes[verb, who] = max(megabytes[verb, who], grown)
                del result
                target.synchronize()  # by which the devices have freed it
    for loaded, array in zip(work["load"]["ours"](), arrays, strict=True):
        if not np.array_equal(target.gather(loaded, case.axis or 0), array):
            raise ValueError("what was loaded is not what was saved")
    median = {key: statistics.median(values) for key, values in seconds.items()}
    return {v: (median[v, "ours"], median[v, "numpy"], megabytes[v, "ours"]) for v in work}


def report(cases: list[Case], rounds: int) -> bool:
    """Prints each case as it finishes. Returns whether all ran and were right."""
    failures = {}
    print_line("seconds for 1 GB", "ours", "numpy", "ratio", "at most", "", "caller MB", "at most")
    for case in cases:
        try:
            with Team("ours") as team:
                (found,) = team.call("benchmarks.checkpoints:measure", case, rounds)
        except Failure as failure:
            failures[case.name] = str(failure)
            continue
        for verb, (ours, numpy, grown) in found.items():
            ratio, bound = ours / numpy, "-" if case.bound is None else f"{case.bound:g}"
            speed = f"{ours:.2f}", f"{numpy:.2f}", f"{ratio:.2f}", bound, verdict(ratio, case.bound)
            memory = f"{grown:.1f}", str(MOST_MB), verdict(grown, MOST_MB)
            print_line(f"{verb}-{case.name}", *speed, *memory)
    print_failures(failures)
    return not failures
