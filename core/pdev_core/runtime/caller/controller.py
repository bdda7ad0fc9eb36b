"""The caller's one queue of commands, and its waits for the workers' answers.

Every thread appends to the one queue, which is atomic, so a command reaches all of its workers or
none, and all workers see one order. A request has a *ticket*, under which its replies gather.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.sites import user_site
from pdev_core.model.groups import Group, Worker
from pdev_core.model.values import ids
from pdev_core.runtime.caller.connections import Connections, Replies, frame_of
from pdev_core.runtime.caller.process import LocalWorker
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.protocol import (
    FREE,
    MARK,
    NO_GROUP,
    REQUEST,
    SPIN_SECONDS,
    Command,
    Operand,
    Packed,
    constants,
    plain_code,
)
from pdev_core.runtime.system import cores, linux
from pdev_core.runtime.system.interrupts import is_collecting, shield

# In estimated seconds of work. Batches grow while the caller runs ahead, and start small again
# after each wait, so that workers start soon and are then interrupted seldom.
_FIRST_BATCH, _LARGEST_BATCH = 0.001, 0.032
_AT_ONCE = 1e-9  # a limit that any op passes
_MARK_EVERY, _MOST_QUEUED = 0.25, 0.75
# Bytes that wait here for room in a worker's connection. A second of small ops is megabytes, which
# malloc would keep after the worker had caught up.
_MOST_UNSENT = 256 << 10
_SPREAD_EVERY = 0.002  # seconds for each worker, which is a hundred times what a look costs

PING = plain_code("synchronize", REQUEST, bool)


class Controller(Connections):
    def __init__(self) -> None:
        super().__init__()
        self.queue: deque[Packed] = deque()
        # Ops add to `work`, and call `pace` past `limit`. A flush leaves it alone, or the thread
        # that flushes for the caller would keep a steady caller from ever being held back.
        self.work = 0.0
        self.limit = self._batch = 0.0
        self.activity = threading.Lock()  # released to wake the thread that flushes for the caller
        self.waiters: list[None] = []
        self._cancelled: dict[int, Sequence[Worker]] = {}
        # A mark is a ping behind so much work, whose answer says that the work is done.
        self._marks: deque[tuple[int, Sequence[Worker], float]] = deque()
        self._unmarked = 0.0
        self._next_spread = 0.0

    # The queue

    def enqueue(self, *commands: Command) -> None:
        """Queue commands in one step, which neither another thread nor Ctrl-C can split."""
        self.queue.extend([command[:] for command in commands])

    def flush(self) -> None:
        with shield, self.lock:
            self._flush()

    def flush_if_quiet(self) -> None:
        """Ask the caller to flush at its next op, and flush for it if none has come since.

        Pickling batch after batch here would fragment this thread's malloc arena by megabytes.
        """
        if self.queue:
            if self.limit > _AT_ONCE:
                self.limit = _AT_ONCE
            else:
                self.flush()

    def _count_work(self) -> None:
        self._unmarked += self.work
        self.work = 0.0

    def _flush(self) -> None:
        take = self.queue.popleft
        commands = [take() for _ in range(len(self.queue))]
        if is_collecting():  # A `__del__` that is yet to run may need what these free.
            self.queue.extend([command for command in commands if command[1] == FREE])
            commands = [command for command in commands if command[1] != FREE]
        self.send_commands(commands)

    def ping(
        self, workers: Sequence[Worker], code: bytes = PING, arguments: Sequence[Any] = ()
    ) -> int:
        """Ask workers to answer once they have done all that is queued. Returns the ticket."""
        with shield, self.lock:
            self._flush()
            ticket = next(ids)
            self.replies[ticket] = {}
            command = Command(NO_GROUP, code, ticket, constants(*arguments))
            self.send(workers, frame_of(NO_GROUP, [command[:]]))
        return ticket

    def pace(self, timeout: float | None) -> None:
        """Send a full batch, and wait if the workers are a second, or many bytes, behind."""
        if not self.limit:  # the first op after a quiet spell
            self.limit = self._batch = _FIRST_BATCH
            with shield, self.lock:
                if self.activity.locked():
                    self.activity.release()
            if self.work <= self.limit:
                return
        self.limit = self._batch = min(2 * self._batch, _LARGEST_BATCH)
        with shield, self.lock:
            self._count_work()
            self._flush()
            groups = [self.groups[number] for number in self.touched if number in self.groups]
            workers = list({worker for group in groups for worker in group.workers})
            is_backed_up = any(map(_is_backed_up, workers))
            if self._unmarked < _MARK_EVERY and not is_backed_up:
                return
            self._marks.append((self.ping(workers, MARK), workers, self._unmarked))
            self._unmarked = 0.0
            self.touched.clear()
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

    # Requests

    def expect(self, ticket: int) -> Replies:
        return self.replies.setdefault(ticket, {})

    def forget(self, ticket: int) -> None:
        self.replies.pop(ticket, None)

    def ask(
        self, group: Group, code: bytes, operands: Sequence[Operand], timeout: float | None
    ) -> list[Any]:
        """Run a request on each worker of a group. Returns their replies, failures among them."""
        ticket, workers = next(ids), group.workers
        try:
            replies = self.replies[ticket] = {}
            self.queue.append((group.number, code, ticket, operands, user_site(2)))
            self.wait(workers, replies, lambda: len(replies) == len(workers), timeout)
        finally:
            self.replies.pop(ticket, None)
        return [replies[worker] for worker in workers]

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
                self._batch = _FIRST_BATCH
                self.limit = self.limit and _FIRST_BATCH
                started = time.monotonic()
                while not done():
                    if time.monotonic() - started > SPIN_SECONDS:
                        self._sleep_until(workers, replies, done, timeout, all_must_live)
                    elif not self.poll(0):
                        linux.yield_core()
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
        self.limit = 0.0  # the housekeeper sleeps too: each waking takes a core from a worker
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
            if now > self._next_spread:
                self._next_spread = now + _SPREAD_EVERY * len(workers)
                with self.lock:
                    living = [w for w in workers if w.ready and w.fate is None]
                    cores.spread([w.pid for w in living if w.is_on_this_machine])
            # Short naps at first, since another thread may take in the reply that we wait for.
            growth = 2 if len(self.waiters) == 1 else 0.25
            if not self.poll(min(0.001 + growth * (now - began), 0.02)):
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
