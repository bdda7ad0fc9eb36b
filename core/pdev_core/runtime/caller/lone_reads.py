"""Reading a small replicated value from one worker, while the others sleep on.

A wait must raise every failure so far, which usually takes an answer from each worker. But
replicated work fails on all of them or on none. So while a group is *in step*, which means that all
its workers have answered and have since had only replicated work, the first speaks for all. The
others are *owed* that work, and get it later in one batch.
"""

from __future__ import annotations

import os
import pickle
import time
from typing import Any

from pdev_core.model.groups import Group
from pdev_core.model.values import ids, is_replicated
from pdev_core.runtime.caller.connections import Command, Connections
from pdev_core.runtime.caller.process import Worker
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.hatch import PATIENCE, Hatch
from pdev_core.runtime.system.channel import framed
from pdev_core.runtime.worker.loop import SPIN_SECONDS

_MOST_OWED = 1000  # commands
_NO_SITE = "", 0


class LoneReads:
    """Call its methods under the shield and the lock."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.owed: list[Command] = []
        self._creditor: Group | None = None
        self.is_busy = False  # reading value after value, each of which takes the queue along

    def read(self, group: Group, commands: list[Command], code: bytes, operands: Any) -> Any:
        """Send the commands. Returns the reply to the request, or None if all must be asked."""
        connections, number, first = self._connections, group.number, group.workers[0]
        if self._creditor is not group:
            self.pay()
            self._creditor, connections.hatch_open_until = group, 0.0
        if connections.in_step is not group or not _are_replicated(commands, number):
            self.pay()
            connections.send_commands(commands)
            return None
        ticket = next(ids)
        batch = pickle.dumps((number, [*commands, (number, code, ticket, operands, _NO_SITE)]), 5)
        now = time.monotonic()
        hatch = first.hatch if now < connections.hatch_open_until else None
        if hatch is None or not hatch.put(batch):
            hatch = None
            connections.send_to(first, framed(batch))
        # The rest is done while the worker is at it.
        connections.in_step, connections.hatch_open_until = group, 0.0
        self.owed += commands
        self.is_busy = len(self.owed) < _MOST_OWED
        message = hatch and hatch.take(PATIENCE)
        reply = message[2] if message else self._wait(first, hatch, ticket, now + SPIN_SECONDS)
        is_eventful = connections.reports.pending or connections.in_step is None  # by a death
        if reply is None or type(reply) is Failure or is_eventful:
            connections.in_step = None
            return None
        connections.hatch_open_until = now + SPIN_SECONDS
        return reply

    def _wait(self, worker: Worker, hatch: Hatch | None, ticket: int, deadline: float) -> Any:
        connections = self._connections
        replies = connections.replies[ticket] = {}
        while not replies and time.monotonic() < deadline:
            if hatch and (message := hatch.take()):
                replies[worker] = message[2]
            elif not connections.poll(0):
                os.sched_yield()
        if worker.hatch is not None:
            worker.hatch.take()  # an earlier reply that came too late
        return connections.replies.pop(ticket).get(worker)

    def pay(self) -> None:
        """Send the other workers what they are owed, which leaves their group in step."""
        if self.owed:
            connections, group, owed, self.owed = self._connections, self._creditor, self.owed, []
            assert group is not None
            in_step = connections.in_step
            connections.touched.add(group.number)
            connections.send(group.workers[1:], framed(pickle.dumps((group.number, owed), 5)))
            connections.in_step = in_step


def _are_replicated(commands: list[Command], route: int) -> bool:
    for command in commands:
        if command[0] != route:
            return False
        if len(command) > 2 and not (type(command[2]) is int and is_replicated(command[2])):
            return False
    return True
