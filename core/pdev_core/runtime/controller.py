"""The caller's side of the workers: one queue of commands going out, and their answers.

Every thread appends to the one queue, which is atomic, so a command reaches all of its workers or
none, and all workers see one order. A command's *route* is its group's number, or `(number, rank)`
for one worker of the group.
"""

from __future__ import annotations

import itertools
import operator
import os
import pickle
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.runtime import watchers
from pdev_core.runtime.channel import Channel, framed
from pdev_core.runtime.counts import counts
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.groups import Group
from pdev_core.runtime.interrupts import shield
from pdev_core.runtime.member import REQUEST, plain_code
from pdev_core.runtime.output import PipedOutput
from pdev_core.runtime.process import LocalWorker, Worker
from pdev_core.runtime.remote import COMMANDS, Hub, audience_of, envelope
from pdev_core.runtime.reports import Reports
from pdev_core.runtime.worker import SPIN_SECONDS
from pdev_core.sites import user_site
from pdev_core.values import ids, is_replicated

Replies = dict[Worker, Any]

# In estimated seconds of work. Batches grow while the caller runs ahead, and start small again
# after each wait, so that workers start soon and are then interrupted seldom.
_FIRST_BATCH, _LARGEST_BATCH = 0.001, 0.032
_MOST_HELD = 1000  # commands
_MARK_EVERY, _MOST_QUEUED = 0.25, 0.75
# Bytes that wait here for room in a worker's connection. A second of small ops is megabytes, which
# malloc would keep after the worker had caught up.
_MOST_UNSENT = 256 << 10

PING = plain_code("synchronize", REQUEST, bool)
_route_of = operator.itemgetter(0)


class Controller:
    def __init__(self) -> None:
        self.commands: deque[tuple[Any, ...]] = deque()
        # Ops add to `work`, and call `pace` past `limit`. A flush leaves it alone, or the thread
        # that flushes for the caller would keep a steady caller from ever being held back.
        self.work = 0.0
        self.limit = 0.0
        self.lock = threading.RLock()
        self.groups: dict[int, Group] = {}  # the open ones
        self.reports = Reports()
        self.activity = threading.Lock()  # released to wake the thread that flushes for the caller
        self.waiters: list[None] = []
        self._poller = select.epoll()
        self._sources: dict[int, tuple[LocalWorker, PipedOutput | None]] = {}
        self._hubs: dict[int, Hub] = {}
        self._replies: dict[int, Replies] = {}
        self._cancelled: dict[int, Sequence[Worker]] = {}
        self._unmarked = 0.0
        self._marks: deque[tuple[int, Sequence[Worker], float]] = deque()
        self._touched: set[int] = set()
        # A group whose workers have all answered, and have since had only replicated work.
        self._in_step: Group | None = None
        self._is_reading = False
        self._held: tuple[Group, list[tuple[Any, ...]]] | None = None  # owed to all but its first

    # Going out

    def flush(self) -> None:
        with shield, self.lock:
            self._flush()

    def _count_work(self) -> None:
        self._unmarked += self.work
        self.work = 0.0

    def _take_commands(self) -> list[tuple[Any, ...]]:
        take = self.commands.popleft
        return [take() for _ in range(len(self.commands))]

    def _flush(self) -> None:
        if self._held is not None:
            self._send_held()
        self._send_commands(self._take_commands())

    def _send_commands(self, commands: list[tuple[Any, ...]]) -> None:
        for route, batch in itertools.groupby(commands, _route_of):
            number = route if type(route) is int else route[0]
            group = self.groups.get(number)
            if group is not None:
                self._touched.add(number)
                frame = framed(pickle.dumps((number, list(batch)), 5))
                if route is not number:
                    self._send([group.workers[route[1]]], frame)
                elif group.hub is None:
                    self._send(group.workers, frame)
                else:
                    self._send_through(group.hub, group.audience, frame)

    def _send(self, workers: Sequence[Worker], frame: bytes) -> None:
        remote: dict[Hub, list[Worker]] = {}
        for worker in workers:
            if worker.fate is not None:
                continue
            if type(worker) is LocalWorker:
                self._write(worker.channel, frame)
            elif worker.hub is not None:
                remote.setdefault(worker.hub, []).append(worker)
        for hub, members in remote.items():
            self._send_through(hub, audience_of(members), frame)

    def _send_through(self, hub: Hub, audience: bytes, frame: bytes) -> None:
        if not hub.ended:
            self._write(hub.channel, envelope(COMMANDS, len(audience), audience, frame))

    def _write(self, channel: Channel, frame: bytes) -> None:
        self._in_step = None
        channel.send(frame)
        if channel.unsent:
            self._poller.modify(channel.fd, select.EPOLLIN | select.EPOLLOUT)

    def ping(self, workers: Sequence[Worker], code: bytes = PING, constants: Any = ()) -> int:
        """Ask workers to answer once they have done all that is queued. Returns the ticket."""
        with shield, self.lock:
            self._flush()
            ticket = next(ids)
            self._replies[ticket] = {}
            operands = [(constant,) for constant in constants]
            frame = framed(pickle.dumps((-1, [(-1, code, ticket, operands, ("", 0))])))
            self._send(workers, frame)
        return ticket

    def pace(self, timeout: float | None) -> None:
        """Send a full batch, and wait if the workers are a second, or many bytes, behind."""
        if not self.limit:  # the first op after a quiet spell
            self.limit = _FIRST_BATCH
            with shield, self.lock:
                if self.activity.locked():
                    self.activity.release()
            if self.work <= self.limit:
                return
        self.limit = min(2 * self.limit, _LARGEST_BATCH)
        with shield, self.lock:
            self._count_work()
            self._flush()
            groups = [self.groups[number] for number in self._touched if number in self.groups]
            workers = list({worker for group in groups for worker in group.workers})
            is_backed_up = any(map(_is_backed_up, workers))
            if self._unmarked < _MARK_EVERY and not is_backed_up:
                return
            self._marks.append((self.ping(workers), workers, self._unmarked))
            self._unmarked = 0.0
            self._touched.clear()
            due = []
            while sum(work for _, _, work in list(self._marks)[:-1]) > _MOST_QUEUED:
                due.append(self._marks.popleft())
            while is_backed_up and self._marks:
                due.append(self._marks.popleft())
        if due:
            self.wait_for_marks(due, timeout)

    def wait_for_marks(self, due: Sequence[Any], timeout: float | None) -> None:
        try:
            for ticket, marked, _ in due:
                self.wait_for_answers(ticket, marked, timeout)
        finally:
            for ticket, _, _ in due:
                self.forget(ticket)

    # Coming in

    def watch(self, worker: LocalWorker) -> None:
        for fd, output in [(worker.channel.fd, None), *[(o.fd, o) for o in worker.outputs]]:
            self._sources[fd] = worker, output
            self._poller.register(fd, select.EPOLLIN)

    def watch_hub(self, hub: Hub) -> None:
        self._hubs[hub.channel.fd] = hub
        self._poller.register(hub.channel.fd, select.EPOLLIN)

    def bury(self, worker: Worker) -> None:
        """Take in the end of a worker that has ended, or is about to. A cluster's end together."""
        with shield, self.lock:
            if worker.fate is not None:
                return
            if type(worker) is LocalWorker:
                for fd in (worker.channel.fd, *[output.fd for output in worker.outputs]):
                    self._unwatch(fd)
                worker.reap()
            elif worker.hub is not None:
                del self._hubs[worker.hub.channel.fd]
                self._poller.unregister(worker.hub.channel.fd)
                worker.hub.end()
            self._in_step = None
            for group in self.groups.values():
                if any(member.fate is not None for member in group.workers):
                    group.steps.clear()  # so that its next collective is refused

    def tend_hubs(self) -> None:
        """Show each hub that we live, and give up on one that has not shown the same."""
        with self.lock:
            for fd, hub in list(self._hubs.items()):
                self._push(hub.channel)
                hub.beat()
                if hub.is_silent and fd not in dict(self._poller.poll(0)):
                    self.bury(hub.workers[0])

    def _unwatch(self, fd: int) -> None:
        if self._sources.pop(fd, None):
            self._poller.unregister(fd)

    def poll(self, seconds: float) -> bool:
        """Take in what workers have sent, waiting this long for it. Call it under `shield`."""
        events = self._poller.poll(seconds, 64)
        if events:
            with self.lock:
                for fd, event in events:
                    if fd in self._sources:
                        self._serve(fd, event)
                    elif fd in self._hubs:
                        self._serve_hub(self._hubs[fd], event)
        return bool(events)

    def _serve(self, fd: int, event: int) -> None:
        worker, output = self._sources[fd]
        if output is not None:
            if not output.forward():
                self._unwatch(fd)
            return
        if event & select.EPOLLOUT:
            self._push(worker.channel)
        try:
            messages = worker.channel.receive()
        except EOFError:
            self.bury(worker)
            return
        for message in messages:
            self._take(worker, pickle.loads(message))

    def _serve_hub(self, hub: Hub, event: int) -> None:
        if event & select.EPOLLOUT:
            self._push(hub.channel)
        try:
            for worker, message in hub.receive():
                self._take(worker, pickle.loads(message))
        except EOFError:
            self.bury(hub.workers[0])

    def _push(self, channel: Channel) -> None:
        channel.push()
        if not channel.unsent:
            self._poller.modify(channel.fd, select.EPOLLIN)

    def _take(self, worker: Worker, message: tuple[Any, ...]) -> None:
        if message[0] == "reply":
            if message[1] in self._replies:  # else its wait was interrupted
                self._replies[message[1]][worker] = message[2]
        elif message[0] == "failure":
            self.reports.add_failure(worker, message[1])
        elif message[0] == "warning":
            self.reports.add_warning(worker, message[1])
        elif message[0] == "waiting":
            worker.waiting = message[1]
        elif message[0] == "observed":
            counts.merge(worker.name, message[1])
            for profile in watchers.profiles if message[2] else ():
                profile.take_record(worker.name, message[2])
        else:
            worker.ready = True

    def show_output(self, workers: Sequence[Worker]) -> None:
        """After a user's function. Its reply can overtake what it printed, unless through a hub."""
        with shield, self.lock:
            for worker in workers:
                for output in worker.outputs:
                    if type(output) is PipedOutput and worker.fate is None:
                        output.forward()
                    output.end_line()

    # Requests

    def expect(self, ticket: int) -> Replies:
        return self._replies.setdefault(ticket, {})

    def forget(self, ticket: int) -> None:
        self._replies.pop(ticket, None)

    def ask(self, group: Group, code: bytes, operands: Any, timeout: float | None) -> list[Any]:
        """Run a request on each worker of a group. Returns their replies, failures among them."""
        ticket, workers = next(ids), group.workers
        try:
            replies = self._replies[ticket] = {}
            self.commands.append((group.number, code, ticket, operands, user_site(2)))
            self.wait(workers, replies, lambda: len(replies) == len(workers), timeout)
        finally:
            self._replies.pop(ticket, None)
        self._in_step = group
        return [replies[worker] for worker in workers]

    def ask_first(self, group: Group, code: bytes, operands: Any) -> Any:
        """The first worker's reply alone, if it comes at once and speaks for all; else None.

        Replicated work fails on every worker or none. So while a group has had nothing else, a
        read need not wait for the other workers, and they get that work later, in one batch.
        """
        if self._in_step is not group:
            return None
        number, first, ticket = group.number, group.workers[0], next(ids)
        with shield, self.lock:
            self._count_work()
            commands = self._take_commands()
            for command in commands:
                if command[0] != number or (len(command) > 2 and not _is_replicated(command[2])):
                    self._in_step = None
            if self._in_step is not group or first.fate is not None:
                self._send_held()
                self._send_commands(commands)
                return None
            if self._held is None or self._held[0] is not group:
                self._send_held()  # what another thread's read left for another group
                self._held = group, []
            self._held[1].extend(commands)
            self._is_reading = len(self._held[1]) < _MOST_HELD
            commands.append((number, code, ticket, operands, ("", 0)))
            replies = self._replies[ticket] = {}
            self._send([first], framed(pickle.dumps((number, commands), 5)))
            deadline = time.monotonic() + SPIN_SECONDS
            while not replies and time.monotonic() < deadline:
                if not self.poll(0):
                    os.sched_yield()
            del self._replies[ticket]
            reply = replies.get(first)
            if reply is None or type(reply) is Failure or self.reports.pending:
                return None
            self._in_step = group
            return reply

    def _send_held(self) -> None:
        held, self._held, in_step = self._held, None, self._in_step
        if held is not None:
            group, commands = held
            self._touched.add(group.number)
            frame = framed(pickle.dumps((group.number, commands), 5))
            self._send(group.workers[1:], frame)
            self._in_step = in_step

    def flush_if_quiet(self) -> None:
        """A caller that is reading value after value will take the queue along itself."""
        was_reading, self._is_reading = self._is_reading, False
        if self.has_unsent and not was_reading:
            self.flush()

    @property
    def has_unsent(self) -> bool:
        return bool(self.commands) or self._held is not None

    def check(self, workers: Sequence[Worker], replies: Sequence[Any] = ()) -> None:
        """Raise what a wait for these workers should: a death, or else the first failure."""
        failures = [reply for reply in replies if type(reply) is Failure]
        if failures:
            for worker in workers:  # a peer may see a death before we do
                if any(failure.lost_pid == worker.pid for failure in failures):
                    self.bury(worker)
            check_alive(workers)
        if failures or self.reports.pending:
            self.reports.deliver(workers, failures)

    def cancel(self, ticket: int, workers: Sequence[Worker]) -> None:
        """Stop a user's function on the workers that have not answered."""
        with shield, self.lock:
            self._flush()
            self._cancelled[ticket] = workers
            self.repeat_cancels()

    def repeat_cancels(self) -> None:
        with self.lock:
            for ticket, workers in list(self._cancelled.items()):
                running = self.unanswered(ticket, workers)
                for worker in running:
                    worker.cancel(ticket)
                if not running:
                    del self._cancelled[ticket]
                    self.forget(ticket)

    def unanswered(self, ticket: int, workers: Sequence[Worker]) -> list[Worker]:
        replies = self.expect(ticket)
        return [worker for worker in workers if worker not in replies and worker.fate is None]

    # Waiting

    def wait_for_answers(
        self, ticket: int, workers: Sequence[Worker], timeout: float | None
    ) -> None:
        """Wait until each of these workers has answered or ended."""
        replies = self.expect(ticket)
        self.wait(workers, replies, lambda: not self.unanswered(ticket, workers), timeout, False)

    def wait(
        self,
        workers: Sequence[Worker],
        replies: Replies,
        done: Callable[[], bool],
        timeout: float | None,
        all_must_live: bool = True,
    ) -> None:
        with shield:
            self.waiters.append(None)
            try:
                with self.lock:
                    self._count_work()
                    self._flush()
                self.limit = min(self.limit, _FIRST_BATCH)
                started = time.monotonic()
                while not done():
                    if time.monotonic() - started > SPIN_SECONDS:
                        self._sleep_until(workers, replies, done, timeout, all_must_live)
                    elif not self.poll(0):
                        os.sched_yield()
            finally:
                self.waiters.pop()

    def _sleep_until(
        self,
        workers: Sequence[Worker],
        replies: Replies,
        done: Callable[[], bool],
        timeout: float | None,
        all_must_live: bool,
    ) -> None:
        began = counted_from = time.monotonic()
        while not done():
            shield.deliver()
            if all_must_live:
                check_alive(workers)
            now = time.monotonic()
            if any(_is_starting(worker) for worker in workers):
                counted_from = now
            if timeout is not None and now - counted_from > timeout:
                late = [worker for worker in workers if worker not in replies] or list(workers)
                raise self._timeout_error(late, timeout)
            # Short naps at first, since another thread may take in the reply that we wait for.
            if not self.poll(min(0.001 + (now - began) / 4, 0.02)):
                with self.lock:
                    for worker in workers:  # a child of its own may keep a dead worker's pipes open
                        if type(worker) is LocalWorker and worker.has_exited():
                            self.bury(worker)

    def behind(self, late: Sequence[Worker]) -> list[Worker]:
        """Of workers that have not answered, those that hold up the rest."""
        stopped = [worker for worker in late if worker.state() == "T"]
        waiting = {
            group.workers[rank]
            for group in list(self.groups.values())
            if group.wiring is not None
            for rank in group.wiring.waiting_ranks()
        }
        return stopped or [worker for worker in late if worker not in waiting] or list(late)

    def _timeout_error(self, late: Sequence[Worker], timeout: float) -> TimeoutError:
        names = [
            worker.name + (" (stopped by a signal)" * (worker.state() == "T"))
            for worker in self.behind(late)
        ]
        last_resort = (
            "start the cluster anew" if late[0].hub else "call device.restart() to replace them"
        )
        return TimeoutError(
            f"waited {timeout:g} s, and these devices are behind: {', '.join(names)}. Wait again, "
            f"raise `timeout`, or {last_resort}."
        )

    def renew_poller(self) -> None:
        """A fork shares it, and would wake for the workers of its parent and siblings."""
        self._poller = select.epoll()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's workers without touching them."""
        for worker, _ in self._sources.values():
            worker.close_pipes()
        for hub in self._hubs.values():
            hub.end()
        self._poller.close()
        self._in_step = None
        self.lock = threading.RLock()
        for group in self.groups.values():
            group.steps.clear()
        self.groups.clear()


def _is_replicated(out: Any) -> bool:
    return type(out) is int and is_replicated(out)


def _is_backed_up(worker: Worker) -> bool:
    if type(worker) is not LocalWorker or worker.fate is not None:
        return False
    return sum(map(len, worker.channel.unsent)) > _MOST_UNSENT


def _is_starting(worker: Worker) -> bool:
    return not worker.ready and worker.state() not in "TZ"


def check_alive(workers: Sequence[Worker]) -> None:
    for worker in workers:
        if worker.fate is not None:
            raise worker.lost_error()


controller = Controller()
