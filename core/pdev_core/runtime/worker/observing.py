"""What a worker tells of itself: its counts, its memory, and while a profile is open its time.

To time commands, the worker's loop hands each batch to `Observer`, which wraps what it needs for
as long as it lives. So nothing on an op's path asks whether a profile is open.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import numpy as np

from pdev_core.base.sites import NO_SITE, Site, user_site
from pdev_core.model.link import Link, Timed
from pdev_core.runtime import spans
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import (
    FREE,
    NO_GROUP,
    PLAN,
    REQUEST,
    Command,
    Message,
    Packed,
    decoded,
    plain_code,
)
from pdev_core.runtime.spans import Recorder
from pdev_core.runtime.system import linux
from pdev_core.runtime.worker import here
from pdev_core.runtime.worker.member import Member

_WAITING = "for peers"


class _PlanTracer:
    """Times the ops of one call of a plan, by the lines of its source."""

    def __init__(self, recorder: Recorder, steps: list[Any]) -> None:
        self._recorder, self._steps = recorder, steps
        self._step: Any = None
        self._exchanged = 0  # when the step began

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        step = None if event == "return" else self._steps[frame.f_lineno - 1]
        step = None if step and step.kind == "fused" else step  # That one times its own ops.
        if step and step.kind == "calls" and not step.function.is_native:
            step = None
        if step is not self._step:
            if self._step is not None:
                sends = self._step.kind == "collective"
                self._recorder.end(1, sends * (counts.bytes_exchanged - self._exchanged))
            if step is not None:
                kind = spans.COLLECTIVE if step.kind == "collective" else spans.OP
                self._recorder.begin((kind, step.name, step.site))
            self._step, self._exchanged = step, counts.bytes_exchanged
        return self


class Observer:
    def __init__(self) -> None:
        self.recorder = Recorder(False, None)
        self._wrapped: dict[Link, list[Timed]] = {}

    def execute(self, member: Member, commands: Sequence[Packed]) -> None:
        for command in map(Command._make, commands):
            if command.code == FREE or command.route == NO_GROUP:
                member.execute([command])
                continue
            if member.link is not None and member.link not in self._wrapped:
                self._wrap_link(member.link)
            code = decoded(command.code)
            kind, name, is_call = code.activity, code.name, code.is_call
            if kind == spans.OP and command.site == NO_SITE:  # It is the runtime's own.
                kind, name = spans.SETUP, name.lstrip("_")
            elif kind == spans.OP:
                is_call = code.role != REQUEST
            tracer, exchanged = sys.gettrace(), counts.bytes_exchanged
            if code.role == PLAN:
                sys.settrace(self._on_call)
            self.recorder.begin((kind, name, command.site))
            member.execute([command])
            sent = counts.bytes_exchanged - exchanged if kind == spans.COLLECTIVE else 0
            self.recorder.end(is_call, sent)
            if code.role == PLAN:
                sys.settrace(tracer)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename == "<plan>" and frame.f_code.co_name != "<module>":
            return _PlanTracer(self.recorder, frame.f_globals["steps"])
        return None

    def _wrap_link(self, link: Link) -> None:
        self._wrapped[link] = link.timed()
        for owner, method, name_of in self._wrapped[link]:
            wrapper = functools.partial(self._collective, name_of) if name_of else self._wait
            setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))

    def _wait(self, method: Callable[..., Any], *args: Any) -> Any:
        current = self.recorder.current
        if current is None or current[0] == spans.WAIT:
            return method(*args)
        with self.recorder.span(spans.WAIT, f"{current[1]} {_WAITING}", current[2]):
            return method(*args)

    def _collective(
        self, name_of: Callable[..., str], method: Callable[..., Any], *args: Any
    ) -> Any:
        """Inside a user's function, where no command says what is called."""
        current = self.recorder.current
        if current is None or current[0] != spans.PYTHON:
            return method(*args)
        exchanged = counts.bytes_exchanged
        self.recorder.begin((spans.COLLECTIVE, name_of(*args), user_site()))
        try:
            return method(*args)
        finally:
            self.recorder.end(1, counts.bytes_exchanged - exchanged)

    def close(self) -> None:
        for timed in self._wrapped.values():
            for owner, method, _ in timed:
                delattr(owner, method)


observer: Observer | None = None
_most_live = 0


def observe(keep: bool, echo: bool) -> None:
    """From the next batch on, keep a record of each command, or print it, or neither."""
    global observer
    if keep or echo:
        observer = observer or Observer()
        observer.recorder.keeps, observer.recorder.echo_as = keep, "" if echo else None
    elif observer is not None:
        observer.close()
        observer = None


def timed(name: str, site: Site) -> AbstractContextManager[None]:
    return nullcontext() if observer is None else observer.recorder.span(spans.OP, name, site)


def fused(ops: Sequence[tuple[str, Site]]) -> AbstractContextManager[None]:
    """Ops that run as machine code are timed as one, at the line of the last."""
    if observer is None:
        return nullcontext()
    return timed(f"fused({', '.join(dict.fromkeys(name for name, _ in ops))})", ops[-1][1])


def hand_in(send: Callable[[Message], None]) -> None:
    amounts, record = counts.take(), observer and observer.recorder.take()
    if amounts or (record and record.totals):
        send(("observed", amounts, record))


def report(*settings: bool) -> float:
    """Hand in what has been counted and recorded, take any new settings, and tell the time."""
    hand_in(here.current_member().send)
    if settings:
        observe(*settings)
    return time.monotonic()


def _live_bytes() -> int:
    """Of the arrays that tensors hold. A view keeps its whole base, which counts once."""
    held = [value for one in here.members.values() for value in one.values.values()]
    if here.plugin:
        return here.plugin.live_bytes(held)
    buffers = {}
    for array in held:
        if type(array) is np.ndarray:
            while isinstance(array.base, np.ndarray):
                array = array.base
            buffers[id(array)] = array.nbytes
    return sum(buffers.values())


def memory() -> tuple[int, int, int]:
    """The bytes that tensors hold, that the process has resident, and the most of either so far."""
    global _most_live
    report()
    live = _live_bytes()
    _most_live = max(_most_live, live)
    resident, peak = linux.resident_bytes(os.getpid())
    return live, resident, max(peak, _most_live)


def forget_caller() -> None:
    observe(False, False)
    counts.take()


REPORT = plain_code("report", REQUEST, report)
MEMORY = plain_code("report", REQUEST, memory)
