"""One worker's end of the MPI transport.

A round is one all-to-all of fixed *slots*, so it matches whatever the peers are doing. A slot has
a header, and room for a small message. Anything more is sent only once a round has shown that all
make the same call and have the memory for it, and nothing between there and its arrival may raise.
MPI only moves bytes: `fold` does the arithmetic, so the bits are those of the other transport.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.link import Letter, Reduce, Transport, is_small
from pdev_collectives.transport.mpi.buffers import Large, bytes_of, empty, enclose, open_enclosed
from pdev_collectives.transport.mpi.mail import MpiMail
from pdev_collectives.transport.mpi.neighbours import Neighbours
from pdev_collectives.transport.mpi.reduction import all_reduce_large
from pdev_collectives.transport.mpi.waiting import Peers, pieces, wait, wait_all
from pdev_core.base.arrays import Array, decode
from pdev_core.model.link import AMONG_NEIGHBOURS
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.worker import here

T = TypeVar("T")

_SIGNATURE, _LENGTH, _MAIL_SENT, _HAS_LARGE = range(4)  # the words of a header
_HEADER_BYTES = 32
_ROUND_TAG = 4
_FEW = 8  # ranks. Among more, MPI's own all-to-all needs fewer messages than one for each peer.
_QUICK_TESTS = range(20)  # They take a few microseconds, in which a peer that is in step arrives.


def _room_for(parts: Sequence[Array | Large], axis: int) -> tuple[Array, list[Array]]:
    """An empty array that is these parts joined, and the place of each in it."""
    lengths = [part.shape[axis] for part in parts]
    shape = list(parts[0].shape)
    shape[axis] = sum(lengths)
    whole = empty(tuple(shape), np.result_type(*{part.dtype for part in parts}))
    return whole, np.split(whole, np.cumsum(lengths[:-1], dtype=np.intp), axis)


class MpiLink(Peers):
    mail: MpiMail
    pays_for_each_copy = True

    def __init__(self, comm: Any, names: Sequence[str]) -> None:
        super().__init__(comm.rank, names)
        self.comm = comm
        self.users_comm = comm.Dup()
        self.mail = MpiMail(self)
        slot = max(128, min(1024, (16 << 10) // self.size // 32 * 32))
        self._out, self._in = np.zeros((2, self.size, slot), np.uint8)
        self._headers_out, self._headers_in = (
            slots[:, :_HEADER_BYTES].view(np.int64).T for slots in (self._out, self._in)
        )
        self._signatures_out, self._signatures_in = (
            self._headers_out[_SIGNATURE],
            self._headers_in[_SIGNATURE],
        )
        self._buffers = [self._out.data, MPI.BYTE], [self._in.data, MPI.BYTE]
        self._standing = [  # Requests that are set up once take half the time of an all-to-all.
            post(slots[peer], peer, _ROUND_TAG)
            for post, slots in ((comm.Recv_init, self._in), (comm.Send_init, self._out))
            for peer in range(self.size if self.size <= _FEW else 0)
        ]
        self._start = functools.partial(MPI.Prequest.Startall, self._standing)
        self._test = functools.partial(MPI.Request.Testall, self._standing)
        self._room = slot - _HEADER_BYTES
        self._neighbours = Neighbours(self)

    def start_command(self) -> None:
        if self.reach & AMONG_NEIGHBOURS:
            self._neighbours = Neighbours(self)  # All of its edges are open.
        self.begin()

    def begin(self) -> None:
        super().begin()
        if self.reach & AMONG_NEIGHBOURS:
            self._neighbours.begin()

    def withdraw(self, error: BaseException) -> None:
        if self.reach & AMONG_NEIGHBOURS:
            failure = here.current_member().failure_of(error)
            self._neighbours.withdraw(failure)
            if not (self.owes_round or self.is_last):  # The peers have gone on to the next one.
                self._neighbours.begin()
                self._neighbours.withdraw(failure)
        if self.reach != AMONG_NEIGHBOURS:
            super().withdraw(error)

    def exchange_nearby(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        self.count_sent(letters)
        self.owes_round = False
        return read(self._neighbours.exchange(letters))

    def arrive(self, signature: int) -> bool:
        if self.reach & AMONG_NEIGHBOURS:
            self._neighbours.greet()
        self.owes_round = False
        self.count += 1
        self._signatures_out.fill(signature)
        if self._standing:
            self._start()
            done: Callable[[], bool] = self._test
        else:
            done = self.comm.Ialltoall(*self._buffers).Test
        for _ in _QUICK_TESTS:
            if done():
                break
        else:
            wait(done, 0, self.mail.pump, self.mail.answer_probes)
        signatures: list[int] = self._signatures_in.tolist()
        return signatures.count(signature) == self.size

    def finish(self, failure: Failure | None) -> None:
        self._headers_out[_MAIL_SENT] = self.mail.sent
        super().finish(failure)
        self.mail.due[:] = self._headers_in[_MAIL_SENT]

    def free(self) -> None:
        """All ranks call this. Nothing may be on its way: it would reach the next communicator
        that gets the same number. So one on which the user has left a message is kept for ever."""
        self.mail.settle_probes()
        for request in self._standing:
            request.Free()
        self.comm.Free()
        if self.users_comm and not self.users_comm.Iprobe():
            self.users_comm.Free()

    # Pickled messages

    def _write(self, messages: list[bytes], has_large: bool = False) -> None:
        """Fill the next round's slots with the messages that fit, and the lengths of all."""
        self._headers_out[_LENGTH] = list(map(len, messages))
        self._headers_out[_HAS_LARGE] = has_large
        for slot, message in zip(self._out, messages):
            if len(message) <= self._room:
                slot.data[_HEADER_BYTES : _HEADER_BYTES + len(message)] = message

    def _read(self, messages: list[bytes]) -> list[Any]:
        """After the round: deliver the rest of `messages`, and return those for this device."""
        received: list[Any] = []
        incoming = []
        for source, length in enumerate(self._headers_in[_LENGTH].tolist()):
            if length <= self._room:
                received.append(self._in[source].data[_HEADER_BYTES:])
            else:
                received.append(bytearray(length))
                incoming.append((source, received[-1]))
        outgoing = [pair for pair in enumerate(messages) if len(pair[1]) > self._room]
        self.transfer(outgoing, incoming)
        self.owes_round = any(self._headers_in[_HAS_LARGE].tolist())
        return list(map(pickle.loads, received))

    def share(self, signature: int, message: Any) -> list[Any]:
        messages = [pickle.dumps(message)] * self.size
        self._write(messages)
        self.arrive(signature)
        return self._read(messages)

    def _announce(self, call: Call, letters: Sequence[Letter]) -> list[list[Any]]:
        """Each device's enclosed letter to this one. If any array is large, a round is now due."""
        self.count_sent(letters)
        distinct = {id(letter): letter for letter in letters}
        enclosed = {key: list(map(enclose, letter)) for key, letter in distinct.items()}
        pickled = {key: pickle.dumps(letter) for key, letter in enclosed.items()}
        messages = [pickled[id(letter)] for letter in letters]
        self._write(messages, any(Large in map(type, letter) for letter in enclosed.values()))
        self.meet(call)
        return self._read(messages)

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        own = letters[self.rank]
        announced = self._announce(call, letters)
        got: list[Letter] = [
            own if source == self.rank else list(map(open_enclosed, letter))
            for source, letter in enumerate(announced)
        ]
        if not self.owes_round:
            return read(got)
        incoming = [
            (source, bytes_of(array))
            for source, letter in enumerate(got)
            for array, enclosed in zip(letter, announced[source])
            if source != self.rank and type(enclosed) is Large
        ]
        large = [
            (target, array)
            for target, letter in enumerate(letters)
            for array in letter
            if target != self.rank and array is not None and not is_small(array)
        ]
        distinct = {id(array): array for _, array in large}
        flat = {key: bytes_of(np.ascontiguousarray(array)) for key, array in distinct.items()}
        self.meet(call)
        self.transfer([(target, flat[id(array)]) for target, array in large], incoming)
        return read(got)

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        """Each large part is broadcast, straight into the result if it lies there in one piece."""
        columns = zip(*self._announce(call, [letter] * self.size))
        results, broadcasts, late = [], [], []
        for own, column in zip(letter, columns):
            parts = {
                source: part if type(part) is Large else decode(part)
                for source, part in enumerate(column)
                if part is not None
            }
            if Large not in map(type, column):
                results.append(np.concatenate(list(parts.values()), axis))
                continue
            result, places = _room_for(list(parts.values()), axis)
            results.append(result)
            for (source, part), place in zip(parts.items(), places):
                if not isinstance(part, Large):
                    place[...] = part
                    continue
                if not place.flags.c_contiguous:
                    late.append((place, empty(place.shape, place.dtype)))
                    place = late[-1][1]
                if source == self.rank:
                    place[...] = own
                broadcasts.append((source, bytes_of(place)))
        if self.owes_round:
            self.meet(call)
            requests = [
                self.comm.Ibcast(x, root) for root, data in broadcasts for x in pieces(data)
            ]
            wait_all(requests, sum(len(data) for _, data in broadcasts))
            for place, array in late:
                place[...] = array
        return results

    # Reductions

    def slots_for_bytes(self, side: int) -> tuple[Array, Array]:
        return self._out[:, _HEADER_BYTES:], self._in[:, _HEADER_BYTES:]

    def large_reduction(self, call: Call, arrays: Sequence[Array], op: str) -> Reduce:
        if any(array.dtype.kind not in "biufcmM" for array in arrays):
            return functools.partial(Transport.all_reduce, self, op=op)
        return functools.partial(all_reduce_large, self, call, op=op)
