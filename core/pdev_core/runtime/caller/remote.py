"""The caller's handle on a cluster's workers.

It has one connection, to the cluster's *hub*, which passes each message on. So a batch of commands
is written once, however many workers it is for. A message there is a kind, a number and a body.
"""

from __future__ import annotations

import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pdev_core.base.errors import ClusterError, DeviceLostError, Error
from pdev_core.model.groups import Worker
from pdev_core.model.names import task_name
from pdev_core.runtime.caller.output import Output
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.channel import Channel, framed
from pdev_core.runtime.worker.cancellation import TICKET_BYTES

# The number is a rank. For COMMANDS it is the length of the audience, which starts the body.
COMMANDS, CANCEL, MESSAGE, STDOUT, STDERR, LOST, HEARTBEAT = range(7)
HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 7.0  # after which the other side counts as cut off

_HEADER = struct.Struct("<BI")


def envelope(kind: int, number: int = 0, *body: Any) -> bytes:
    return framed(b"".join([_HEADER.pack(kind, number), *body]))


def open_envelope(message: Any) -> tuple[int, int, memoryview]:
    kind, number = _HEADER.unpack_from(message)
    return kind, number, memoryview(message)[_HEADER.size :]


def audience_of(workers: Iterable[Worker]) -> bytes:
    """One bit for each rank."""
    bits = sum(1 << worker.address for worker in workers)
    return bits.to_bytes(-(-bits.bit_length() // 8), "little")


def ranks_in(audience: bytes) -> list[int]:
    bits = int.from_bytes(audience, "little")
    return [rank for rank in range(bits.bit_length()) if bits >> rank & 1]


class RankFacts(NamedTuple):
    """What a server says of each of its ranks."""

    pid: int
    pid_space: str
    threads: int
    memory: int


class RemoteWorker(Worker):
    hub: Hub

    def __init__(self, hub: Hub, name: str, rank: int, facts: RankFacts) -> None:
        super().__init__(name, facts.threads)
        self.hub, self.address, self.pid, self.usual_threads = hub, rank, facts.pid, facts.threads
        self.is_on_this_machine = facts.pid_space == linux.pid_space()
        self.ready = True
        self.outputs = (Output("stdout", name), Output("stderr", name))

    def cancel(self, ticket: int) -> None:
        body = ticket.to_bytes(TICKET_BYTES, sys.byteorder)
        self.hub.send(envelope(CANCEL, self.address, body))

    def end_output(self) -> None:
        for output in self.outputs:
            output.end_line()

    def lost_error(self) -> Error:
        return self.hub.error()


class Hub:
    """`how_it_ended` asks the launcher, if any."""

    def __init__(
        self,
        connection: Any,
        first_task: int,
        ranks: Sequence[RankFacts],
        how_it_ended: Callable[[], str | None],
    ) -> None:
        self.channel = Channel(connection)
        self.workers = [
            RemoteWorker(self, task_name(first_task + rank), rank, facts)
            for rank, facts in enumerate(ranks)
        ]
        self.memory = max(facts.memory for facts in ranks)
        self.span = " to ".join(dict.fromkeys([self.workers[0].name, self.workers[-1].name]))
        self.ended = False
        self.detached = False  # on purpose
        self._how_it_ended = how_it_ended
        self._first_lost: RemoteWorker | None = None
        self._heard = self._told = time.monotonic()

    def send(self, frame: bytes) -> None:
        if not self.ended:
            self.channel.send(frame)

    def receive(self) -> Iterator[tuple[Worker, memoryview]]:
        """The workers' messages, with their output shown. Raises EOFError at the cluster's end."""
        self._heard = time.monotonic()
        for kind, rank, body in map(open_envelope, self.channel.receive()):
            if kind == MESSAGE:
                yield self.workers[rank], body
            elif kind in (STDOUT, STDERR):
                self.workers[rank].outputs[kind - STDOUT].show(bytes(body))
            elif kind == LOST:
                self._first_lost = self.workers[rank]
                raise EOFError

    def beat(self) -> None:
        if time.monotonic() - self._told > HEARTBEAT_SECONDS and not self.channel.unsent:
            self._told = time.monotonic()
            self.send(envelope(HEARTBEAT))

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard > SILENCE_SECONDS

    def end(self) -> None:
        self.ended = True
        self.channel.unsent.clear()
        self.channel.connection.close()
        for worker in self.workers:
            worker.fate = "was lost with its cluster"

    def error(self) -> Error:
        if self.detached:
            return ClusterError(
                f"the cluster of {self.span} is closed, and its tensors are gone. Call pdev.launch "
                "or pdev.connect again, and read what you need before close()."
            )
        remedy = "Call pdev.launch or pdev.connect again, and restore a checkpoint."
        lost = self._first_lost
        if lost is None:
            return DeviceLostError(
                f"the connection to {self.span} was cut, and their tensors are lost. {remedy}"
            )
        how = self._how_it_ended() or "ended or was cut off (its launcher's log says how)"
        return lost.outputs[1].with_crash_report(
            DeviceLostError(
                f"{lost.name} (pid {lost.pid}) {how}, which ends its whole cluster. {remedy}"
            )
        )
