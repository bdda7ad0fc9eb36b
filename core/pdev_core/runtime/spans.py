"""Spans of time, as the caller and each worker record them while someone is watching."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pdev_core.base.sites import Site

# What a span was spent on.
OP = "op"
COLLECTIVE = "collective"
WAIT = "wait"
TRANSFER = "transfer"
PYTHON = "python"  # a user's function
TRACE = "trace"
SETUP = "setup"  # what a worker does once: joining a group, or building a plan

MOST_SPANS = 100_000  # of one process. Later ones count in the totals only.

Activity = tuple[str, str, Site]  # a kind, a name and the user's line
Span = tuple[Activity, float, float, int]  # with its start, its end and its thread's number


class Record(NamedTuple):
    """`totals` has each activity's calls, seconds and bytes. Seconds leave out nested spans."""

    totals: dict[Activity, list[float]]
    spans: list[Span]


class _Open(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Activity, float]] = []
        self.nested = [0.0]  # for the thread and each open span, the seconds of those inside it


class Recorder:
    def __init__(self, keeps: bool, echo_as: str | None) -> None:
        """With `echo_as`, it prints each span as it ends, after that prefix."""
        self.keeps, self.echo_as = keeps, echo_as
        self._record = Record({}, [])
        self._open = _Open()
        self._lock = threading.Lock()

    @property
    def current(self) -> Activity | None:
        return self._open.stack[-1][0] if self._open.stack else None

    def begin(self, activity: Activity) -> None:
        self._open.nested.append(0.0)
        self._open.stack.append((activity, time.monotonic()))

    def end(self, calls: int = 1, nbytes: int = 0) -> None:
        end, opened = time.monotonic(), self._open
        (activity, start), nested = opened.stack.pop(), opened.nested.pop()
        if self.keeps:
            with self._lock:
                total = self._record.totals.setdefault(activity, [0, 0.0, 0])
                total[0] += calls
                total[1] += end - start - nested
                total[2] += nbytes
                if len(self._record.spans) < MOST_SPANS:
                    self._record.spans.append((activity, start, end, threading.get_ident()))
        if self.echo_as is not None and calls:
            kind, name, (filename, line, *_) = activity
            place = f" at {filename}:{line}" if line else ""
            size = f", {nbytes:,} bytes" * bool(nbytes)
            text = f"{(end - start) * 1e3:9.3f} ms {'  ' * len(opened.stack)}{kind} {name}"
            print(f"{self.echo_as}{text}{size}{place}", file=sys.stderr)
        opened.nested[-1] += end - start

    @contextmanager
    def span(self, kind: str, name: str, site: Site, nbytes: int = 0) -> Iterator[None]:
        self.begin((kind, name, site))
        try:
            yield
        finally:
            self.end(1, nbytes)

    def take(self) -> Record:
        with self._lock:
            record, self._record = self._record, Record({}, [])
        return record
