"""A workload as one implementation runs it."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    # Makes that many calls, and returns the last result once it is ready on the devices.
    run: Callable[[int], Any]
    # The arrays that one device holds of that result.
    read: Callable[[Any, int], Sequence[Any]]
    # Called off the clock, before and after each round: a barrier, for example.
    settle: Callable[[], object] = lambda: None
    # In place of the row's answer, for a case that does other work.
    answer: Callable[..., Sequence[Any]] | None = None


def cold_start_case(script: str) -> Case:
    """Runs `script` in a new interpreter, with the round's number as its argument. The clock stops
    at its answer, not at its exit."""
    rounds = itertools.count()
    started: list[subprocess.Popen[bytes]] = []

    def run(calls: int) -> bytes:
        command = [sys.executable, "-u", "-c", script, str(next(rounds))]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        started.append(process)
        assert process.stdout is not None
        return process.stdout.readline()

    def settle() -> None:
        while started:
            process = started.pop()
            process.communicate()
            if process.returncode:
                raise RuntimeError(f"the new interpreter exited with code {process.returncode}")

    return Case(run, lambda line, _: [float(line)], settle)
