"""Plain NumPy in one process, whose BLAS uses every core."""

from typing import Any

import numpy as np

from benchmarks import applications, programs
from benchmarks.case import Case


def application(name: str) -> Case:
    program, inputs = applications.load(name)

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = program(applications.SERIAL, *inputs)
        return result

    return Case(run, lambda result, _: [result])


def program(name: str, mode: str) -> Case:
    inputs, step = programs.inputs(name), programs.PROGRAMS[name].run

    def run(calls: int):
        for _ in range(calls):
            result = step(np, *inputs)
        return result

    return Case(run, lambda result, _: programs.as_list(result))
