"""numba with `parallel=True`, on the programs whose source it compiles."""

import functools

import numba
import numpy as np
from numba.extending import register_jitable

from benchmarks import programs
from benchmarks.case import Case

_jit = functools.partial(numba.njit, parallel=True)
_heated = register_jitable(inline="always")(programs._heated)


def _jacobi(_, u):
    u = u.copy()
    for _step in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def _heat(_, u):
    u = u.copy()
    for _step in range(10):
        u[1:-1, 1:-1, 1:-1] = _heated(u)
    return u


def program(name: str, mode: str) -> Case:
    source = {"jacobi": _jacobi, "heat": _heat}.get(name, programs.PROGRAMS[name].run)
    inner, inputs = _jit(inline="always")(source), programs.inputs(name)
    names = ", ".join(f"x{i}" for i in range(len(inputs)))
    step = _jit(eval(f"lambda {names}: inner(np, {names})", {"inner": inner, "np": np}))

    def run(calls: int):
        for _ in range(calls):
            result = None
            result = step(*inputs)
        return result

    return Case(run, lambda result, _: programs.as_list(result))
