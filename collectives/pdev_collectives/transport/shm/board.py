"""The board: the block of shared memory through which one group's workers signal each other.

Each device has a *desk*: a semaphore, what it is waiting for, and two *slots* that it alone writes.
Each ordered pair of devices has a *mailbox*.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.runtime.system.heap import Block, heap
from pdev_core.runtime.system.semaphores import Semaphore, initialise

SLOT_BYTES = 64 << 10
_LINE = 64  # of cache; a semaphore takes 32 bytes
_SLOT = _LINE + SLOT_BYTES
_DESK = 2 * _LINE + 2 * _SLOT
_MAILBOX = 2 * _LINE

# The first word of a desk's state. The others are a round's number, or a source and how many of its
# messages have been taken.
RUNNING, IN_ROUND, IN_RECV = range(3)


class Board:
    def __init__(self, block: Block, size: int) -> None:
        self.block, self.size = block, size
        self._start = block.ctypes.data

    @staticmethod
    def nbytes(size: int) -> int:
        return size * _DESK + size * size * _MAILBOX

    @classmethod
    def create(cls, pids: Sequence[int]) -> Board:
        board = cls(heap.allocate(cls.nbytes(len(pids))), len(pids))
        for rank in range(board.size):
            board.state(rank)[:] = 0
            initialise(board.semaphore(rank))
            for source in range(board.size):
                board.sent(source, rank)[:] = 0
                initialise(board.mail_semaphore(source, rank))
        board.block.lend(pids)
        return board

    def semaphore(self, rank: int) -> Semaphore:
        return Semaphore(self._start + rank * _DESK)

    def state(self, rank: int) -> Array:
        return self.block.array((3,), np.int64, rank * _DESK + _LINE)

    def signature(self, rank: int, side: int) -> memoryview:
        return self.block.array((1,), np.int64, rank * _DESK + 2 * _LINE + side * _SLOT).data

    def slots(self, side: int) -> Array:
        """A row for each device. Small data shares its signature's cache line."""
        desks = self.block.array((self.size, _DESK), np.uint8)
        return desks[:, 2 * _LINE + side * _SLOT + 16 :][:, :SLOT_BYTES]

    def _mailbox(self, source: int, target: int) -> int:
        return self.size * _DESK + (source * self.size + target) * _MAILBOX

    def mail_semaphore(self, source: int, target: int) -> Semaphore:
        return Semaphore(self._start + self._mailbox(source, target))

    def sent(self, source: int, target: int) -> Array:
        return self.block.array((1,), np.int64, self._mailbox(source, target) + _LINE // 2)

    def first_page(self, source: int, target: int) -> Array:
        return self.block.array((_LINE // 2,), np.uint8, self._mailbox(source, target) + _LINE)

    def waiting_ranks(self) -> list[int]:
        return [rank for rank in range(self.size) if self.state(rank)[0] != RUNNING]
