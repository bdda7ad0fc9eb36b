"""Messages over a connection. The caller's end never blocks, so a stuck worker cannot stop it."""

import functools
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

_PREFIX = 8


def framed(payload: bytes) -> bytes:
    return len(payload).to_bytes(_PREFIX, "little") + payload


class Channel:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.fd: int = connection.fileno()
        self._read: Callable[[int], bytes] = functools.partial(os.read, self.fd)
        self._write: Callable[[Any], int] = functools.partial(os.write, self.fd)
        if isinstance(connection, socket.socket):  # On Windows a socket is no file.
            self._read, self._write = connection.recv, connection.send
        self.unsent: deque[bytes | memoryview] = deque()
        self._unread = bytearray()
        self._arrived = b""  # It waits here if there was no memory to add it to the rest.

    def send(self, frame: bytes | memoryview) -> None:
        self.unsent.append(frame)
        self.push()

    def push(self) -> None:
        """Write as much as the connection takes."""
        unsent = self.unsent
        while unsent:
            try:
                written = self._write(unsent[0])
            except BlockingIOError:
                return
            except OSError:
                unsent.clear()  # the next read reports that the other side has gone
                return
            if written == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = memoryview(unsent[0])[written:]

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError when the other side has gone."""
        # Only a large message gets large reads: for a backlog of small ones they fragment the heap.
        is_large = self._unread and int.from_bytes(self._unread[:_PREFIX], "little") >> 18
        try:
            data = self._arrived or self._read(1 << (20 if is_large else 16))
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise EOFError
        unread, self._arrived = self._unread, data
        if not unread and len(data) == _PREFIX + int.from_bytes(data[:_PREFIX], "little"):
            messages, self._arrived = [data[_PREFIX:]], b""
            return messages
        before, start, found = len(unread), 0, []
        unread += data
        try:
            while len(unread) >= start + _PREFIX:
                end = start + _PREFIX + int.from_bytes(unread[start : start + _PREFIX], "little")
                if len(unread) < end:
                    break
                found.append(unread[start + _PREFIX : end])
                start = end
        except MemoryError:
            del unread[before:]
            raise
        self._arrived = b""
        del unread[:start]
        return found
