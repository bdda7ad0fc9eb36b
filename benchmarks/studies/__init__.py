"""Measurements of parallel-device that are not a race with a peer. Each module lists `STUDIES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.report import Line, print_failures, print_line
from benchmarks.team import Failure, Team


@dataclass(frozen=True)
class Study:
    name: str
    heading: Line
    # Gives the study's lines. It runs in a new process, with nothing left to reuse.
    measure: Callable[[], list[Line]]


def report(studies: Sequence[Study]) -> bool:
    """Prints each study as it finishes. Returns whether all ran and were right."""
    failures, heading = {}, None
    for study in studies:
        if study.heading != heading:
            heading = study.heading
            print()
            print_line(*heading)
        try:
            with Team("ours") as team:
                (lines,) = team.call(study.measure)
        except Failure as failure:
            failures[study.name] = str(failure)
            lines = [(study.name, "FAILED")]
        for line in lines:
            print_line(*line)
    print_failures(failures)
    return not failures
