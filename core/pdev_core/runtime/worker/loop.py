"""A worker's loop: it runs the caller's commands, in order, until the caller goes."""

import ctypes
import os
import pickle
import select
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.shipping import ship
from pdev_core.base.sites import frames, site_in_plan, with_gradient
from pdev_core.runtime.protocol import MARK, REQUEST, SPIN_SECONDS, Message, Packed, Warned, decoded
from pdev_core.runtime.system import reserve
from pdev_core.runtime.system.channel import Channel, framed
from pdev_core.runtime.system.heap import TRIM_SECONDS, Block, heap
from pdev_core.runtime.worker import cancellation, here, observing
from pdev_core.runtime.worker.member import Member


def _new_backlog() -> Any:
    from pdev_core.runtime.worker.backlog import Backlog

    return Backlog()


class Loop:
    def __init__(self, connection: Any, after_caller: Callable[[], object]) -> None:
        self._after_caller = after_caller
        self._channel = Channel(connection)
        self._poller = select.poll()
        self._poller.register(self._channel.fd, select.POLLIN)
        self._sending = threading.Lock()
        self._backlog: Any = None  # It is made for the first large op, which may never come.
        self._warned: set[tuple[Any, ...]] = set()
        self._trim_malloc = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def send(self, message: Message) -> None:
        frame = framed(pickle.dumps(message))
        if message[0] == "reply":
            self._warned.clear()
        with self._sending:  # a user's threads may warn
            self._channel.send(frame)

    def show_warning(self, message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        if not here.is_busy() or Block.forked:
            return
        command, text, module = here.current_member().command, str(message), None
        # An op's warning belongs to the line that called it; a user's function has its own lines.
        if decoded(command.code).role != REQUEST or "numpy" in filename.split(os.sep):
            site = site_in_plan() or command.site
            text = text if text.endswith(with_gradient("", site)) else with_gradient(text, site)
        else:
            site = filename, line, "", 0
            owners = (x.f_globals for x in frames() if x.f_code.co_filename == filename)
            module = next(owners, {}).get("__name__")
        key = (text, category, site, command.site[3])
        if key not in self._warned and len(self._warned) < 1000:
            self._warned.add(key)
            self.send(("warning", Warned(text, ship(category), site, module, command.site[3])))

    def _wait(self) -> None:
        poll = self._poller.poll
        deadline = time.monotonic() + SPIN_SECONDS
        while not poll(0):
            os.sched_yield()
            if time.monotonic() > deadline:
                reserve.spending(heap.trim)
                busy = True
                while not poll(TRIM_SECONDS * 1000):
                    reserve.spending(heap.trim)
                    observing.hand_in(self.send)  # so that little is lost with this worker
                    if busy and self._trim_malloc is not None:
                        self._trim_malloc(0)
                    busy = False
                return

    def run(self) -> None:
        reserve.refill()
        self.send(("ready",))
        while True:
            if self._backlog and not self._poller.poll(self._backlog.patience):
                self._backlog.run()
            self._wait()
            for message in reserve.spending(self._channel.receive):
                if message:
                    self._execute(*reserve.spending(pickle.loads, message))
                else:
                    self._forget_caller()
            reserve.spending(heap.trim)

    def _execute(self, number: int, commands: list[Packed]) -> None:
        member = here.members.get(number) or self._add_member(number)
        is_waiting = bool(self._backlog)
        if is_waiting and commands[0][1] == MARK:
            self._backlog.run(may_wait=True)
        elif is_waiting or member.values.deferred or observing.observer is not None:
            return self._defer(member, commands)
        here.member = member
        if rest := member.execute(commands, may_wait=True):
            self._defer(member, rest)
        return None

    def _defer(self, member: Member, commands: Sequence[Packed]) -> None:
        if self._backlog is None:
            self._backlog = reserve.importing(_new_backlog)
        self._backlog.add(member, commands)

    def _forget_caller(self) -> None:
        """A cluster's caller has gone. An empty message says so, and is the answer too."""
        if self._backlog:  # Peers may be waiting in one of its collectives.
            self._backlog.run()
        for member in here.members.values():
            member.values.clear()
            member.values.deferred.clear()
        here.members.clear()
        self._backlog = None
        self._warned.clear()
        observing.forget_caller()
        cancellation.next_caller()
        self._after_caller()
        with self._sending:
            self._channel.send(framed(b""))

    def _add_member(self, number: int) -> Member:
        member = here.members[number] = (here.plugin.member if here.plugin else Member)(self.send)
        return member
