"""`send` and `recv`.

From each device to each other runs a *log*: a chain of pages, which the sender appends records to
and the receiver reads, one for each post of their mailbox's semaphore. The sender takes another
page when one is full, so it never waits.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from pdev_collectives.transport.mail import Mail
from pdev_collectives.transport.shm.board import IN_RECV, IN_ROUND
from pdev_collectives.transport.shm.rounds import Rounds
from pdev_core.base.arrays import Array, DType, Shape, decode, encode
from pdev_core.runtime.counts import counts
from pdev_core.runtime.system.heap import Address, Block, heap
from pdev_core.runtime.system.semaphores import post, try_wait
from pdev_core.runtime.worker import cancellation

_PAGE_BYTES = 60 << 10
_INLINE_BYTES = _PAGE_BYTES // 4
_HEADER = struct.Struct("qqq")  # a record's length, or 0 and the next page's address


def _adopt(address: Address, nbytes: int, shape: Shape, dtype: DType) -> Array:
    return heap.adopt(address, nbytes, 0).array(shape, dtype)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Puts each large array in a block of its own, which becomes the receiver's array."""

    def __init__(self, file: io.BytesIO, blocks: list[Block]) -> None:
        super().__init__(file)
        self._blocks = blocks

    def reducer_override(self, x: Any) -> Any:
        if type(x) is not np.ndarray or x.dtype.kind in "OVT":
            return super().reducer_override(x)
        if x.nbytes <= _INLINE_BYTES:
            return decode, (encode(x),)
        block = heap.allocate(x.nbytes)
        np.copyto(block.array(x.shape, x.dtype), x)
        self._blocks.append(block)
        return _adopt, (block.address, x.nbytes, x.shape, x.dtype)


class _Nested:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (np.frombuffer(self._data, np.uint8),)


def _pack(message: Any, blocks: list[Block]) -> bytes:
    file = io.BytesIO()
    _Packer(file, blocks).dump(message)
    data = file.getvalue()
    return data if len(data) <= 2 * _INLINE_BYTES else _pack(_Nested(data), blocks)


class _Log:
    """One end of a log."""

    def __init__(self, rounds: Rounds, source: int, target: int) -> None:
        self.semaphore = rounds.board.mail_semaphore(source, target)
        self.count = 0
        self._sent = rounds.board.sent(source, target)
        self._receiver = [rounds.pids[target]]
        self._page: Any = rounds.board.first_page(source, target)
        self._offset = 0

    def append(self, message: Any) -> None:
        blocks: list[Block] = []
        data = _pack(message, blocks)
        counts.bytes_exchanged += len(data) + sum(map(len, blocks))
        if self._offset + 2 * _HEADER.size + len(data) > len(self._page):
            blocks.append(heap.allocate(_PAGE_BYTES))
            _HEADER.pack_into(self._page, self._offset, 0, *blocks[-1].address)
            self._page, self._offset = blocks[-1], 0
        for block in blocks:
            block.lend(self._receiver)
        _HEADER.pack_into(self._page, self._offset, len(data), 0, 0)
        self._offset += _HEADER.size + len(data)
        self._page.data[self._offset - len(data) : self._offset] = data
        self.count += 1
        self._sent[0] = self.count
        post(self.semaphore)

    def take(self) -> Any:
        length, key, offset = _HEADER.unpack_from(self._page, self._offset)
        if not length:
            self._page, self._offset = heap.adopt((key, offset), _PAGE_BYTES, 0), 0
            return self.take()
        self.count += 1
        self._offset += _HEADER.size + length
        return pickle.loads(self._page.data[self._offset - length : self._offset])


class SharedMemoryMail(Mail):
    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds)
        self._rounds = rounds
        self._outgoing = [_Log(rounds, rounds.rank, peer) for peer in range(rounds.size)]
        self._incoming = [_Log(rounds, peer, rounds.rank) for peer in range(rounds.size)]

    def send(self, value: Any, target: int, tag: Any) -> None:
        self._outgoing[target].append((tag, value))

    def _next(self, source: int) -> tuple[Any, Any] | None:
        log = self._incoming[source]
        came = self._rounds.wait(log.semaphore, (IN_RECV, source, log.count), self._is_hopeless)
        return log.take() if came else None

    def _leftovers(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        for source, log in enumerate(self._incoming):
            while not try_wait(log.semaphore):
                yield source, log.take()

    def _is_hopeless(self) -> bool:
        cancellation.check()
        # Counts only rise, so two equal looks show a state that held at one instant.
        chain = self._stuck_chain()
        return bool(chain) and chain == self._stuck_chain()

    def _stuck_chain(self) -> dict[int, list[int]]:
        """Who waits for whom, from here on, if that ends in a circle or a round that needs us."""
        board, rank = self._rounds.board, self._rounds.rank
        chain: dict[int, list[int]] = {}
        while rank not in chain:
            kind, which, taken = chain[rank] = board.state(rank).tolist()
            if kind == IN_ROUND and which > self._rounds.count:
                break
            if kind != IN_RECV or which >= board.size or board.sent(which, rank)[0] != taken:
                return {}
            rank = which
        return chain
