"""A listening socket that lets in only those who hold its key, and never waits for anyone."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from parallel_device._cluster import handshake
from parallel_device._cluster.events import Events

_PATIENCE_SECONDS = 5.0


@dataclass
class _Stranger:
    challenge: bytes
    deadline: float
    answer: bytes = b""


class Door:
    """`admit` gets each connection that has passed the handshake, and the label that it sent.

    At most `room` may be in the handshake at once: another one pushes out the oldest.
    """

    def __init__(
        self,
        events: Events,
        listener: socket.socket,
        key: bytes,
        admit: Callable[[socket.socket, bytes], None],
        label_bytes: int = 0,
        room: int = 256,
    ) -> None:
        self._events, self._listener, self._key, self._admit = events, listener, key, admit
        self._expected, self._room = handshake.ANSWER_BYTES + label_bytes, room
        self._strangers: dict[socket.socket, _Stranger] = {}
        listener.setblocking(False)
        events.watch(listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # it has gone already
            return
        if len(self._strangers) >= self._room:
            self._drop(next(iter(self._strangers)))
        stranger = _Stranger(handshake.new_secret(), time.monotonic() + _PATIENCE_SECONDS)
        self._strangers[connection] = stranger
        self._events.watch(connection.fileno(), partial(self._hear, connection))
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.send(handshake.GREETING + stranger.challenge)
        except OSError:
            self._drop(connection)

    def _hear(self, connection: socket.socket) -> None:
        stranger, proof = self._strangers[connection], None
        try:
            data = connection.recv(self._expected - len(stranger.answer))
            stranger.answer += data
            if len(stranger.answer) == self._expected:
                answer = stranger.answer[: handshake.ANSWER_BYTES]
                proof = handshake.countersign(self._key, stranger.challenge, answer)
            elif data:
                return
            if proof:
                connection.send(proof)
        except BlockingIOError:
            return
        except OSError:
            proof = None
        if proof:
            self._forget(connection)
            self._admit(connection, stranger.answer[handshake.ANSWER_BYTES :])
        else:
            self._drop(connection)

    def _forget(self, connection: socket.socket) -> None:
        self._events.unwatch(connection.fileno())
        del self._strangers[connection]

    def _drop(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()

    def drop_the_slow(self) -> None:
        for connection, stranger in list(self._strangers.items()):
            if time.monotonic() > stranger.deadline:
                self._drop(connection)

    def close(self) -> None:
        for connection in list(self._strangers):
            self._drop(connection)
        self._events.unwatch(self._listener.fileno())
        self._listener.close()
