"""Saving and loading 1 GB beside `np.savez` and `np.load`, and the caller's memory meanwhile.

Files go in the temporary directory (TMPDIR), and are read back from the page cache.
"""

import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import psutil
from fsspec.implementations.local import LocalFileSystem

import parallel_device as pdev
from benchmarks.report import Line, figure, judged
from benchmarks.studies import Study
from benchmarks.studies.processes import peak_resident, resident
from benchmarks.workloads import DEVICES

ROWS, COLUMNS = 250_000, 1000  # of float32
MOST_MB = 50
ROUNDS = 5


@dataclass(frozen=True)
class Layout:
    name: str
    arrays: int = 1
    axis: int | None = 0  # None for replicated
    load_on: int = DEVICES
    relayed: bool = False  # as if the devices could not reach the path
    bound: float | None = 1.0


LAYOUTS = [
    Layout("sharded"),
    Layout("replicated", axis=None),
    Layout("layers", arrays=250, axis=None),
    Layout("resharded", axis=1, load_on=DEVICES + 1, bound=None),
    Layout("relayed", load_on=DEVICES + 1, relayed=True, bound=None),
]


def _whole(index: int, rows: int) -> Any:
    return np.arange(index, index + rows, dtype="f4")[:, None] + np.arange(COLUMNS, dtype="f4") / 4


def _measured(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the MB by which this process's memory peaked."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident(psutil.Process()), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, peak_resident(psutil.Process()) - before


def _register_relayed() -> None:
    class Relayed(LocalFileSystem):  # local to this function, so workers cannot have it
        protocol = "relayed"

    fsspec.register_implementation("relayed", Relayed, clobber=True)


def measure(layout: Layout) -> list[Line]:
    _register_relayed()
    folder = Path(os.environ["BENCH_SCRATCH"])
    path = f"relayed://{folder}/ours" if layout.relayed else f"{folder}/ours"
    device, target = pdev.ParallelDevice(DEVICES), pdev.ParallelDevice(layout.load_on)
    arrays = [_whole(i, ROWS // layout.arrays) for i in range(layout.arrays)]
    tree = device.replicate(arrays) if layout.axis is None else device.shard(arrays, layout.axis)
    reshard = None if target == device else layout.axis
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
    for turn in range(ROUNDS):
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
        if not np.array_equal(target.gather(loaded, layout.axis or 0), array):
            raise ValueError("what was loaded is not what was saved")
    lines = []
    for verb in work:
        ours, numpy = (statistics.median(seconds[verb, who]) for who in ("ours", "numpy"))
        speed = figure(ours), figure(numpy), *judged(ours / numpy, layout.bound)
        lines.append((f"{verb}-{layout.name}", *speed, *judged(megabytes[verb, "ours"], MOST_MB)))
    return lines


HEADING = "seconds for 1 GB", "ours", "numpy", "ratio", "at most", "", "caller MB", "at most"
STUDIES = [Study(layout.name, HEADING, partial(measure, layout)) for layout in LAYOUTS]
