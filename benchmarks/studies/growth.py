"""How time and memory grow with the devices, the bytes, the ops, the live tensors and the steps."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil

import parallel_device as pdev
from benchmarks import timing, workloads
from benchmarks.case import Case
from benchmarks.implementations.with_ours import device, eager_mlp, traced_mlp
from benchmarks.report import Line, figure, judged
from benchmarks.rows import ROWS_BY_NAME, SMALL_MLP
from benchmarks.studies import Study, jobs, simulations
from benchmarks.studies.processes import everyone, resident, shared_segments, total_memory
from benchmarks.team import Failure, Team
from benchmarks.trial import compare

SLACK = 1.2  # ten times the job may take twelve times the time
ROUNDS = 3


# More devices on the same cores

COUNTS = (1, 2, 4, 8, 16)


def _on_devices(count: int) -> dict[str, float]:
    def microseconds(name: str, rounds: int = ROUNDS, **changes: Any) -> float:
        (found,) = timing.measure(replace(ROWS_BY_NAME[name], **changes), [team], rounds).values()
        if found.failure:
            raise Failure(found.failure)
        return found.seconds * 1e6

    with Team("ours", count) as team:
        figures = {"cold-start, ms": microseconds("cold-start", rounds=1) / 1000}
        for name in ("tiny-op", "all-reduce-4B", "traced-small-mlp"):
            figures[f"{name}, us"] = microseconds(name)
        memory = total_memory(team.processes())
        figures["all-reduce-8MiB, us"] = microseconds("all-reduce-1MiB", arguments={"size": 2**23})
    return figures | {"memory, MB": memory}


def more_devices() -> list[Line]:
    """Each device has the same work, so 16 of them are eight times the job that 2 are."""
    columns = {count: _on_devices(count) for count in COUNTS}
    return [
        (
            name,
            *[figure(column[name]) for column in columns.values()],
            *judged(columns[16][name] / columns[2][name], 8 * SLACK),
        )
        for name in columns[1]
    ]


# Ten times the job


def tenfold(name: str, job: jobs.Job, size: int, rounds: int) -> list[Line]:
    seconds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    @contextlib.contextmanager
    def clock(size: int, phase: str) -> Iterator[None]:
        device.synchronize()
        start = time.perf_counter()
        yield
        device.synchronize()
        seconds[phase][size].append(time.perf_counter() - start)

    job(lambda _: contextlib.nullcontext(), size)  # imports, and the caches of shapes
    for each in [size, 10 * size, size] * rounds:
        job(partial(clock, each), each)
    lines = []
    for phase, by_size in seconds.items():
        small, large = (1000 * statistics.median(times) for times in by_size.values())
        cells = f"{size:,}", figure(small), figure(large), *judged(large / small, 10 * SLACK)
        lines.append((f"{name}: {phase}", *cells))
    return lines


def _tenfold_study(name: str, job: jobs.Job, size: int, rounds: int = ROUNDS) -> Study:
    heading = "milliseconds", "n", "for n", "for 10 n", "ratio", "at most"
    return Study(name, heading, partial(tenfold, name, job, size, rounds))


# A long training loop

# By the first, workers have loaded the compiler, which they do once.
SAMPLED_STEPS = (10_000, 15_000, 25_000, 50_000, 75_000, 100_000)
# What is sampled, and how far it may rise. One small object left by each step would be 3 MB.
GAUGES: dict[str, tuple[Callable[[psutil.Process], float], float]] = {
    "MB": (resident, 1),
    "descriptors": (psutil.Process.num_fds, 0),
    "segments": (shared_segments, 0),
}


def training_loop(kind: str, workload: Callable[..., Case]) -> list[Line]:
    run, samples, pace = workload(**SMALL_MLP).run, defaultdict(list), []
    for done, steps in zip((0, *SAMPLED_STEPS), SAMPLED_STEPS):
        start = time.perf_counter()
        run(steps - done)
        pace.append(figure(1e6 * (time.perf_counter() - start) / (steps - done)))
        for unit, (gauge, _) in GAUGES.items():
            for name, process in zip(["caller", *device.components], everyone()):
                samples[name, unit].append(gauge(process))
    return [(f"{kind}: us a step", *pace)] + [
        (f"{name}: {unit}", *map(figure, row), *judged(max(row) - row[0], GAUGES[unit][1]))
        for (name, unit), row in samples.items()
    ]


def _loop_study(kind: str, workload: Callable[..., Case]) -> Study:
    heading = "small MLP, at step", *[f"{steps:,}" for steps in SAMPLED_STEPS], "rise", "at most"
    return Study(f"loop-{kind}", heading, partial(training_loop, kind, workload))


# The size below which one process is faster


def _formula(x: Any) -> Any:
    return np.tanh(x) * x + 1


def _race(elements: int, rounds: int = 7) -> list[float]:
    """Microseconds for the formula in one process, on the devices, and there when traced."""
    array = workloads.summand(0, 4 * elements)
    x = device.shard(array)
    entrants = [(_formula, array), (_formula, x), (pdev.function(_formula), x)]
    for function, _ in entrants[1:]:
        compare(device.gather(function(x)), _formula(array), "the result")
    calls = max(10, min(1000, 2**24 // elements))

    def microseconds(function: Callable[[Any], Any], argument: Any) -> float:
        time.sleep(timing.PAUSE_SECONDS)
        start = time.perf_counter()
        for _ in range(calls):
            function(argument)
        if argument is x:
            device.synchronize()
        return 1e6 * (time.perf_counter() - start) / calls

    laps = [[microseconds(*entrant) for entrant in entrants] for _ in range(rounds)]
    return list(map(statistics.median, zip(*laps)))


def crossover() -> list[Line]:
    times = {2**power: _race(2**power) for power in range(10, 23)}
    lines: list[Line] = [(f"{size:,} elements", *map(figure, row)) for size, row in times.items()]
    lost = [[size for size, row in times.items() if row[i] >= row[0]] for i in (1, 2)]
    return [*lines, ("NumPy last wins at", "", *[f"{max(x):,}" if x else "none" for x in lost])]


STUDIES = [
    Study("devices", ("devices", *map(str, COUNTS), "16 over 2", "at most"), more_devices),
    _tenfold_study("mebibytes", jobs.large_tensor, 64, rounds=5),
    _tenfold_study("global-rows", jobs.global_rows, 2_000),
    _tenfold_study("global-steps", jobs.global_steps, 500),
    _tenfold_study("ops-eager", jobs.eager_ops, 10_000),
    _tenfold_study("ops-taped", jobs.taped_ops, 10_000, rounds=2),
    _tenfold_study("ops-traced", jobs.traced_ops, 1_000),
    _tenfold_study("traced-gradient", jobs.traced_gradient, 1_000, rounds=2),
    _tenfold_study("steps", jobs.training_steps, 200),
    _tenfold_study("live-results", jobs.live_results, 10_000),
    _tenfold_study("live-uploads", jobs.live_uploads, 2_000),
    Study("crossover", ("tanh(x) * x + 1, us", "NumPy", "eager", "traced"), crossover),
    Study("simulations", ("over NumPy, by side", *map(str, simulations.SIDES)), simulations.ratios),
    _loop_study("traced", traced_mlp),
    _loop_study("eager", eager_mlp),
]
