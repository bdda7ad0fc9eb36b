"""Plain NumPy, in a process for each device: they compete for memory as our workers do."""

import os
from typing import Any

from benchmarks import workloads
from benchmarks.case import Case

RANK = int(os.environ["BENCH_RANK"])


def heavy_op(name: str) -> Case:
    shape, op = workloads.HEAVY_OPS[name]
    x, y = workloads.operands(RANK, shape)

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = op(x, y)
        return result

    return Case(run, lambda result, _: [result])
