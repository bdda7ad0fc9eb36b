"""The report on memory and growth. Each check gets new processes, with nothing left to reuse."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.report import print_failures, print_line, verdict
from benchmarks.rows import ROWS
from benchmarks.team import Failure, Team


@dataclass(frozen=True)
class Check:
    name: str
    measure: Callable[[], float]
    bound: float
    unit: str


def probe(function: str, *arguments: object) -> Callable[[], float]:
    """A measurement that a function of `probes` makes from inside our process."""

    def measure() -> float:
        with Team("ours") as team:
            return float(team.call(f"benchmarks.probes:{function}", *arguments)[0])

    return measure


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def large_mlp_peak(implementation: str) -> int:
    """How far the large MLP, with its parameters and data, raises a device's resident memory."""
    rows = {row.name: row for row in ROWS}
    with Team(implementation) as team:
        # The small one comes first, so that imports and start-up are not counted.
        team.call("load", implementation, rows["eager-small-mlp"])
        team.call("time", 5)
        # Devices are the leaves of the process tree, below a controller or a launcher.
        before = {p: p.memory_info().rss for p in team.processes() if not p.children()}
        team.call("load", implementation, rows["eager-large-mlp"])
        team.call("time", 20)
        peak = max(peak_bytes(process) - resident for process, resident in before.items())
        team.call("check")
    return int(peak)


def tape_peak_ratio() -> float:
    return large_mlp_peak("ours") / large_mlp_peak("mpi4py")


CHECKS = [
    Check("idle-memory", probe("idle_memory"), 15, "MB in a worker over a bare `import numpy`"),
    Check("idle-cpu", probe("idle_cpu"), 1, "% of a core, in the busiest process"),
    *(
        # One copy, and a quarter of one for slots and other fixed costs.
        Check(f"stored-{call.replace('_', '-')}", probe("copies", call), 1.25, "copies, by PSS")
        for call in ("replicate", "all_reduce", "all_gather", "broadcast")
    ),
    *(
        Check(f"growth-{what}", probe(f"growth_in_{what}"), 12, f"x the time for 10 x the {what}")
        for what in ("ops", "steps", "bytes")
    ),
    # This allows for the allocator's noise, but not for one small object left by each step.
    Check("training-loop", probe("training_growth"), 3, "MB from step 1,000 to 100,000"),
    Check("tape-peak", tape_peak_ratio, 1.5, "x the large MLP's peak by hand in mpi4py"),
]


def report(checks: list[Check]) -> bool:
    """Prints each check as it finishes. Returns whether all of them ran."""
    failures = {}
    print_line("", "measured", "at most")
    for check in checks:
        try:
            value = check.measure()
            shown, outcome = f"{value:.2f}", verdict(value, check.bound)
        except Failure as failure:
            failures[check.name] = str(failure)
            shown, outcome = "FAILED", ""
        print_line(check.name, shown, f"{check.bound:g}", outcome, f"  {check.unit}")
    print_failures(failures)
    return not failures
