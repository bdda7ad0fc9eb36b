"""One row in one implementation's process. The harness calls `load`, `time_calls` and `check`."""

import importlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.case import Case
from benchmarks.rows import Row
from benchmarks.workloads import DEVICES

# Relative to an array's largest element. Orders of summation differ, and steps add their rounding.
TOLERANCE = 2e-4
# These get a core each, as from `mpiexec -bind-to core`. Linux may else leave two on one.
BOUND, CORES = {"mpi4py", "numpy", "limit"}, sorted(os.sched_getaffinity(0))


@dataclass
class _Trial:
    row: Row
    case: Case
    devices: Sequence[int]  # those whose results this process can read
    calls: int = 0
    result: Any = None


_loaded: list[_Trial] = []


def load(implementation: str, row: Row) -> None:
    _loaded.clear()  # free the last row's arrays before making the next
    module = importlib.import_module(f"benchmarks.implementations.with_{implementation}")
    devices = [module.RANK] if hasattr(module, "RANK") else range(DEVICES)
    if implementation in BOUND:
        os.sched_setaffinity(0, {CORES[module.RANK % len(CORES)]})
    _loaded.append(_Trial(row, getattr(module, row.workload)(**row.arguments), devices))


def time_calls(calls: int) -> float:
    (trial,) = _loaded
    trial.result = None
    trial.case.settle()
    start = time.perf_counter()
    trial.result = trial.case.run(calls)
    seconds = time.perf_counter() - start
    trial.case.settle()
    trial.calls += calls
    return seconds


def check() -> None:
    (trial,) = _loaded
    answer = trial.case.answer or trial.row.answer
    for device in trial.devices:
        expected = answer(device, trial.calls, **trial.row.arguments)
        for pair in zip(trial.case.read(trial.result, device), expected, strict=True):
            compare(*pair, f"device {device}")


def compare(got: ArrayLike, expected: ArrayLike, what: str) -> None:
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape:
        raise ValueError(f"{what} has shape {got.shape}, not {expected.shape}")
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE:
        raise ValueError(f"{what} differs from serial NumPy by {error:.2g}")
