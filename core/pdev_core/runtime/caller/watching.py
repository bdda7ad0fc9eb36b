"""Turning observation on and off in the caller and its workers, and collecting what they saw."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from pdev_core.base.sites import user_site
from pdev_core.model.groups import Group, Worker
from pdev_core.model.names import HOST_NAME
from pdev_core.runtime import spans
from pdev_core.runtime.caller import watchers
from pdev_core.runtime.caller.connections import Replies
from pdev_core.runtime.caller.controller import PING, controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import decoded
from pdev_core.runtime.spans import Recorder
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import observing

READS = ("read", "repr", "shape", "unpack")  # the requests by which the caller gets a value
QUEUE_FULL = "queue full"
_CLOCK_ROUNDS = 8

_echo = False
_is_own_wait = ContextVar("is_own_wait", default=False)  # which is no part of the user's program


def living_workers() -> list[Worker]:
    """Those that have been given any work."""
    with controller.lock:
        groups = [] if pool.forked else list(controller.groups.values())
    return list(dict.fromkeys(w for group in groups for w in group.workers if w.fate is None))


def shortest_timeout() -> float | None:
    timeouts = [group.options.timeout for group in [*controller.groups.values()]]
    return min(filter(None, timeouts), default=None)


def ask_workers(
    workers: Sequence[Worker], code: bytes, timeout: float | None, *constants: Any
) -> Replies:
    """The replies of those that live, once they have done all that is queued. Failures of that
    work stay where they are, for the user's next wait."""
    return _replies(workers, controller.ping(workers, code, constants), timeout)


def wait_for_all(timeout: float | None) -> None:
    """Also for workers that are only starting, which would look like a slow first op."""
    ask_workers(list({*living_workers(), *pool.local_workers}), PING, timeout)


def _replies(workers: Sequence[Worker], ticket: int, timeout: float | None) -> Replies:
    try:
        wait_unrecorded(ticket, workers, timeout)
        return controller.expect(ticket)
    finally:
        controller.forget(ticket)


def wait_unrecorded(ticket: int, workers: Sequence[Worker], timeout: float | None) -> None:
    token = _is_own_wait.set(True)
    try:
        controller.wait_for_answers(ticket, workers, timeout)
    finally:
        _is_own_wait.reset(token)


def ask_briefly(workers: Sequence[Worker], code: bytes, seconds: float) -> Replies:
    """The replies of those that are free to answer."""
    ticket = controller.ping(workers, code)
    replies = controller.expect(ticket)
    with suppress(TimeoutError):
        _replies(workers, ticket, seconds)
    return replies


def clock_offsets(workers: Sequence[Worker], timeout: float | None) -> dict[Worker, float]:
    """How far each remote worker's clock is ahead. It is read between a question and its answer,
    which bounds the offset on both sides."""
    remote = [worker for worker in workers if worker.hub is not None]
    bounds: dict[Worker, list[tuple[float, float]]] = {}
    for _ in range(_CLOCK_ROUNDS if remote else 0):
        asked = time.monotonic()
        replies = ask_workers(remote, observing.REPORT, timeout)
        answered = time.monotonic()
        for worker, theirs in replies.items():
            bounds.setdefault(worker, []).append((theirs - answered, theirs - asked))
    return {
        worker: (max(low for low, _ in pairs) + min(high for _, high in pairs)) / 2
        for worker, pairs in bounds.items()
    }


def _timed(name_of: Callable[..., str | None], method: Callable[..., Any], *args: Any) -> Any:
    recorder, name = watchers.recorder, name_of(*args)
    if recorder is None or _is_own_wait.get() or (recorder.current or [None])[0] == spans.WAIT:
        return method(*args)
    with recorder.span(spans.WAIT, name or "devices", user_site()):
        return method(*args)


def _request_name(group: Group, code: bytes, *_: Any) -> str:
    return decoded(code).name


_WAITS: dict[str, Callable[..., str | None]] = {
    "ask": _request_name,
    "wait_for_marks": lambda *_: QUEUE_FULL,
    "wait": lambda *_: None,
}


def _tell(workers: Sequence[Worker]) -> int:
    return controller.ping(workers, observing.REPORT, (bool(watchers.profiles), _echo))


def _on_join(group: Group) -> None:
    controller.forget(_tell(group.workers))


def apply_settings() -> None:
    """Make the caller and the workers observe as much as the open profiles, and `echo`, need."""
    with shield, controller.lock:
        is_wanted = bool(watchers.profiles) or _echo
        if is_wanted and watchers.recorder is None:
            watchers.recorder, watchers.on_join = Recorder(False, None), _on_join
            for name, name_of in _WAITS.items():
                method = getattr(controller, name)
                setattr(controller, name, functools.partial(_timed, name_of, method))
        elif not is_wanted and watchers.recorder is not None:
            watchers.recorder = watchers.on_join = None
            for name in _WAITS:
                delattr(controller, name)
        if watchers.recorder is not None:
            watchers.recorder.keeps = bool(watchers.profiles)
            watchers.recorder.echo_as = f"[{HOST_NAME}] " if _echo else None
        controller.forget(_tell(living_workers()))


def is_echoing() -> bool:
    return _echo


def echo() -> None:
    """Print each command and wait as it ends."""
    global _echo
    _echo = True
    apply_settings()
