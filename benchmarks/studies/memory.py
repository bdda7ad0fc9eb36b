"""What idle workers hold and use, how often a large result is stored, and a tape's peak."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

import parallel_device as pdev
from benchmarks import trial, workloads
from benchmarks.implementations.with_ours import all_reduce, device, tiny_op
from benchmarks.report import Line, judged
from benchmarks.rows import ROWS_BY_NAME
from benchmarks.studies import Study
from benchmarks.studies.processes import MB, everyone, peak_resident, resident, total_memory
from benchmarks.team import Team
from benchmarks.workloads import DEVICES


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
        baseline = resident(psutil.Process(bare.pid))
        bare.communicate(b"\n")
    return max(map(resident, everyone()[1:])) - baseline


def idle_cpu(seconds: float = 4) -> float:
    def used() -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in processes]

    processes = everyone()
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
    before = total_memory(everyone())
    result = device.replicate(values[0]) if call == "replicate" else getattr(pdev, call)(packed)
    device.run(np.sum, result)
    grown = (total_memory(everyone()) - before) * MB
    return grown / (size * DEVICES if call == "all_gather" else size)


def large_mlp_peak(implementation: str) -> float:
    """How far the large MLP, with its parameters and data, raises a device's resident memory."""
    with Team(implementation) as team:
        # The small one comes first, so that imports and start-up are not counted.
        team.call(trial.load, implementation, ROWS_BY_NAME["eager-small-mlp"])
        team.call(trial.time_calls, 5)
        # Devices are the leaves of the process tree, below a controller or a launcher.
        before = {p: resident(p) for p in team.processes() if not p.children()}
        team.call(trial.load, implementation, ROWS_BY_NAME["eager-large-mlp"])
        team.call(trial.time_calls, 20)
        peak = max(peak_resident(process) - start for process, start in before.items())
        team.call(trial.check)
    return peak


def tape_peak() -> float:
    return large_mlp_peak("ours") / large_mlp_peak("mpi4py")


def _lines(name: str, measure: Callable[[], float], bound: float, unit: str) -> list[Line]:
    return [(name, *judged(measure(), bound), f"  {unit}")]


def _study(name: str, measure: Callable[[], float], bound: float, unit: str) -> Study:
    return Study(name, ("", "measured", "at most"), partial(_lines, name, measure, bound, unit))


STUDIES = [
    _study("idle-memory", idle_memory, 15, "MB in a worker over a bare `import numpy`"),
    _study("idle-cpu", idle_cpu, 1, "% of a core, in the busiest process"),
    *(
        # One copy, and a quarter of one for slots and other fixed costs.
        _study(f"stored-{call.replace('_', '-')}", partial(copies, call), 1.25, "copies, by PSS")
        for call in ("replicate", "all_reduce", "all_gather", "broadcast")
    ),
    _study("tape-peak", tape_peak, 1.5, "x the large MLP's peak by hand in mpi4py"),
]
