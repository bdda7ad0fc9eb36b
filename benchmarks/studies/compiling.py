"""First calls with nothing cached, and the memory that fused programs and long loops take."""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import parallel_device as pdev
from benchmarks import programs, transforms, trial
from benchmarks.implementations.with_ours import device
from benchmarks.report import Line, figure, judged
from benchmarks.rows import ROWS_BY_NAME
from benchmarks.studies import Study
from benchmarks.studies.processes import MB, everyone, peak_resident, resident
from benchmarks.team import Team


def _first_call(implementation: str, row: str) -> float:
    with tempfile.TemporaryDirectory() as cache, Team(implementation) as team:
        os.environ["XDG_CACHE_HOME"] = cache
        team.call(trial.load, implementation, ROWS_BY_NAME[row])
        return 1000 * team.call(trial.time_calls, 1)[0]


def first_call(name: str) -> list[Line]:
    who = [("ours", f"traced-{name}"), ("ours", f"eager-{name}"), ("jax", f"traced-{name}")]
    rounds = [[_first_call(*one) for one in who] for _ in range(3)]
    traced, eager, jax = map(statistics.median, zip(*rounds))
    return [(name, *map(figure, (traced, eager, jax)), *judged(max(traced, eager) / jax, 0.7))]


def peak(name: str, mode: str) -> list[Line]:
    """It is taken once the code is compiled, since the compiler's own memory is paid only once."""
    results = sum(x.nbytes for x in programs.answer(0, 0, name)) / MB
    given = sum(x.nbytes for x in programs.inputs(name)) / MB
    with Team("ours") as team:
        team.call(trial.load, "ours", ROWS_BY_NAME[f"{mode}-{name}"])
        team.call(trial.time_calls, 10)
        team.call(trial.time_calls, 1)
        time.sleep(3)  # Idle workers give back freed memory, which would hide a call's own.
        workers = [process for process in team.processes() if not process.children()]
        for process in workers:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This resets the peak.
        before = sum(map(resident, workers))  # The last results are in it, and are dropped first.
        for _ in range(3):
            team.call(trial.time_calls, 1)
        grown = sum(map(peak_resident, workers)) - before
    return [(f"{mode}-{name}", *judged(grown, round(max(64, (given + results) / 10))))]


def long_scan() -> list[Line]:
    """A first call, less a later one. The memory is counted in carries, on all devices."""

    def extra_seconds(steps: int) -> float:
        gradient = pdev.function(partial(transforms.stencil, library, steps=steps))
        times = []
        for _ in range(2):
            start = time.perf_counter()
            gradient(*inputs)[0].numpy()
            times.append(time.perf_counter() - start)
        return times[0] - times[1]

    library = transforms.Library(np, partial(pdev.scan, checkpoint=100), pdev.grad, None)
    tiny, large = ([x[:n, :n] for x in transforms.inputs("scan-stencil")] for n in (8, 512))
    inputs = device.distribute(tiny)
    extra_seconds(200)
    ratio = statistics.median(extra_seconds(10_000) / extra_seconds(100) for _ in range(5))
    inputs = device.distribute(large)
    extra_seconds(2)
    before = sum(map(resident, everyone()[1:]))
    extra_seconds(10_000)
    carries = (sum(map(peak_resident, everyone()[1:])) - before) * MB / large[0].nbytes
    return [
        ("first call, 10,000 over 100", *judged(ratio, 1.5)),
        ("carries held", *judged(carries, 250)),
    ]


_FIRST = ("first call, ms", "traced", "eager", "jax", "ratio", "at most")
STUDIES = [
    Study("long-scan", ("scan", "measured", "at most"), long_scan),
    *(Study(f"first-{x}", _FIRST, partial(first_call, x)) for x in programs.FUSIBLE),
    *(
        Study(
            f"peak-{mode}-{x}", ("over inputs and results", "MB", "at most"), partial(peak, x, mode)
        )
        for mode in ("traced", "eager")
        for x in programs.FUSIBLE
    ),
]
