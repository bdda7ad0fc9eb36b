"""The hub: a process beside rank 0 that stands between one caller at a time and all the ranks.

It is no MPI rank and runs no user's code, so it always answers, and it can say which rank has died.
It only passes bytes on, and unpickles nothing. Each rank has five connections to it, which take
the place of a local worker's five pipes. When the hub ends, their *lifelines* end the ranks.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

from parallel_device._cluster.contact import Contact
from parallel_device._cluster.events import Events
from parallel_device._cluster.handshake import keep_alive
from parallel_device._cluster.listener import Listener
from parallel_device._cluster.printing import Printing
from pdev_core.runtime.caller import remote
from pdev_core.runtime.caller.remote import envelope, open_envelope
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.channel import Channel, framed
from pdev_core.runtime.worker.cancellation import TICKET_BYTES

STREAMS = COMMANDS, _CANCELS, LIFELINE, _STDOUT, _STDERR = range(5)
LABEL = struct.Struct("<IB")  # a rank, and one of its streams

_TICK_SECONDS = 0.1
_START_SECONDS = 120.0  # The ranks have this long to connect, and then so has their launcher.
_END_SECONDS = 2.0
_MOST_UNSENT = 256  # Beyond this many messages, a rank that prints waits for the caller to read.

_ranks_in = lru_cache(4096)(remote.ranks_in)


class Plan(NamedTuple):
    """What rank 0 tells the hub. It goes as JSON by a pipe, since arguments would show the keys."""

    contact: str
    file: str | None  # None for a server that `launch` started
    callers_socket: int  # This and the next are descriptors of listening sockets.
    ranks_socket: int
    ranks_key: str
    parent: int  # rank 0's process
    welcome: dict[str, Any]  # what each caller is told

    def remove_file(self) -> None:
        if self.file is not None:
            Contact.from_json(self.contact).remove(self.file)


class _Hub:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._size = plan, len(plan.welcome["ranks"])
        self._events, self._printing = Events(), Printing(self._show)
        self._streams: dict[tuple[int, int], socket.socket] = {}
        self._ranks: list[Channel] = []
        self._caller: Channel | None = None
        self._waiting: dict[socket.socket, float] = {}  # When each waiting caller connected.
        self._callers = 0
        self._resetting: set[int] = set()  # These ranks are not yet done with the last caller.
        self._started = time.monotonic()  # When the wait for the ranks, or a caller, began.
        self._heard = self._told = self._started  # When the caller last sent and got a message.
        self._muted = False

    def run(self) -> None:
        self._gather_ranks()
        key = Contact.from_json(self._plan.contact).key
        listening = socket.socket(fileno=self._plan.callers_socket)
        listener = Listener(self._events, listening, key, self._queue)
        tick = 0.0
        while not self._has_served_its_launcher():
            self._events.serve(_TICK_SECONDS)
            self._choose_caller()
            self._throttle_printing()
            if time.monotonic() > tick:
                tick = time.monotonic() + _TICK_SECONDS
                listener.drop_expired()
                self._tick()
        self._end_ranks()

    def _has_served_its_launcher(self) -> bool:
        if self._plan.file is not None or self._caller is not None:
            return False
        return bool(self._callers) or self._is_late()

    def _is_late(self) -> bool:
        return time.monotonic() > self._started + _START_SECONDS

    def _tick(self) -> None:
        if time.monotonic() > self._told + remote.HEARTBEAT_SECONDS:
            self._tell(envelope(remote.HEARTBEAT))
        if not self._muted:
            self._printing.show_overdue()
        for rank in self._resetting:
            self._cancel(rank, (-self._callers).to_bytes(TICKET_BYTES, sys.byteorder, signed=True))

    def _write(self, channel: Channel, frame: Any) -> None:
        was_full = bool(channel.unsent)
        channel.send(frame)
        if channel.unsent and not was_full:
            self._events.poller.modify(channel.fd, select.EPOLLIN | select.EPOLLOUT)
        elif was_full and not channel.unsent:
            self._events.poller.modify(channel.fd, select.EPOLLIN)

    def _read(self, channel: Channel) -> list[Any]:
        if channel.unsent:
            channel.push()
            if not channel.unsent:
                self._events.poller.modify(channel.fd, select.EPOLLIN)
        return channel.receive()

    # The ranks

    def _gather_ranks(self) -> None:
        def admit(connection: socket.socket, label: bytes) -> None:
            self._streams[LABEL.unpack(label)] = connection

        listening = socket.socket(fileno=self._plan.ranks_socket)
        key = bytes.fromhex(self._plan.ranks_key)
        listener = Listener(self._events, listening, key, admit, LABEL.size, self._size + 256)
        while len(self._streams) < self._size * len(STREAMS):
            if os.getppid() != self._plan.parent or self._is_late():
                sys.exit(1)
            self._events.serve(_TICK_SECONDS)
            listener.drop_expired()
        listener.close()
        self._started = time.monotonic()
        for rank in range(self._size):
            self._ranks.append(Channel(self._streams[rank, COMMANDS]))
            self._events.watch(self._ranks[rank].fd, partial(self._hear_rank, rank))
            keep_alive(self._streams[rank, LIFELINE])
            self._events.watch(self._streams[rank, LIFELINE].fileno(), partial(self._lose, rank))
            for stream, kind in (_STDOUT, remote.STDOUT), (_STDERR, remote.STDERR):
                self._printing.watch(rank, kind, self._streams[rank, stream].fileno())
        printed = self._printing.events
        self._events.watch(printed.poller.fileno(), partial(printed.serve, 0))

    def _hear_rank(self, rank: int) -> None:
        try:
            messages = self._read(self._ranks[rank])
        except EOFError:
            self._lose(rank)
        if messages:
            self._printing.drain(rank)  # what was printed before a reply is shown before it
        for message in messages:
            if message:
                self._tell(envelope(remote.MESSAGE, rank, message))
            else:
                self._resetting.discard(rank)

    def _show(self, rank: int, kind: int, data: bytes) -> None:
        if self._caller is not None:
            self._tell(envelope(kind, rank, data))
        else:  # into the job's log, since nobody else will see it
            with suppress(OSError):
                os.write(2, data)

    def _cancel(self, rank: int, ticket: Any) -> None:
        with suppress(OSError):
            self._streams[rank, _CANCELS].send(ticket)

    def _lose(self, rank: int) -> NoReturn:
        """MPI cannot go on without a rank. Tell the caller which one went first, and end."""
        self._plan.remove_file()  # at once, since the next server may be starting
        self._printing.drain(rank)
        self._tell(envelope(remote.LOST, rank))
        if self._caller is not None:
            caller, connection = self._caller, self._caller.connection
            with suppress(OSError):
                connection.settimeout(_END_SECONDS)
                for frame in caller.unsent:
                    connection.sendall(frame)
                # Closing with input unread would reset the connection, and lose the last message.
                connection.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + _END_SECONDS
                while connection.recv(1 << 20) and time.monotonic() < deadline:
                    pass
        sys.exit(1)

    def _end_ranks(self) -> None:
        """A rank whose commands end leaves MPI in good order. Give each a moment for that."""
        deadline = time.monotonic() + _END_SECONDS
        self._tick()
        with suppress(OSError):
            for channel in self._ranks:
                channel.connection.shutdown(socket.SHUT_WR)
            for rank in range(self._size):
                self._streams[rank, LIFELINE].settimeout(max(0.001, deadline - time.monotonic()))
                self._streams[rank, LIFELINE].recv(1)

    # Callers

    def _queue(self, connection: socket.socket, label: bytes) -> None:
        self._waiting[connection] = time.monotonic()

    def _choose_caller(self) -> None:
        """A new caller waits until the present one is seen to live, or has gone."""
        for connection, came in list(self._waiting.items()):
            if self._caller is not None and time.monotonic() > self._heard + remote.SILENCE_SECONDS:
                self._drop_caller()
            if self._caller is not None and self._heard > came + remote.HEARTBEAT_SECONDS:
                self._refuse(connection, "another caller is attached to it")
            elif self._resetting and time.monotonic() > came + 2 * remote.SILENCE_SECONDS:
                late = min(self._resetting)
                self._refuse(connection, f"rank {late} is still busy for the last caller")
            elif self._caller is None and not self._resetting:
                del self._waiting[connection]
                self._caller, self._heard = Channel(connection), time.monotonic()
                self._callers += 1
                self._events.watch(self._caller.fd, self._hear_caller)
                self._tell(framed(json.dumps(self._plan.welcome).encode()))

    def _throttle_printing(self) -> None:
        muted = self._caller is not None and len(self._caller.unsent) > _MOST_UNSENT
        if muted != self._muted:
            self._muted = muted
            self._events.poller.modify(self._printing.events.poller, 0 if muted else select.EPOLLIN)

    def _refuse(self, connection: socket.socket, reason: str) -> None:
        del self._waiting[connection]
        with connection, suppress(OSError):
            connection.send(framed(json.dumps({"busy": reason}).encode()))

    def _tell(self, frame: bytes) -> None:
        self._told = time.monotonic()
        if self._caller is not None:
            self._write(self._caller, frame)

    def _hear_caller(self) -> None:
        assert self._caller is not None
        self._heard = time.monotonic()
        try:
            messages = self._read(self._caller)
        except EOFError:
            self._drop_caller()
            return
        for kind, number, body in map(open_envelope, messages):
            if kind == remote.COMMANDS:
                for rank in _ranks_in(bytes(body[:number])):
                    self._write(self._ranks[rank], body[number:])
            elif kind == remote.CANCEL:
                self._cancel(number, body)

    def _drop_caller(self) -> None:
        assert self._caller is not None
        self._events.unwatch(self._caller.fd)
        self._caller.connection.close()
        self._caller = None
        self._resetting.update(range(self._size))
        for channel in self._ranks:
            self._write(channel, framed(b""))


def main() -> None:
    plan = Plan(*json.load(sys.stdin))
    # Besides each rank's streams, it holds the connections that are still in the handshake.
    linux.allow_descriptors(1024 + len(plan.welcome["ranks"]) * (len(STREAMS) + 1))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _Hub(plan).run()
    finally:
        plan.remove_file()


if __name__ == "__main__":
    main()
