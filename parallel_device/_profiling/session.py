"""Opening and closing a profile."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import Self

from parallel_device._profiling import chrome, report, timeline
from parallel_device._profiling.recorded import Recorded
from pdev_core.base.errors import Error
from pdev_core.model.names import HOST_NAME
from pdev_core.runtime.caller import watchers, watching
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here
from pdev_core.runtime.worker.observing import REPORT

_PATIENCE_AFTER_ERROR = 1.0  # seconds


def _collect(timeout: float | None) -> None:
    """Let the devices finish their queues, and bring every open profile up to date."""
    try:
        watching.ask_workers(watching.living_workers(), REPORT, timeout)
    finally:
        if watchers.recorder is not None:
            record = watchers.recorder.take()
            for recorded in watchers.profiles:
                recorded.take_record(HOST_NAME, record)


class Profile:
    """Where the time of a `with` block went. Print it, display it in a notebook, or `save` it."""

    def __init__(self) -> None:
        self._recorded = Recorded()

    def __enter__(self) -> Self:
        if here.is_busy():
            raise Error("open a profile in the caller, around device.run, and not inside it")
        if self._recorded in watchers.profiles:
            raise Error("this profile is open already. Call pdev.profile() for another.")
        watching.wait_for_all(watching.shortest_timeout())
        _collect(watching.shortest_timeout())
        with shield:
            workers = (*watching.living_workers(), *pool.local_workers)
            self._recorded = Recorded(worker.name for worker in workers)
            watchers.profiles.append(self._recorded)
            self._recorded.start = time.monotonic()
            watching.apply_settings()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        recorded = self._recorded
        try:
            if error_type is None:
                self._finish(watching.shortest_timeout())
            else:
                with suppress(TimeoutError):  # the error at hand says more
                    self._finish(_PATIENCE_AFTER_ERROR)
        finally:
            with shield:
                recorded.end = recorded.end or time.monotonic()
                watchers.profiles.remove(recorded)
                watching.apply_settings()
                recorded.finish()

    def _finish(self, timeout: float | None) -> None:
        recorded = self._recorded
        watching.wait_for_all(timeout)
        recorded.end = time.monotonic()
        _collect(timeout)
        for worker, offset in watching.clock_offsets(watching.living_workers(), timeout).items():
            if worker.name in recorded.lanes:
                recorded.lanes[worker.name].offset = offset

    def _why_empty(self) -> str | None:
        if not self._recorded.start:
            return "this profile has not run: use it as `with pdev.profile() as p:`"
        if self._recorded in watchers.profiles:
            return "this profile is still open: read it after its `with` block"
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens."""
        if reason := self._why_empty():
            raise Error(reason)
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(json.dumps(chrome.trace_of(self._recorded)))

    def __repr__(self) -> str:
        reason = self._why_empty()
        return f"<{reason}>" if reason else report.as_text(self._recorded)

    def _repr_html_(self) -> str | None:
        return None if self._why_empty() else timeline.as_html(self._recorded)


def profile() -> Profile:
    """`with pdev.profile() as p:` records each device's ops, collectives, waits and transfers.

    The block starts when earlier work has finished, and ends when its own has.
    """
    return Profile()
