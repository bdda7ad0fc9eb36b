"""The command line."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import platform
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from benchmarks import studies, timing
from benchmarks.rows import ROWS, Row
from benchmarks.workloads import DEVICES

PEERS = ["jax", "mpi4py", "tensorflow", "torch", "pytorch", "joblib", "dask", "numba"]
IMPLEMENTATIONS = ["ours", "hand", *PEERS, "numpy", "serial", "limit"]
OPTIONAL = {"tensorflow": "tensorflow", "torch": "torch", "pytorch": "torch"}  # With their modules.
SUITES = ["memory", "compiling", "models", "growth", "checkpoints"]

Named = TypeVar("Named", Row, studies.Study)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times parallel-device beside its peers, on one device for each core "
        f"(or BENCH_DEVICES). If the first name is one of {', '.join(SUITES)}, runs those "
        "studies instead. "
        "Exits with 1 if anything fails or gives a wrong answer.",
    )
    parser.add_argument(
        "names", nargs="*", help="rows or studies, by prefix or glob (default: all)"
    )
    parser.add_argument(
        "--only",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"implementations, of {', '.join(IMPLEMENTATIONS)} (default: all that are installed)",
    )
    parser.add_argument("--rounds", type=int, default=9, help="a row's timed rounds (default: 9)")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="also draw the eager rows' ratios, as a picture"
    )
    parser.add_argument("--list", action="store_true", help="print the names, and time nothing")
    return parser


def select(entries: list[Named], patterns: list[str]) -> list[Named]:
    def matches(entry: Named, pattern: str) -> bool:
        return fnmatch(entry.name.lower(), f"{pattern.lower()}*")

    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            sys.exit(
                f"nothing matches {pattern!r}; choose from {' '.join(e.name for e in entries)}"
            )
    return [entry for entry in entries if any(matches(entry, p) for p in patterns or [""])]


def studies_of(suite: str) -> list[studies.Study]:
    return list(importlib.import_module(f"benchmarks.studies.{suite}").STUDIES)


def print_setting(implementations: list[str]) -> None:
    versions = [f"Python {platform.python_version()}"]
    distributions = importlib.metadata.packages_distributions()
    for package in dict.fromkeys(["numpy", *implementations]):
        if package in distributions:
            versions.append(f"{package} {importlib.metadata.version(distributions[package][0])}")
    print(f"{DEVICES} devices on {platform.machine()}; {', '.join(versions)}")


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(options.only or ()) - set(IMPLEMENTATIONS):
        parser.error(f"unknown implementations {sorted(unknown)}; choose from {IMPLEMENTATIONS}")
    if options.list:
        print(*(row.name for row in ROWS), sep="\n")
        print(*(f"{suite} {one.name}" for suite in SUITES for one in studies_of(suite)), sep="\n")
        return 0

    if options.names and options.names[0] in SUITES:
        chosen = select(studies_of(options.names[0]), options.names[1:])
        print_setting([])
        return 0 if studies.report(chosen) else 1

    rows = select(ROWS, options.names)
    absent = [name for name, module in OPTIONAL.items() if not importlib.util.find_spec(module)]
    wanted = options.only or set(IMPLEMENTATIONS) - set(absent)
    implementations = [name for name in IMPLEMENTATIONS if name in wanted]
    print_setting(implementations)
    if absent and not options.only:
        print(f"Not installed, so not timed: {', '.join(absent)}")
    return 0 if timing.report(rows, implementations, options.rounds, options.chart) else 1


if __name__ == "__main__":
    sys.exit(main())
