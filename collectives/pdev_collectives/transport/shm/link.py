"""One worker's end of the shared-memory transport.

Small arrays travel in the slots, in one round. Large ones are read where they lie, or from a staged
copy if that is not shared memory, and a closing round says when their owner may have them back. A
large result that all devices get is one block, of which each device fills its own part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.link import Letter, Reduce, is_small
from pdev_collectives.transport.shm.mail import SharedMemoryMail
from pdev_collectives.transport.shm.reduction import LargeReduction
from pdev_collectives.transport.shm.rounds import Rounds, nbytes_of
from pdev_core.base.arrays import Array, decode, encode
from pdev_core.runtime.counts import counts
from pdev_core.runtime.system import machine
from pdev_core.runtime.system.heap import heap

T = TypeVar("T")


class SharedMemoryLink(Rounds):
    def __init__(self, *place: Any) -> None:
        super().__init__(*place)
        self.mail = SharedMemoryMail(self)

    def _enclose(self, array: Array | None, lent: list[Any]) -> Any:
        """An array as a message has it."""
        if array is None or is_small(array):
            return array if array is None else encode(array)
        address = heap.locate(array, self.pids)
        if address is None:
            block = heap.allocate(array.nbytes)
            address, staged = block.address, block.array(array.shape, array.dtype)
            np.copyto(staged, array)
            array = staged
        lent.append(array)
        return [address, array.shape, array.dtype.str]

    def _open(self, enclosed: Any) -> Any:
        if type(enclosed) is list:
            return self.view(*enclosed)
        return None if enclosed is None else decode(enclosed)

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        self.count_sent(letters)
        lent: list[Any] = []
        arrays = {id(array): array for letter in letters for array in letter}
        enclosed = {key: self._enclose(array, lent) for key, array in arrays.items()}
        self.write([[enclosed[id(array)] for array in letter] for letter in letters], lent)
        self.meet(call)
        result = read([list(map(self._open, message[self.rank])) for message in self.read()])
        if self.owes_round:
            self.meet(call)
        return result

    # Results that are stored once

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        self.count_sent([letter] * self.size)
        lent: list[Any] = []
        self.write(
            [
                self._enclose(x, lent) if x is None or is_small(x) else [x.shape, x.dtype.str]
                for x in letter
            ],
            lent,
        )
        self.meet(call)
        columns = list(zip(*self.read()))
        large = [i for i, column in enumerate(columns) if list in map(type, column)]
        self.owes_round = self.owes_round or bool(large)
        results = {
            i: np.concatenate([decode(part) for part in column if part is not None], axis)
            for i, column in enumerate(columns)
            if i not in large
        }
        if large:
            joined = self._join_large(call, [(letter[i], columns[i]) for i in large], axis)
            results.update(zip(large, joined))
        elif self.owes_round:
            self.meet(call)
        return [results[i] for i in range(len(columns))]

    def _join_large(self, call: Call, items: list[tuple[Any, Any]], axis: int) -> list[Array]:
        outlines, starts = [], []
        for _, column in items:
            parts = [p and (p if type(p) is list else [p[1], p[0]]) for p in column]
            lengths = [part[0][axis] if part else 0 for part in parts]
            shape = list(next(part[0] for part in parts if part))
            shape[axis] = sum(lengths)
            outlines.append((tuple(shape), np.result_type(*{part[1] for part in parts if part})))
            starts.append(sum(lengths[: self.rank]))
            machine.check_allocation(nbytes_of(*outlines[-1]), f"a result of shape {tuple(shape)}")
        blocks = self.allocate_results(outlines)
        self.write([block.address for block in blocks], blocks[:])
        self.meet(call)
        addresses = self.read()[0]
        for (own, _), address, outline, start in zip(items, addresses, outlines, starts):
            if own is not None:
                whole = self.view(address, *outline).swapaxes(0, axis)
                whole[start : start + own.shape[axis]] = own.swapaxes(0, axis)
        return self.close(call, blocks, addresses, outlines)

    def join_filled(
        self, call: Call, lengths: Sequence[Sequence[int]], fill: Callable[[list[Array]], None]
    ) -> list[Array]:
        if self.size > 1:
            counts.bytes_exchanged += sum(row[self.rank] for row in lengths)
        outlines = [((sum(row),), np.dtype(np.uint8)) for row in lengths]
        blocks = self.allocate_results(outlines)
        self.write([block.address for block in blocks], blocks[:])
        self.meet(call)
        addresses = self.read()[0]
        # All hold the blocks before any writes: `fill` may outlast device 0's part in this call.
        results = self.close(call, blocks, addresses, outlines)
        self.owes_round = True
        wholes = [self.view(at, *outline) for at, outline in zip(addresses, outlines)]
        fill([x[sum(row[: self.rank]) :][: row[self.rank]] for x, row in zip(wholes, lengths)])
        self.meet(call)
        return results

    # Reductions

    def slots_for_bytes(self, side: int) -> tuple[Array, Array]:
        slots = self.board.slots(side)
        return slots[self.rank, None], slots

    def large_reduction(self, call: Call, arrays: Sequence[Array], op: str) -> Reduce:
        return functools.partial(LargeReduction(self, call, op, arrays).run, self)
