"""Times rows in interleaved rounds, and prints the table."""

import contextlib
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import trial
from benchmarks.report import Line, figure, judged, print_failures, print_line
from benchmarks.rows import Row
from benchmarks.team import Failure, Team

ROUND_SECONDS = 0.06
PAUSE_SECONDS, MOST_PAUSES = 0.01, 30
# A slow peer that no ratio depends on leaves a row early, so that a whole run stays short.
BYSTANDER_SECONDS = 2


@dataclass
class Measurement:
    calls: int = 0
    rounds: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds) / self.calls

    def over(self, other: "Measurement") -> float:
        """The median of the rounds' ratios. A core's speed drifts, but little within a round."""
        ratios = [mine / theirs for mine, theirs in zip(self.rounds, other.rounds)]
        return statistics.median(ratios) * other.calls / self.calls

    def __str__(self) -> str:
        return "FAILED" if self.failure else figure(self.seconds * 1e6)


def wait_for_quiet() -> None:
    """Thread pools spin after their last call, OpenBLAS's for longer than a round."""
    for _ in range(MOST_PAUSES):
        time.sleep(PAUSE_SECONDS)
        running, _ = Path("/proc/loadavg").read_text().split()[3].split("/")
        if running == "1":
            return


def time_round(team: Team, calls: int) -> float:
    wait_for_quiet()
    return float(max(team.call(trial.time_calls, calls)))


def warm_up(team: Team, row: Row) -> int:
    """Loads the row and checks its result. Returns the number of calls that fill a round."""
    team.call(trial.load, team.implementation, row)
    calls = row.calls or 1
    time_round(team, calls)
    if row.calls is None:
        while (seconds := time_round(team, calls)) < ROUND_SECONDS / 4:
            calls *= 4
        calls = max(2, round(calls * ROUND_SECONDS / seconds))
        time_round(team, calls)
    team.call(trial.check)
    return calls


def measure(row: Row, teams: list[Team], rounds: int) -> dict[str, Measurement]:
    measurements = {team.implementation: Measurement() for team in teams}
    for turn in range(1 + rounds):
        # The order rotates, so that nobody always runs in the same peer's wake.
        for i in range(len(teams)):
            team = teams[(turn + i) % len(teams)]
            found = measurements[team.implementation]
            had_enough = team.implementation in row.beside and sum(found.rounds) > BYSTANDER_SECONDS
            if found.failure or had_enough:
                continue
            try:
                if turn == 0:
                    found.calls = warm_up(team, row)
                else:
                    found.rounds.append(time_round(team, found.calls))
            except Failure as failure:
                found.failure = str(failure)
    return measurements


def comparison(
    against: tuple[str, ...], bound: float | None, measurements: dict[str, Measurement]
) -> Line:
    """The cells for the fastest of `against`, our time over its, the bound and the verdict."""
    needed = [measurements.get(name) for name in ("ours", *against)]
    if any(found is None or found.failure for found in needed):
        return ()
    ratio, fastest = max((measurements["ours"].over(measurements[name]), name) for name in against)
    return fastest, *judged(ratio, bound)


def report(
    rows: list[Row], implementations: list[str], rounds: int, chart: Path | None = None
) -> bool:
    """Prints each row as it finishes. Returns whether everything ran and was right."""
    names = [name for name in implementations if any(name in r.implementations for r in rows)]
    failures, ratios = {}, {}
    print_line("microseconds per call", *names, "over", "ratio", "at most")
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(Team(name)) for name in names]
        for row in rows:
            playing = [team for team in teams if team.implementation in row.implementations]
            measurements = measure(row, playing, rounds)
            times = [str(measurements.get(name, "-")) for name in names]
            print_line(row.name, *times, *comparison(row.against, row.bound, measurements))
            if row.goal and (cells := comparison(row.goal.over, row.goal.bound, measurements)):
                print_line("  and its goal", *[""] * len(names), *cells)
            for name, found in measurements.items():
                if found.failure:
                    failures[f"{row.name}, {name}"] = found.failure
                elif not (ours := measurements.get("ours", found)).failure:
                    ratios[row.name, name] = ours.over(found)
    if chart:
        from benchmarks.chart import draw  # It alone needs Matplotlib.

        draw(ratios, chart)
    print_failures(failures)
    return not failures
