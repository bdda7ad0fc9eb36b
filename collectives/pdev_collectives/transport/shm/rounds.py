"""Rounds in shared memory.

Each device fills its slot, signs it, posts every peer's semaphore, and takes one post for each peer
from its own. No device leaves a round before all have entered it, so two slots each, used in turn,
are enough.
"""

from __future__ import annotations

import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.link import Link
from pdev_collectives.transport.shm import board as boards
from pdev_collectives.transport.shm.board import SLOT_BYTES, Board
from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import DeviceLostError
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.heap import Block, OwnerGoneError, heap
from pdev_core.runtime.system.semaphores import post, try_wait, wait_for

_SPIN_SECONDS = 1e-3
_NAP_SECONDS = 0.05  # between looks at whether the peers live


Outline = tuple[Shape, DType]


def nbytes_of(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


class Rounds(Link):
    def __init__(self, board: Board, rank: int, names: Sequence[str], pids: Sequence[int]) -> None:
        super().__init__(rank, names)
        self.board, self.pids = board, pids
        self.lost: int | None = None  # the rank of a dead peer, after which the board is useless
        ranks = range(self.size)
        self.slots = [list(board.slots(side)) for side in (0, 1)]
        self._own_semaphore = board.semaphore(rank)
        self._semaphores = [board.semaphore(peer) for peer in ranks if peer != rank]
        self._own_signatures = [board.signature(rank, side) for side in (0, 1)]
        self._signatures = [
            [board.signature(peer, side) for peer in ranks if peer != rank] for side in (0, 1)
        ]
        self._state = board.state(rank)

    def arrive(self, signature: int) -> bool:
        self.owes_round = False
        if self.lost is not None:
            raise self._lost_error(self.lost)
        side = self.count & 1
        self.count += 1
        self._own_signatures[side][0] = signature
        own = self._own_semaphore
        for semaphore in self._semaphores:
            post(semaphore)
        for _ in self._semaphores:
            if try_wait(own):
                self.wait(own, (boards.IN_ROUND, self.count, 0))
        for theirs in self._signatures[side]:  # noqa: SIM110 (a generator doubles a round's cost)
            if theirs[0] != signature:
                return False
        return True

    def wait(
        self, semaphore: Any, state: tuple[int, int, int], give_up: Callable[[], bool] = bool
    ) -> bool:
        """Take a post, unless `give_up` says that none will come. Raises if a peer dies."""
        deadline = time.monotonic() + _SPIN_SECONDS
        while try_wait(semaphore):
            if time.monotonic() > deadline:
                break
            os.sched_yield()
        else:
            return True
        self._state[1:], self._state[0] = state[1:], state[0]
        try:
            while wait_for(semaphore, _NAP_SECONDS):
                for rank, pid in enumerate(self.pids):
                    if not linux.is_alive(pid):
                        self.lost = rank
                        raise self._lost_error(rank)
                if give_up():
                    return False
        finally:
            self._state[0] = boards.RUNNING
        return True

    def _lost_error(self, rank: int) -> DeviceLostError:
        self.saw_failure = True
        error = DeviceLostError(
            f"{self.names[rank]} ended while {self.names[self.rank]} needed it for a collective. "
            "Call device.restart(), and compute this again."
        )
        error._lost_pid = self.pids[rank]  # type: ignore[attr-defined]
        return error

    # Messages in slots

    def write(self, message: Any, lent: list[Any]) -> None:
        """Fill the next round's slot. `lent` holds the memory that the message points to."""
        data = pickle.dumps((bool(lent), None, message), 5)
        if len(data) > SLOT_BYTES:
            block = heap.allocate(len(data))
            block.data[:] = data
            lent.append(block)
            data = pickle.dumps((True, (block.address, len(data)), None))
        self.slots[self.count & 1][self.rank].data[: len(data)] = data

    def read(self) -> list[Any]:
        """The last round's messages. If any lends memory, a closing round is now due."""
        slots = [pickle.loads(slot.data) for slot in self.slots[~self.count & 1]]
        self.owes_round = True in [lends for lends, _, _ in slots]
        return [
            message
            if place is None
            else pickle.loads(self.view(place[0], place[1], np.uint8).data)[2]
            for _, place, message in slots
        ]

    def view(self, address: Any, shape: Any, dtype: Any) -> Array:
        try:
            return heap.view(address, shape, dtype)
        except OwnerGoneError as gone:
            self.lost = self.pids.index(gone.pid) if gone.pid in self.pids else self.rank
            raise self._lost_error(self.lost) from None

    def allocate_results(self, outlines: Sequence[Outline]) -> list[Block]:
        return [] if self.rank else [heap.allocate(nbytes_of(*outline)) for outline in outlines]

    def close(
        self, call: Call, blocks: list[Block], addresses: Sequence[Any], outlines: Sequence[Outline]
    ) -> list[Array]:
        """The closing round, after which every device holds the blocks that device 0 allocated."""
        for block in blocks:
            block.lend(self.pids[1:])
        try:
            self.meet(call)
        except BaseException:
            for block in blocks:
                block.revoke()
            raise
        if self.rank:
            sizes = [nbytes_of(*outline) for outline in outlines]
            blocks = [heap.adopt(at, size, self.rank - 1) for at, size in zip(addresses, sizes)]
        for block in blocks:
            block.setflags(write=False)
        return [block.array(*outline) for block, outline in zip(blocks, outlines)]

    def share(self, signature: int, message: Any) -> list[Any]:
        lent: list[Any] = []
        self.write(message, lent)
        self.arrive(signature)
        messages = self.read()
        if self.owes_round:
            self.arrive(signature)
        return messages

    def withdraw(self, error: BaseException) -> None:
        if self.lost is None:
            super().withdraw(error)
