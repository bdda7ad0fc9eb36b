"""The end of a cell. Its ops may still be queued, and what they print or warn of belongs to it."""

from __future__ import annotations

import contextvars
import functools
import sys
import traceback
from contextlib import suppress
from typing import Any

from pdev_core.base.sites import forget_shown
from pdev_core.model.groups import Worker
from pdev_core.runtime.caller import output, watching
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.failures import first_failure

_PATIENCE = 2.0  # seconds. What is queued is about one second of work.
_PATIENCE_AFTER_INTERRUPT = 0.1

_tickets: dict[int, list[Worker]] = {}  # These pings of earlier cells are still unanswered.


def _still_behind() -> set[Worker]:
    behind: set[Worker] = set()
    for ticket, workers in list(_tickets.items()):
        late = controller.unanswered(ticket, workers)
        behind.update(late)
        if not late:
            controller.forget(ticket)
            del _tickets[ticket]
    return behind


def _wait_for_queues(seconds: float) -> None:
    behind = _still_behind()
    workers = [worker for worker in watching.living_workers() if worker not in behind]
    if not workers:
        return
    ticket = controller.ping(workers)
    _tickets[ticket], replies = workers, controller.expect(ticket)
    with suppress(TimeoutError, KeyboardInterrupt):
        watching.wait_unrecorded(ticket, workers, seconds)
    controller.show_output(workers)
    # The kernel knows the running cell by a context variable.
    context = contextvars.copy_context()
    for worker in controller.unanswered(ticket, workers):
        has_caught_up = functools.partial(_has_ended_or_answered, worker, replies)
        output.owed[worker.name] = context, has_caught_up


def _has_ended_or_answered(worker: Worker, replies: dict[Worker, Any]) -> bool:
    return worker.fate is not None or worker in replies


def _announce_failure() -> None:
    """Print a failure now. The next wait may be many cells away, after the mistake is mended."""
    failures = controller.reports.take_failures(watching.living_workers())
    if failures:
        text = "".join(traceback.format_exception_only(first_failure(failures).exception()))
        print(f"An op failed, and so has what depends on it:\n{text}", end="", file=sys.stderr)


def settle(result: Any) -> None:
    if not controller.waiters:  # else another thread is using the devices, for who knows how long
        is_interrupted = isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt)
        _wait_for_queues(_PATIENCE_AFTER_INTERRUPT if is_interrupted else _PATIENCE)
        controller.reports.print_warnings()
        _announce_failure()
    forget_shown()  # as IPython does, so that a cell warns each time it is run
