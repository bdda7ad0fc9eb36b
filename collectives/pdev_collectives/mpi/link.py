"""One worker's end of the MPI transport.

A round is one all-to-all of fixed *slots*, so it matches whatever the peers are doing. A slot has
a header, and room for a small message. Anything more is sent only once a round has shown that all
make the same call and have the memory for it, and nothing between there and its arrival may raise.
MPI only moves bytes: `fold` does the arithmetic, so the bits are those of the other transport.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from pdev_collectives.calls import Call
from pdev_collectives.folding import bound_fold, fold, result_dtype
from pdev_collectives.mpi.mail import MpiMail
from pdev_collectives.mpi.waiting import pieces, wait, wait_all
from pdev_collectives.transport import Letter, Link
from pdev_core.arrays import Array, Shape, decode, encode, split_lengths
from pdev_core.errors import ClusterError
from pdev_core.runtime.counts import counts
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.heap import heap

T = TypeVar("T")
# Where this device's arrays go in the slots, and what reduces each of them.
_Plan = tuple[Call, list[Array], list[Callable[[], Any]]]

_SIGNATURE, _LENGTH, _MAIL_SENT, _HAS_LARGE = range(4)  # the words of a header
_HEADER_BYTES = 32
_INLINE_BYTES = 16 << 10  # larger arrays are not pickled
_RECYCLED_BYTES = 1 << 20
_GATHERED_BYTES = 256 << 10  # from all devices together; more is reduced in shares
_SHARE_BYTES = 2 << 20  # that a device reduces at a time; less costs more in calls than it saves
_SPAN_BYTES = 64 << 20


def _is_small(array: Array) -> bool:
    return array.nbytes <= _INLINE_BYTES or array.dtype.hasobject


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _empty(shape: Shape, dtype: Any) -> Array:
    """Large arrays come from the heap, since fresh pages cost more than filling them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _RECYCLED_BYTES:
        return np.empty(shape, dtype)
    return heap.allocate(nbytes).array(shape, dtype)


def _enclose(array: Array | None) -> Any:
    """An array as a message has it. For a large one, that is a list of its shape and dtype."""
    if array is None:
        return None
    return encode(array) if _is_small(array) else [array.shape, array.dtype.str]


def _open(enclosed: Any) -> Any:
    """The array, or for a large one the place where it will arrive."""
    if type(enclosed) is list:
        return _empty(*enclosed)
    return None if enclosed is None else decode(enclosed)


@functools.lru_cache(256)
def _layout(rank: int, size: int, length: int, width: int, result_width: int) -> tuple[Any, ...]:
    """A device's share of a span, and the byte counts and offsets of what it sends to each peer,
    takes from each, and has of each one's result. Its own share goes nowhere."""
    lengths = np.array(split_lengths(length, size))
    starts, is_peer = lengths.cumsum() - lengths, np.arange(size) != rank
    layouts = [
        (lengths * is_peer * width, starts * width),
        (lengths[rank] * is_peer * width, lengths[rank] * np.arange(size) * width),
        (lengths * result_width, starts * result_width),
    ]
    share = slice(starts[rank], starts[rank] + lengths[rank])
    return share, *[(counts.tolist(), offsets.tolist()) for counts, offsets in layouts]


class MpiLink(Link):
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
        self._room = slot - _HEADER_BYTES
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def arrive(self, signature: int) -> bool:
        self.owes_round = False
        self.count += 1
        self._signatures_out.fill(signature)
        done = self.comm.Ialltoall(*self._buffers).Test
        if not done():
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
        self._transfer(outgoing, incoming)
        self.owes_round = any(self._headers_in[_HAS_LARGE].tolist())
        return list(map(pickle.loads, received))

    def _transfer(self, outgoing: list[tuple[int, Any]], incoming: list[tuple[int, Any]]) -> None:
        comm = self.comm
        requests = [comm.Irecv(x, source, 0) for source, data in incoming for x in pieces(data)]
        requests += [comm.Isend(x, target, 0) for target, data in outgoing for x in pieces(data)]
        if requests:
            wait_all(requests, sum(len(data) for _, data in outgoing + incoming))

    def share(self, signature: int, message: Any) -> list[Any]:
        messages = [pickle.dumps(message)] * self.size
        self._write(messages)
        self.arrive(signature)
        return self._read(messages)

    def _announce(self, call: Call, letters: Sequence[Letter]) -> list[list[Any]]:
        """Each device's enclosed letter to this one. If any array is large, a round is now due."""
        self.count_sent(letters)
        distinct = {id(letter): letter for letter in letters}
        enclosed = {key: list(map(_enclose, letter)) for key, letter in distinct.items()}
        pickled = {key: pickle.dumps(letter) for key, letter in enclosed.items()}
        messages = [pickled[id(letter)] for letter in letters]
        self._write(messages, any(list in map(type, letter) for letter in enclosed.values()))
        self.meet(call)
        return self._read(messages)

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        own = letters[self.rank]
        announced = self._announce(call, letters)
        got: list[Letter] = [
            own if source == self.rank else list(map(_open, letter))
            for source, letter in enumerate(announced)
        ]
        if not self.owes_round:
            return read(got)
        incoming = [
            (source, _bytes_of(array))
            for source, letter in enumerate(got)
            for array, enclosed in zip(letter, announced[source])
            if source != self.rank and type(enclosed) is list
        ]
        large = [
            (target, array)
            for target, letter in enumerate(letters)
            for array in letter
            if target != self.rank and array is not None and not _is_small(array)
        ]
        distinct = {id(array): array for _, array in large}
        flat = {key: _bytes_of(np.ascontiguousarray(array)) for key, array in distinct.items()}
        self.meet(call)
        self._transfer([(target, flat[id(array)]) for target, array in large], incoming)
        return read(got)

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        """Each large part is broadcast, straight into the result if it lies there in one piece."""
        columns = zip(*self._announce(call, [letter] * self.size))
        results, broadcasts, late = [], [], []
        for own, column in zip(letter, columns):
            present = [(source, part) for source, part in enumerate(column) if part is not None]
            if list not in map(type, column):
                results.append(np.concatenate([decode(part) for _, part in present], axis))
                continue
            outlines = [part if type(part) is list else [part[1], part[0]] for _, part in present]
            lengths = [shape[axis] for shape, _ in outlines]
            shape = list(outlines[0][0])
            shape[axis] = sum(lengths)
            results.append(_empty(tuple(shape), np.result_type(*{dtype for _, dtype in outlines})))
            places = np.split(results[-1], np.cumsum(lengths[:-1], dtype=np.intp), axis)
            for (source, part), place in zip(present, places):
                if type(part) is not list:
                    place[...] = decode(part)
                    continue
                if not place.flags.c_contiguous:
                    late.append((place, _empty(place.shape, place.dtype)))
                    place = late[-1][1]
                if source == self.rank:
                    place[...] = own
                broadcasts.append((source, _bytes_of(place)))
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

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        if any(array.dtype.kind not in "biufcmM" for array in arrays):
            return super().all_reduce(arrays, op)
        key = (op, self.paths, *[(array.shape, array.dtype) for array in arrays])
        call, places, folds = self._plans.get(key) or self._plan(key, arrays, op)
        if self.size > 1:
            counts.bytes_exchanged += call.nbytes
        if len(folds) < len(arrays):
            return self._all_reduce_large(call, arrays, op)
        for place, array in zip(places, arrays):
            place[...] = array
        self.meet(call)
        return [one() for one in folds]

    def _plan(self, key: tuple[Any, ...], arrays: Sequence[Array], op: str) -> _Plan:
        """A bucket that fits a slot travels in the round, and each device reduces all of it."""
        offsets = [_HEADER_BYTES]
        for array in arrays:
            result_dtype(op, array.dtype)  # raises for a dtype that cannot be reduced
            offsets.append(offsets[-1] + -(-array.nbytes // 16) * 16)
        places, folds = [], []
        if offsets[-1] <= _HEADER_BYTES + self._room:
            for array, offset in zip(arrays, offsets):
                place, parts = (
                    slots[:, offset : offset + array.nbytes]
                    .view(array.dtype)
                    .reshape(self.size, *array.shape, copy=False)
                    for slots in (self._out, self._in)
                )
                places.append(place)
                folds.append(bound_fold(op, [parts[rank, ...] for rank in range(self.size)]))
        if len(self._plans) > 256:
            self._plans.clear()
        plan = self._plans[key] = self.call("all_reduce", arrays, None, op=op), places, folds
        return plan

    def _all_reduce_large(self, call: Call, arrays: Sequence[Array], op: str) -> list[Array]:
        # The small arrays of each dtype go as one.
        bundles: dict[str | int, list[int]] = {}
        for i, array in enumerate(arrays):
            bundles.setdefault(str(array.dtype) if _is_small(array) else i, []).append(i)
        jobs, results = [], {}
        for bundle in bundles.values():
            flats = [arrays[i].ravel() for i in bundle]
            own = np.concatenate(flats, dtype=flats[0].dtype) if len(flats) > 1 else flats[0]
            total, start = _empty(own.shape, result_dtype(op, own.dtype)), 0
            jobs.append((own, total))
            for i, flat in zip(bundle, flats):
                results[i] = total[start : start + flat.size].reshape(arrays[i].shape)
                start += flat.size
        most = max(own.nbytes for own, _ in jobs)
        if most * self.size <= _GATHERED_BYTES:
            self._reduce_whole(call, op, jobs)
        else:
            self._reduce_in_shares(call, op, jobs, most)
        return [results[i] for i in range(len(arrays))]

    def _reduce_whole(self, call: Call, op: str, jobs: list[tuple[Array, Array]]) -> None:
        """Each device gets all of every peer's elements, which takes the fewest steps."""
        stacks = [np.empty((self.size, own.size), own.dtype) for own, _ in jobs]
        self.meet(call)
        gather = self.comm.Iallgather
        wait_all([gather(_bytes_of(own), _bytes_of(to)) for (own, _), to in zip(jobs, stacks)])
        for (_, total), stack in zip(jobs, stacks):
            fold(op, list(stack), total)

    def _reduce_in_shares(
        self, call: Call, op: str, jobs: list[tuple[Array, Array]], most: int
    ) -> None:
        """Span by span, each device gets its share of every peer's, and hands the result round."""
        span, rank = min(_SHARE_BYTES * self.size, _SPAN_BYTES), self.rank
        scratch = _empty((min(span, most) + 64 * self.size,), np.uint8)
        spans = [
            (own[at : at + span // own.itemsize], total[at : at + span // own.itemsize])
            for own, total in jobs
            for at in range(0, own.size, span // own.itemsize)
        ]
        self.meet(call)
        failure = None
        for own, total in spans:
            share, sent, taken, shared = _layout(
                rank, self.size, own.size, own.itemsize, total.itemsize
            )
            received = scratch[: self.size * own[share].nbytes]
            request = self.comm.Ialltoallv([_bytes_of(own), sent], [received, taken])
            wait(request.Test, own.nbytes)
            parts = list(received.view(own.dtype).reshape(self.size, len(own[share])))
            parts[rank] = own[share]
            try:
                fold(op, parts, total[share])
            except Exception as error:  # under np.errstate
                failure = failure or error
            wait(self.comm.Iallgatherv(MPI.IN_PLACE, [_bytes_of(total), shared]).Test, total.nbytes)
        if failure is not None:
            self.owes_round = True  # the peers have a share that was never reduced
            raise failure
        self.meet(call)


class _NoLink:
    """In place of a link that MPI could not make. It says so at each use."""

    saw_failure = False

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        raise ClusterError(
            f"MPI cannot make another communicator ({self._reason}). Each distinct list of workers "
            "takes two. Use fewer lists, or close the cluster and attach again, which frees them."
        )


_links: dict[tuple[int, ...], MpiLink] = {}  # in the order of their making, which all ranks share


def free_links() -> None:
    """On every rank of the cluster, before a new caller's first command."""
    while _links:
        _links.popitem()[1].free()


def link_among(ranks: tuple[int, ...], names: Sequence[str]) -> MpiLink | _NoLink:
    """The link of these ranks of the cluster, all of which make this call."""
    if ranks not in _links:
        world = MPI.COMM_WORLD
        # Meet first, since making a communicator spins until all have come.
        peers = ranks[1:] if world.rank == ranks[0] else ranks[:1]
        for turn in (world.rank != ranks[0], world.rank == ranks[0]):
            post = world.Isend if turn else world.Irecv
            wait_all([post(bytearray(1), peer, 0) for peer in peers])
        comm = MPI.COMM_NULL
        try:
            comm = world.Create_group(world.group.Incl(ranks))
            _links[ranks] = MpiLink(comm, names)
        except MPI.Exception as error:
            comm.free()
            return _NoLink(MPI.Get_error_string(error.Get_error_class()))
    _links[ranks].names = names
    return _links[ranks]
