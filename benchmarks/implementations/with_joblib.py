"""joblib, with a pool of processes that stays warm between calls."""

from joblib import Parallel, delayed

from benchmarks.case import Case
from benchmarks.workloads import DEVICES

# Entered once and kept: that is how joblib reuses its workers at the least cost.
parallel = Parallel(n_jobs=DEVICES).__enter__()


def empty_run() -> Case:
    def nothing() -> None:
        pass

    def run(calls: int) -> None:
        for _ in range(calls):
            parallel(delayed(nothing)() for _ in range(DEVICES))

    return Case(run, lambda *_: [])
