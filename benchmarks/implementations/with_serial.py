"""Plain NumPy in one process, whose BLAS uses every core."""

from typing import Any

from benchmarks import applications
from benchmarks.case import Case


def application(name: str) -> Case:
    program, inputs = applications.load(name)

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = program(applications.SERIAL, *inputs)
        return result

    return Case(run, lambda result, _: [result])
