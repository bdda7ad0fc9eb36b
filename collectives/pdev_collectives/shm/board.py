"""The board: the block of shared memory through which one group's workers signal each other.

Each device has a *desk*: a semaphore, what it is waiting for, and two *slots* that it alone writes.
Each ordered pair of devices has a *mailbox*. Semaphores order memory on every processor, and a
killed process cannot leave one locked.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from pdev_core.arrays import Array
from pdev_core.runtime.heap import Block, heap

SLOT_BYTES = 64 << 10
_LINE = 64  # of cache; a semaphore takes 32 bytes
_SLOT = _LINE + SLOT_BYTES
_DESK = 2 * _LINE + 2 * _SLOT
_MAILBOX = 2 * _LINE

# The first word of a desk's state. The others are a round's number, or a source and how many of its
# messages have been taken.
RUNNING, IN_ROUND, IN_RECV = range(3)

_libc, _libc_holding_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
post = _libc_holding_gil.sem_post
try_wait = _libc_holding_gil.sem_trywait  # these return 0 once they have the semaphore


def wait_for(semaphore: ctypes.c_void_p, seconds: float) -> int:
    deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return int(_libc.sem_timedwait(semaphore, deadline))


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
            _libc.sem_init(board.semaphore(rank), 1, 0)
            for source in range(board.size):
                board.sent(source, rank)[:] = 0
                _libc.sem_init(board.mail_semaphore(source, rank), 1, 0)
        board.block.lend(pids)
        return board

    def semaphore(self, rank: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._start + rank * _DESK)

    def state(self, rank: int) -> Array:
        return self.block.array((3,), np.int64, rank * _DESK + _LINE)

    def signature(self, rank: int, side: int) -> memoryview:
        return self.block.array((1,), np.int64, rank * _DESK + 2 * _LINE + side * _SLOT).data

    def slot(self, rank: int, side: int) -> Array:
        # Small data shares its signature's cache line.
        offset = rank * _DESK + 2 * _LINE + side * _SLOT + 16
        return self.block.array((SLOT_BYTES,), np.uint8, offset)

    def _mailbox(self, source: int, target: int) -> int:
        return self.size * _DESK + (source * self.size + target) * _MAILBOX

    def mail_semaphore(self, source: int, target: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._start + self._mailbox(source, target))

    def sent(self, source: int, target: int) -> Array:
        return self.block.array((1,), np.int64, self._mailbox(source, target) + _LINE // 2)

    def first_page(self, source: int, target: int) -> Array:
        return self.block.array((_LINE // 2,), np.uint8, self._mailbox(source, target) + _LINE)

    def waiting_ranks(self) -> list[int]:
        return [rank for rank in range(self.size) if self.state(rank)[0] != RUNNING]
