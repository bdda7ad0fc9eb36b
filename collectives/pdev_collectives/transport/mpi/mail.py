"""`send` and `recv` over MPI, and how a `recv` learns that its message can never come.

A device that has waited long sends a *probe* to the one that it waits for, which passes it on if
it is waiting in a `recv` too. The wait is hopeless if the probe comes full circle, or reaches a
round that needs its origin, and at no step was a message on its way. Else it is sent home. Each
device has one probe out at most, and looks at those of others only while it waits itself.
"""

from __future__ import annotations

import functools
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from mpi4py import MPI

from pdev_collectives.transport.mail import Mail
from pdev_collectives.transport.mpi.waiting import Peers, never, pieces, wait, wait_all
from pdev_core.runtime.counts import counts
from pdev_core.runtime.worker import cancellation

# MPI's tags. The link uses 0, 4 and 5.
# A message is a first piece, which starts with its length, and more.
_FIRST, _MORE, _PROBE = 1, 2, 3
_LENGTH = 8
_FIRST_BYTES = 1 << 20


class _Probe(NamedTuple):
    path: tuple[int, ...]  # from its origin to the last device that passed it on
    taken: int  # by that device, from the one that gets the probe
    wait: int  # which of the origin's waits it is about
    rounds: int  # that the origin has entered
    hopeless: bool | None = None  # the verdict, on the way home


class MpiMail(Mail):
    def __init__(self, link: Peers) -> None:
        super().__init__(link)
        self._comm = link.comm
        self.sent = np.zeros(link.size, np.int64)
        self.due = np.zeros(link.size, np.int64)  # each peer's `sent`, when its function ended
        self._taken = np.zeros(link.size, np.int64)
        self._sending: deque[Any] = deque()  # requests, which keep their buffers
        self._inboxes: list[deque[tuple[bytearray, Any]]] = [deque() for _ in range(link.size)]
        self._status = MPI.Status()
        self._probing: list[Any] = []
        self._waits = 0
        self._probe_is_out = False

    def send(self, value: Any, target: int, tag: Any) -> None:
        # Under protocol 5, a read-only array would arrive read-only.
        data = memoryview(cloudpickle.dumps((tag, value), protocol=4))
        first = len(data).to_bytes(_LENGTH) + data[:_FIRST_BYTES]
        self._sending.append(self._comm.Isend(first, target, _FIRST))
        self._sending.extend(
            self._comm.Isend(x, target, _MORE) for x in pieces(data[_FIRST_BYTES:])
        )
        self.sent[target] += 1
        counts.bytes_exchanged += len(data)
        self.pump()

    def pump(self) -> bool:
        """Move messages along, which MPI does only when asked. Returns whether any has moved."""
        moved, status = False, self._status
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
            moved = True
        while message := self._comm.Improbe(MPI.ANY_SOURCE, _FIRST, status):
            data = bytearray(status.Get_count())
            self._inboxes[status.Get_source()].append((data, message.Irecv(data)))
            moved = True
        return moved

    def _next(self, source: int) -> tuple[Any, Any] | None:
        self._waits += 1
        data = self._take(source, functools.partial(self._is_hopeless, source))
        return None if data is None else pickle.loads(data)

    def _take(self, source: int, give_up: Callable[[], bool] = never) -> bytearray | None:
        comm, inbox = self._comm, self._inboxes[source]
        while not inbox:
            if not wait(self.pump, give_up=give_up):
                return None
        data, request = inbox.popleft()
        wait_all([request], len(data))
        length = int.from_bytes(data[:_LENGTH])
        del data[:_LENGTH]
        if length > _FIRST_BYTES:
            data, first = bytearray(length), data
            data[:_FIRST_BYTES] = first
            rest = pieces(memoryview(data)[_FIRST_BYTES:])
            wait_all([comm.Irecv(piece, source, _MORE) for piece in rest], length)
        self._taken[source] += 1
        return data

    def _leftovers(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        # All are taken before any is unpickled, which may fail, since their senders wait for that.
        sources = np.repeat(np.arange(self._link.size), self.due - self._taken).tolist()
        left: list[Any] = [self._take(source) for source in sources]
        while self._sending:
            wait(self.pump)
        return zip(sources, map(pickle.loads, left))

    # Probes

    def _is_hopeless(self, source: int) -> bool:
        cancellation.check()
        if not self._probe_is_out:
            self._probe_is_out = True
            self._pass_on(_Probe((), 0, self._waits, self._link.count), source)
        return self.answer_probes(source)

    def answer_probes(self, source: int | None = None) -> bool:
        """While waiting for `source`, or in a round. Returns whether the former is hopeless."""
        hopeless = False
        while message := self._comm.improbe(tag=_PROBE):
            probe = message.recv()
            if probe.hopeless is not None:
                self._probe_is_out = False
                hopeless = probe.hopeless and source is not None and probe.wait == self._waits
            elif self.sent[probe.path[-1]] != probe.taken:
                self._send_home(probe, False)
            elif source is None:
                self._send_home(probe, self._link.count > probe.rounds)
            elif self._link.rank in probe.path:
                self._send_home(probe, True)
            else:
                self._pass_on(probe, source)
        return hopeless

    def settle_probes(self) -> None:
        """All devices call this, and then no probe is on its way."""

        def is_home() -> bool:
            self.answer_probes()
            return not self._probe_is_out

        wait(is_home)
        all_are_home = self._comm.Ibarrier().Test
        wait(lambda: is_home() and all_are_home())
        wait_all(self._probing)

    def _pass_on(self, probe: _Probe, source: int) -> None:
        path, taken = (*probe.path, self._link.rank), int(self._taken[source])
        self._post(probe._replace(path=path, taken=taken), source)

    def _send_home(self, probe: _Probe, hopeless: bool) -> None:
        self._post(probe._replace(hopeless=hopeless), probe.path[0])

    def _post(self, probe: _Probe, target: int) -> None:
        self._probing = [request for request in self._probing if not request.Test()]
        self._probing.append(self._comm.isend(probe, target, _PROBE))
