"""The caller's connections to its workers and to clusters' hubs: commands out, and messages in."""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pdev_core.base.errors import Error
from pdev_core.model.groups import Group, Worker
from pdev_core.runtime.caller import watchers
from pdev_core.runtime.caller.output import PipedOutput
from pdev_core.runtime.caller.process import LocalWorker
from pdev_core.runtime.caller.remote import COMMANDS, Hub, RemoteWorker, audience_of, envelope
from pdev_core.runtime.caller.reports import Reports
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import Message, Packed
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.channel import Channel, framed
from pdev_core.runtime.system.interrupts import runtime_lock, shield

Replies = dict[Worker, Any]

_route_of = operator.itemgetter(0)


def frame_of(number: int, commands: list[Packed]) -> bytes:
    return framed(pickle.dumps((number, commands), 5))


class Connections:
    def __init__(self) -> None:
        self.lock = runtime_lock
        self.reconcile: Callable[[Group], None]  # The collectives set it.
        self.groups: dict[int, Group] = {}  # the open ones
        self.touched: set[int] = set()  # the groups that have been sent commands of late
        self.replies: dict[int, Replies] = {}  # to each request that is still wanted
        self.reports = Reports()
        self._poller = linux.poller()
        self._sources: dict[int, tuple[LocalWorker, PipedOutput | None]] = {}
        self._hubs: dict[int, Hub] = {}

    # Going out

    def send_commands(self, commands: list[Packed]) -> None:
        for route, batch in itertools.groupby(commands, _route_of):
            number = route if type(route) is int else route[0]
            group = self.groups.get(number)
            if group is not None:
                self.touched.add(number)
                frame = frame_of(number, list(batch))
                if route is not number:
                    self.send_to(group.workers[route[1]], frame)
                elif type(first := group.workers[0]) is RemoteWorker:
                    self._send_through(first.hub, group.audience, frame)
                else:
                    self.send(group.workers, frame)

    def send(self, workers: Sequence[Worker], frame: bytes) -> None:
        remote: dict[Hub, list[Worker]] = {}
        for worker in workers:
            if worker.fate is not None:
                continue
            if type(worker) is LocalWorker:
                self._write(worker.channel, frame)
            elif isinstance(worker, RemoteWorker):
                remote.setdefault(worker.hub, []).append(worker)
        for hub, members in remote.items():
            self._send_through(hub, audience_of(members), frame)

    def send_to(self, worker: Worker, frame: bytes) -> None:
        if type(worker) is LocalWorker and worker.fate is None:
            self._write(worker.channel, frame)
        else:
            self.send([worker], frame)

    def _send_through(self, hub: Hub, audience: bytes, frame: bytes) -> None:
        if not hub.ended:
            self._write(hub.channel, envelope(COMMANDS, len(audience), audience, frame))

    def _write(self, channel: Channel, frame: bytes) -> None:
        channel.send(frame)
        if channel.unsent:
            self._poller.modify(channel.fd, linux.READABLE | linux.WRITABLE)

    # Coming in

    def watch(self, worker: LocalWorker) -> None:
        for fd, output in [(worker.channel.fd, None), *[(o.fd, o) for o in worker.outputs]]:
            self._sources[fd] = worker, output
            self._poller.register(fd, linux.READABLE)

    def watch_hub(self, hub: Hub) -> None:
        self._hubs[hub.channel.fd] = hub
        self._poller.register(hub.channel.fd, linux.READABLE)

    def bury(self, worker: Worker) -> None:
        """Take in the end of a worker that has ended, or is about to. A cluster's end together."""
        with shield, self.lock:
            if worker.fate is not None:
                return
            if type(worker) is LocalWorker:
                for fd in (worker.channel.fd, *[output.fd for output in worker.outputs]):
                    self._unwatch(fd)
                worker.reap()
            elif isinstance(worker, RemoteWorker):
                del self._hubs[worker.hub.channel.fd]
                self._poller.unregister(worker.hub.channel.fd)
                worker.hub.end()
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
        if event & linux.WRITABLE:
            self._push(worker.channel)
        try:
            messages = worker.channel.receive()
        except EOFError:
            self.bury(worker)
            return
        for message in messages:
            self._take(worker, pickle.loads(message))

    def _serve_hub(self, hub: Hub, event: int) -> None:
        if event & linux.WRITABLE:
            self._push(hub.channel)
        try:
            for worker, message in hub.receive():
                self._take(worker, pickle.loads(message))
        except EOFError:
            self.bury(hub.workers[0])

    def _push(self, channel: Channel) -> None:
        channel.push()
        if not channel.unsent:
            self._poller.modify(channel.fd, linux.READABLE)

    def _take(self, worker: Worker, message: Message) -> None:
        if message[0] == "reply":
            if message[1] in self.replies:  # else its wait was interrupted
                self.replies[message[1]][worker] = message[2]
        elif message[0] == "failure":
            self.reports.add_failure(worker, message[1])
        elif message[0] == "spoiled":
            with suppress(KeyError, Error):  # Its group has closed, or has lost a worker.
                self.reconcile(self.groups[message[1]])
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
                worker.end_output()

    # After a fork

    def renew_poller(self) -> None:
        """A fork shares it, and would wake for the workers of its parent and siblings."""
        self._poller = linux.poller()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's workers without touching them."""
        for worker, _ in self._sources.values():
            worker.close_pipes()
        for hub in self._hubs.values():
            hub.end()
        self._poller.close()
        for group in self.groups.values():
            group.steps.clear()
        self.groups.clear()
