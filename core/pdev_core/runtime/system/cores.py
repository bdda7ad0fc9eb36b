"""Separate processes that take turns on one core while another is idle.

With a worker for each core, the caller is one process too many, so Linux wakes two workers on one
core. It can then leave them there for a tenth of a second after the caller has gone to sleep, which
halves their speed. Nothing is pinned: a process is moved once, and may then run wherever it could.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from pdev_core.runtime.system import linux
from pdev_core.runtime.system.interrupts import shield

current_core = linux.c_function("sched_getcpu")


def _move(pid: int, taken: set[int]) -> None:
    """Move a process to a free core, preferring this process's own, which is about to be idle."""
    with suppress(OSError):  # it has ended, or a sandbox forbids this
        allowed = os.sched_getaffinity(pid)
        if free := allowed - taken:
            with shield:
                os.sched_setaffinity(pid, free & {current_core()} or free)
                os.sched_setaffinity(pid, allowed)


def spread(pids: Iterable[int]) -> None:
    """If two of these processes are running on one core, move one of them."""
    running = {pid: core for pid in pids if (core := linux.running_on(pid)) is not None}
    one_on_each = {core: pid for pid, core in running.items()}
    if crowded := running.keys() - one_on_each.values():
        _move(crowded.pop(), set(one_on_each))
