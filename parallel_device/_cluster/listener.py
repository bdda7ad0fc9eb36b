"""A listening socket that accepts only peers that hold its key, and never blocks."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from parallel_device._cluster import handshake
from parallel_device._cluster.events import Events

_HANDSHAKE_SECONDS = 5.0


@dataclass
class _Handshake:
    challenge: bytes
    deadline: float
    answer: bytes = b""


class Listener:
    """`admit` gets each connection that has passed the handshake, and the label that it sent.

    At most `capacity` may be in the handshake at once. One more drops the oldest.
    """

    def __init__(
        self,
        events: Events,
        listening: socket.socket,
        key: bytes,
        admit: Callable[[socket.socket, bytes], None],
        label_bytes: int = 0,
        capacity: int = 256,
    ) -> None:
        self._events, self._socket, self._key, self._admit = events, listening, key, admit
        self._expected, self._capacity = handshake.ANSWER_BYTES + label_bytes, capacity
        self._pending: dict[socket.socket, _Handshake] = {}
        listening.setblocking(False)
        events.watch(listening.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:  # it has gone already
            return
        if len(self._pending) >= self._capacity:
            self._drop(next(iter(self._pending)))
        pending = _Handshake(handshake.new_secret(), time.monotonic() + _HANDSHAKE_SECONDS)
        self._pending[connection] = pending
        self._events.watch(connection.fileno(), partial(self._receive, connection))
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.send(handshake.GREETING + pending.challenge)
        except OSError:
            self._drop(connection)

    def _receive(self, connection: socket.socket) -> None:
        pending = self._pending[connection]
        try:
            data = connection.recv(self._expected - len(pending.answer))
            if not data:
                raise handshake.Refused
            pending.answer += data
            if len(pending.answer) < self._expected:
                return
            answer = pending.answer[: handshake.ANSWER_BYTES]
            connection.send(handshake.countersign(self._key, pending.challenge, answer))
        except BlockingIOError:
            return
        except OSError:
            self._drop(connection)
        else:
            self._forget(connection)
            self._admit(connection, pending.answer[handshake.ANSWER_BYTES :])

    def _forget(self, connection: socket.socket) -> None:
        self._events.unwatch(connection.fileno())
        del self._pending[connection]

    def _drop(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()

    def drop_expired(self) -> None:
        for connection, pending in list(self._pending.items()):
            if time.monotonic() > pending.deadline:
                self._drop(connection)

    def close(self) -> None:
        for connection in list(self._pending):
            self._drop(connection)
        self._events.unwatch(self._socket.fileno())
        self._socket.close()
