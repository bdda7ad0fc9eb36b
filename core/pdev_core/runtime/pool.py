"""Which workers exist: started for the first device that names them, ended with the last."""

from __future__ import annotations

import atexit
import os
import resource
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pdev_core.errors import DeviceLostError, Error
from pdev_core.runtime import machine, worker
from pdev_core.runtime.controller import controller
from pdev_core.runtime.groups import Group, group_of
from pdev_core.runtime.heap import heap
from pdev_core.runtime.interrupts import shield
from pdev_core.runtime.member import REQUEST, plain_code
from pdev_core.runtime.process import Worker
from pdev_core.values import ids

_QUIET_SECONDS = 0.002  # how long a command may wait for others to share its batch
_IDLE_SECONDS = 0.1
_LINGER_SECONDS = 1.0  # a dropped device is often made again at once
_FINISH_SECONDS = 2.0  # for what is queued, which is about a second of work
_WORKER_BYTES = 25 << 20
_WORKER_DESCRIPTORS = 16


class Claim:
    """One device object's hold on its workers."""

    def __init__(self, owner: object, names: Sequence[str]) -> None:
        self._names = names
        self._on_drop = weakref.finalize(owner, self._dropped)
        self._on_drop.atexit = False

    def _dropped(self) -> None:
        # The collector can call this in the middle of anything, so another thread does the work.
        pool.dropped.append((time.monotonic(), self._names))

    def release(self) -> None:
        if self._on_drop.detach() and not pool.forked:
            pool.release(self._names)
            pool.finish_retiring()


def tell(group: Group, kernel: Callable[..., None], *arguments: Any) -> None:
    """Queue a call on each worker of a group. Nobody waits for it."""
    code = plain_code(kernel.__name__, REQUEST, kernel)
    operands = [(argument,) for argument in arguments]
    controller.commands.append((group.number, code, next(ids), operands, ("", 0)))


class Pool:
    def __init__(self) -> None:
        self.forked = False
        self.dropped: deque[tuple[float, Sequence[str]]] = deque()
        self._workers: dict[str, Worker] = {}
        self._claims: Counter[str] = Counter()
        self._retiring: dict[Worker, tuple[int, float]] = {}  # its last ticket, and its deadline
        self._housekeeper: threading.Thread | None = None

    def claim(self, owner: object, names: Sequence[str], threads: int | None) -> Claim:
        if not names:
            return Claim(owner, names)
        self._check_not_forked()
        with shield, controller.lock:
            missing = [name for name in names if name not in self._workers]
            self._make_room(len(missing))
            self._claims.update(names)
            claim = Claim(owner, names)
            for name in missing:
                self._start(name, threads or machine.usable_cores())
            if threads is not None:
                self.set_threads(names, threads)
        return claim

    def set_threads(self, names: Iterable[str], threads: int) -> None:
        for name in names:
            if self._workers[name].threads != threads and self._workers[name].fate is None:
                self._workers[name].threads = threads
                tell(self.open(group_of(name)), worker.set_threads, threads)

    def open(self, group: Group) -> Group:
        """Make a group ready for commands, or raise why it cannot take any."""
        self._check_not_forked()
        if group.number not in controller.groups:
            with shield, controller.lock:
                if group.number not in controller.groups:
                    self._join(group)
        return group

    def workers(self, names: Iterable[str]) -> list[Worker]:
        self._check_not_forked()
        return [self._workers[name] for name in names]

    def _join(self, group: Group) -> None:
        controller.flush()
        group.workers, group.wiring = self.workers(group.leaves), None
        group.steps.clear()
        controller.groups[group.number] = group
        tell(group, worker.join_group, group.leaves, tuple(w.pid for w in group.workers))

    def _check_not_forked(self) -> None:
        if self.forked:
            raise Error(
                "this process is a fork of the one that owns the workers, and cannot use devices "
                "or their tensors. Pass it NumPy arrays, or use device.map in place of the fork."
            )

    def _make_room(self, count: int) -> None:
        if not count:
            return
        available = machine.memory_figure("MemAvailable")
        if count * _WORKER_BYTES > available:
            raise ValueError(
                f"{count} more workers need about {count * _WORKER_BYTES >> 20:,} MB, and "
                f"{available >> 20:,} MB is free. Use about one device for each core."
            )
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < 512 + (len(self._workers) + count) * _WORKER_DESCRIPTORS:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def _start(self, name: str, threads: int) -> None:
        try:
            self._workers[name] = Worker(name, threads)
        except OSError as error:
            raise DeviceLostError(f"cannot start {name}: {error}. Use fewer devices.") from error
        controller.watch(self._workers[name])
        if self._housekeeper is None:
            self._housekeeper = threading.Thread(target=self._keep_house, name="pdev", daemon=True)
            self._housekeeper.start()
            atexit.register(self._shut_down)
            os.register_at_fork(after_in_child=self._after_fork)

    # Ending and replacing

    def release(self, names: Sequence[str]) -> None:
        with shield, controller.lock:
            self._claims.subtract(names)
            unclaimed = [name for name in names if not self._claims[name]]
            leaving = {self._workers.pop(name) for name in unclaimed if name in self._workers}
            needed: set[Worker] = set()
            for group in [g for g in controller.groups.values() if leaving & set(g.workers)]:
                if not leaving.issuperset(group.workers):
                    needed.update(group.workers)  # a queued copy to one that stays must finish
                tell(group, worker.leave_group, group.number)
                controller.flush()
                del controller.groups[group.number]
                group.wiring = None
                group.steps.clear()
            for one in leaving:
                patience = 60 * _FINISH_SECONDS if one in needed else _FINISH_SECONDS
                self._retiring[one] = controller.ping([one]), time.monotonic() + patience

    def _end_retired(self) -> None:
        with shield, controller.lock:
            for one, (ticket, deadline) in list(self._retiring.items()):
                if not controller.unanswered(ticket, [one]) or time.monotonic() > deadline:
                    self._kill(one)
                    controller.forget(ticket)
                    del self._retiring[one]

    def finish_retiring(self) -> None:
        """Let workers that have no claim left finish their queues, for a moment, and end them."""
        deadline = time.monotonic() + _FINISH_SECONDS + _IDLE_SECONDS
        with shield:
            while self._retiring and time.monotonic() < deadline:
                shield.deliver()
                controller.poll(0.005)
                self._end_retired()

    def _kill(self, one: Worker) -> None:
        with shield, controller.lock:
            one.kill()
            controller.bury(one)

    def end_stuck(self, names: Sequence[str]) -> None:
        """End those of these workers that are stopped, or do not get through their queues."""
        workers = self.workers(names)
        ticket = controller.ping(workers)
        try:
            while late := controller.unanswered(ticket, workers):
                stopped = any(machine.process_state(one.pid) == "T" for one in late)
                try:
                    controller.wait_for_answers(ticket, late, 0.1 if stopped else _FINISH_SECONDS)
                except TimeoutError:
                    for one in controller.behind(controller.unanswered(ticket, workers)):
                        self._kill(one)
        finally:
            controller.forget(ticket)

    def replace_lost(self) -> list[tuple[Group, int | None]]:
        """Returns each group that changed, with the rank of its oldest survivor if it has one."""
        with shield, controller.lock:
            controller.flush()
            lost = {one for one in self._workers.values() if one.fate is not None}
            for one in lost:
                self._start(one.name, one.threads)
            changed = []
            for group in [g for g in controller.groups.values() if lost & set(g.workers)]:
                survivors = [one for one in group.workers if one not in lost]
                oldest = min(survivors, key=lambda one: one.serial, default=None)
                changed.append((group, group.workers.index(oldest) if oldest else None))
                self._join(group)
            return changed

    # In the background

    def _keep_house(self) -> None:
        """Flush for a caller that has gone quiet, and do what nobody waits for."""
        chores_due = 0.0
        while True:
            if controller.limit:
                time.sleep(_QUIET_SECONDS)
                if not controller.has_unsent and time.monotonic() > chores_due:
                    controller.limit = 0.0  # so the next op wakes us
            else:
                controller.activity.acquire(timeout=_IDLE_SECONDS)
            if controller.has_unsent:
                controller.flush()
            if time.monotonic() > chores_due:
                chores_due = time.monotonic() + _IDLE_SECONDS
                self._do_chores()

    def _do_chores(self) -> None:
        deadline = time.monotonic() + _IDLE_SECONDS
        while not controller.waiters and controller.poll(0) and time.monotonic() < deadline:
            pass
        controller.repeat_cancels()
        while self.dropped and self.dropped[0][0] < time.monotonic() - _LINGER_SECONDS:
            self.release(self.dropped.popleft()[1])
        self._end_retired()
        heap.trim()

    def _shut_down(self) -> None:
        if self.forked:
            return
        workers = [*self._workers.values(), *self._retiring]
        try:
            with suppress(TimeoutError):  # give what is queued the chance to report its errors
                controller.wait_for_answers(controller.ping(workers), workers, _FINISH_SECONDS)
        finally:
            with shield, controller.lock:
                for one in workers:
                    one.kill()
                for one in workers:
                    controller.bury(one)
        controller.reports.print_unraised()

    def _after_fork(self) -> None:
        self.forked = True
        controller.abandon()


pool = Pool()
