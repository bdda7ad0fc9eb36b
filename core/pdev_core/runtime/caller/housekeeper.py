"""The caller's one background thread. It flushes the queue once the caller has gone quiet, and
does the chores that nobody waits for."""

import threading
import time
from collections.abc import Callable

from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.system.heap import heap

_QUIET_SECONDS = 0.002  # a command waits once or twice this long for others to share its batch
CHORE_SECONDS = 0.1


def start(extra_chore: Callable[[], None]) -> None:
    threading.Thread(target=_keep_house, args=[extra_chore], name="pdev", daemon=True).start()


def _keep_house(extra_chore: Callable[[], None]) -> None:
    chores_due = 0.0
    while True:
        if controller.limit or controller.queue:  # another thread's wait may clear the limit
            time.sleep(_QUIET_SECONDS)
            if not controller.queue and time.monotonic() > chores_due:
                controller.limit = 0.0  # so the next op wakes us
        else:
            controller.activity.acquire(timeout=CHORE_SECONDS)
        controller.flush_if_quiet()
        if time.monotonic() > chores_due:
            chores_due = time.monotonic() + CHORE_SECONDS
            while not controller.waiters and controller.poll(0) and time.monotonic() < chores_due:
                pass
            controller.repeat_cancels()
            controller.tend_hubs()
            extra_chore()
            heap.trim()
