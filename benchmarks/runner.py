"""The program of an implementation's process: it calls what the harness asks for."""

import importlib
import pkgutil
import sys
import time
import traceback
from multiprocessing.connection import Client
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.rows import Row
from benchmarks.workloads import DEVICES

# Relative to an array's largest element. Orders of summation differ, and steps add their rounding.
TOLERANCE = 2e-4


class Trial:
    """One row in one implementation."""

    def __init__(self, implementation: str, row: Row) -> None:
        module = importlib.import_module(f"benchmarks.implementations.with_{implementation}")
        self.devices = [module.RANK] if hasattr(module, "RANK") else range(DEVICES)
        self.case: Case = getattr(module, row.workload)(**row.arguments)
        self.row = row
        self.calls = 0
        self.result: Any = None

    def time(self, calls: int) -> float:
        self.result = None
        self.case.settle()
        start = time.perf_counter()
        self.result = self.case.run(calls)
        seconds = time.perf_counter() - start
        self.case.settle()
        self.calls += calls
        return seconds

    def check(self) -> None:
        for device in self.devices:
            answer = self.row.answer(device, self.calls, **self.row.arguments)
            for got, expected in zip(self.case.read(self.result, device), answer, strict=True):
                got = np.asarray(got)
                if got.shape != expected.shape:
                    raise ValueError(f"device {device} has shape {got.shape}, not {expected.shape}")
                error = np.abs(got - expected).max() / np.abs(expected).max()
                if not error <= TOLERANCE:
                    raise ValueError(f"device {device} differs from serial NumPy by {error:.2g}")


def serve(address: str) -> None:
    # Between requests this blocks on a socket, so an idle implementation uses no CPU.
    with Client(address) as harness:
        subject: Any = None
        while True:
            try:
                name, arguments = harness.recv()
            except EOFError:
                return
            try:
                if name == "load":
                    subject = None  # free the last row's arrays before making the next
                    subject = Trial(*arguments)
                    reply = None
                elif ":" in name:
                    reply = pkgutil.resolve_name(name)(*arguments)
                else:
                    reply = getattr(subject, name)(*arguments)
                harness.send((True, reply))
            except Exception:
                harness.send((False, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
