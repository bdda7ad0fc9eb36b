"""Which workers exist: started for the first device that names them, ended with the last.

A cluster's workers are the exception: they come when it is attached, and go when it ends.
"""

from __future__ import annotations

import atexit
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pdev_core.base.errors import ClusterError, DeviceLostError, Error
from pdev_core.model import names as device_names
from pdev_core.model.groups import Group, Worker, group_of
from pdev_core.model.names import is_plugin, is_task, task_name
from pdev_core.model.values import ids
from pdev_core.runtime.caller import housekeeper, watchers
from pdev_core.runtime.caller.controller import check_alive, controller
from pdev_core.runtime.caller.process import LocalWorker
from pdev_core.runtime.caller.remote import Hub, RankFacts, RemoteWorker, audience_of
from pdev_core.runtime.protocol import REQUEST, Command, constants, plain_code
from pdev_core.runtime.system import linux, machine
from pdev_core.runtime.system.heap import Block
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here, kernels, startup
from pdev_core.runtime.worker.observing import REPORT

_LINGER_SECONDS = 1.0  # a dropped device is often made again at once
_FINISH_SECONDS = 2.0  # for what is queued, which is about a second of work
_WORKER_BYTES = 25 << 20
_WORKER_DESCRIPTORS = 16
_CHECK_PLUGIN = plain_code("start", REQUEST, kernels.check_plugin)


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
    controller.enqueue(Command(group.number, code, next(ids), constants(*arguments)))


class Pool:
    def __init__(self) -> None:
        self.forked = False
        self.dropped: deque[tuple[float, Sequence[str]]] = deque()
        self._workers: dict[str, LocalWorker] = {}
        self._tasks: dict[str, RemoteWorker] = {}  # lost ones stay, to say what became of them
        self._claims: Counter[str] = Counter()
        self._retiring: dict[LocalWorker, tuple[int, float]] = {}  # its last ticket, and deadline
        self._has_had_workers = False

    def claim(self, owner: object, names: Sequence[str], threads: int | None) -> Claim:
        if not names:
            return Claim(owner, names)
        self._check_not_forked()
        if any(map(is_task, names)):
            self._check_one_cluster(names)
            check_alive(self.workers(names))
            return Claim(owner, ())
        linux.require()
        plugins = list(filter(is_plugin, names))
        for name in plugins:
            device_names.device_types.starter(name)  # It raises if its library is missing.
        with shield, controller.lock:
            missing = [name for name in names if name not in self._workers]
            self._make_room(len(missing))
            self._claims.update(names)
            claim = Claim(owner, names)
            for name in missing:
                self._start(name, threads or machine.usable_cores())
            if threads is not None:
                self.set_threads(names, threads)
        try:
            for name in [name for name in plugins if name in missing]:
                group = self.open(group_of(name))
                controller.check(group.workers, controller.ask(group, _CHECK_PLUGIN, (), None))
        except BaseException:
            claim.release()
            raise
        return claim

    def set_threads(self, names: Iterable[str], threads: int | None) -> None:
        """With None, as many as a cluster's worker started with."""
        for one in self.workers(names):
            wanted = threads or one.usual_threads or one.threads
            if one.threads != wanted and one.fate is None:
                one.threads = wanted
                tell(self.open(group_of(one.name)), startup.set_threads, wanted)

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
        return [self._workers.get(name) or self._tasks[name] for name in names]

    @property
    def local_workers(self) -> list[Worker]:
        return [] if self.forked else list(self._workers.values())

    def _join(self, group: Group) -> None:
        controller.flush()
        group.workers, group.wiring = self.workers(group.leaves), None
        if group.remote:
            self._check_one_cluster(group.leaves)
            group.audience = audience_of(group.workers)
        group.steps.clear()
        controller.groups[group.number] = group
        tell(group, kernels.join_group, group.leaves, tuple(w.address for w in group.workers))
        if watchers.on_join is not None:
            watchers.on_join(group)

    def _check_not_forked(self) -> None:
        if self.forked:
            raise Error(
                "this process is a fork of the one that owns the workers, and cannot use devices "
                "or their tensors. Pass it NumPy arrays, or use device.map in place of the fork."
            )

    def _make_room(self, count: int) -> None:
        if not count:
            return
        available = linux.memory_figure("MemAvailable")
        if count * _WORKER_BYTES > available:
            raise ValueError(
                f"{count} more workers need about {count * _WORKER_BYTES >> 20:,} MB, and "
                f"{available >> 20:,} MB is free. Use about one device for each core."
            )
        linux.allow_descriptors(512 + (len(self._workers) + count) * _WORKER_DESCRIPTORS)

    def _start(self, name: str, threads: int) -> None:
        try:
            self._workers[name] = LocalWorker(name, threads)
        except OSError as error:
            raise DeviceLostError(f"cannot start {name}: {error}. Use fewer devices.") from error
        controller.watch(self._workers[name])
        self._start_housekeeper()

    def _start_housekeeper(self) -> None:
        if not self._has_had_workers:
            self._has_had_workers = True
            housekeeper.start(self._end_unclaimed)
            linux.after_fork(self._after_fork)

    # Clusters

    def attach(self, connection: Any, ranks: Sequence[RankFacts], how_it_ended: Any) -> Hub:
        """Take a cluster's workers in, under the first task numbers that no living worker has."""
        self._check_not_forked()
        with shield, controller.lock:
            controller.flush()
            living = {name for name, one in self._tasks.items() if one.fate is None}
            first = 0
            while any(task_name(first + rank) in living for rank in range(len(ranks))):
                first += 1
            hub = Hub(connection, first, ranks, how_it_ended)
            self._tasks.update({one.name: one for one in hub.workers})
            for group in list(controller.groups.values()):
                if group.remote and group.workers != self.workers(group.leaves):
                    self._close_group(group)
            controller.watch_hub(hub)
            self._start_housekeeper()
        return hub

    def detach(self, hub: Hub) -> None:
        """Let a cluster's workers finish their queues, for a moment, and leave them."""
        if hub.ended:
            return
        try:
            self._let_finish(hub.workers)
        finally:
            with shield, controller.lock:
                hub.detached = not hub.ended
                controller.bury(hub.workers[0])

    def memory_of(self, group: Group) -> int | None:
        """That of the largest machine in a group's cluster, if it is in one."""
        return self._tasks[group.names[0]].hub.memory if group.remote else None

    def _check_one_cluster(self, names: Sequence[str]) -> None:
        for name in names:
            if is_task(name) and name not in self._tasks:
                living = [one.name for one in self._tasks.values() if one.fate is None]
                known = f" (there are {living[0]} to {living[-1]})" if living else ""
                raise ClusterError(
                    f"no attached cluster has {name}{known}. Call pdev.launch or pdev.connect, "
                    "and use the names in its `devices`."
                )
        hubs = {self._tasks[name].hub if is_task(name) else None: name for name in names}
        if len(hubs) > 1:
            check_alive([self._tasks[name] for name in names if is_task(name)])
            raise ValueError(
                f"{' and '.join(hubs.values())} cannot be in one device. Its workers must all be "
                "local, or all of one cluster."
            )

    # Ending and replacing

    def _close_group(self, group: Group) -> None:
        del controller.groups[group.number]
        group.wiring = None
        group.steps.clear()

    def release(self, names: Sequence[str]) -> None:
        with shield, controller.lock:
            self._claims.subtract(names)
            unclaimed = [name for name in names if not self._claims[name]]
            leaving = {self._workers.pop(name) for name in unclaimed if name in self._workers}
            needed: set[Worker] = set()
            for group in [g for g in controller.groups.values() if leaving & set(g.workers)]:
                if not leaving.issuperset(group.workers):
                    needed.update(group.workers)  # a queued copy to one that stays must finish
                tell(group, kernels.leave_group, group.number)
                controller.flush()
                self._close_group(group)
            for one in leaving:
                patience = 60 * _FINISH_SECONDS if one in needed else _FINISH_SECONDS
                self._retiring[one] = controller.ping([one], REPORT), time.monotonic() + patience

    def _end_retired(self) -> None:
        with shield, controller.lock:
            for one, (ticket, deadline) in list(self._retiring.items()):
                if not controller.unanswered(ticket, [one]) or time.monotonic() > deadline:
                    self._kill(one)
                    controller.forget(ticket)
                    del self._retiring[one]

    def finish_retiring(self) -> None:
        """Let workers that have no claim left finish their queues, for a moment, and end them."""
        deadline = time.monotonic() + _FINISH_SECONDS + housekeeper.CHORE_SECONDS
        with shield:
            while self._retiring and time.monotonic() < deadline:
                shield.deliver()
                controller.poll(0.005)
                self._end_retired()

    def _kill(self, one: LocalWorker) -> None:
        with shield, controller.lock:
            one.kill()
            controller.bury(one)

    def end_stuck(self, names: Sequence[str]) -> None:
        """End those of these workers that are stopped, or do not get through their queues."""
        workers = self.workers(names)
        ticket = controller.ping(workers)
        try:
            while late := controller.unanswered(ticket, workers):
                stopped = any(one.state() == "T" for one in late)
                try:
                    controller.wait_for_answers(ticket, late, 0.1 if stopped else _FINISH_SECONDS)
                except TimeoutError:
                    for one in controller.behind(controller.unanswered(ticket, workers)):
                        if not isinstance(one, LocalWorker):
                            raise ClusterError(
                                f"{one.name} does not answer, and a cluster cannot replace one "
                                "worker. Wait for it, or close the cluster and start it anew."
                            ) from None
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

    def _end_unclaimed(self) -> None:
        while self.dropped and self.dropped[0][0] < time.monotonic() - _LINGER_SECONDS:
            self.release(self.dropped.popleft()[1])
        self._end_retired()

    def _let_finish(self, workers: Sequence[Worker]) -> None:
        """Give what is queued the chance to run, and to report its errors."""
        ticket = controller.ping(workers, REPORT)
        with suppress(TimeoutError):
            controller.wait_for_answers(ticket, workers, _FINISH_SECONDS)
        controller.forget(ticket)

    def shut_down(self) -> None:
        if self.forked or not self._has_had_workers:
            return
        workers = [*self._workers.values(), *self._retiring]
        try:
            self._let_finish([*workers, *self._tasks.values()])
        finally:
            with shield, controller.lock:
                for one in workers:
                    one.kill()
                for one in workers:
                    controller.bury(one)
        controller.reports.print_unraised()

    def start_afresh(self) -> None:
        """The child of a process that never had workers may start its own."""
        if not self._has_had_workers and not here.is_busy():
            Block.forked = False
            controller.renew_poller()

    def _after_fork(self) -> None:
        self.forked = True
        controller.abandon()


pool = Pool()
atexit.register(pool.shut_down)  # Now, so that it runs after the handlers of the user's program.
linux.after_fork(pool.start_afresh)
