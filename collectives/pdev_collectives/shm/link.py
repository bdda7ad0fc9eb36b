"""One worker's end of the shared-memory transport.

Small arrays travel in the slots, in one round. Large ones are read where they lie, or from a staged
copy if that is not shared memory, and a closing round says when their owner may have them back. A
large result that all devices get is one block, of which each device fills its own part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_collectives.calls import Call
from pdev_collectives.folding import UFUNCS, bound_fold, fold, result_dtype
from pdev_collectives.shm.board import SLOT_BYTES
from pdev_collectives.shm.mail import SharedMemoryMail
from pdev_collectives.shm.rounds import Rounds
from pdev_collectives.transport import Letter
from pdev_core.arrays import Array, DType, Shape, decode, encode
from pdev_core.runtime import machine
from pdev_core.runtime.counts import counts
from pdev_core.runtime.heap import Block, heap

T = TypeVar("T")
Outline = tuple[Shape, DType]
# For each side of the slots: where this device's arrays go, and what reduces each of them.
_Plan = tuple[Call, list[tuple[list[Array], list[Callable[[], Any]]]]]

_INLINE_BYTES = 16 << 10
# An all-reduce stages each share in pieces: few, and not tiny, since each costs a round.
_PIECES, _LEAST_PIECE_BYTES = 8, 256 << 10
_CHUNK = 1 << 15  # elements reduced at a time, so that a running total stays in cache


def _is_small(array: Array) -> bool:
    return array.nbytes <= _INLINE_BYTES or array.dtype.hasobject


def _nbytes(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


class SharedMemoryLink(Rounds):
    def __init__(self, *place: Any) -> None:
        super().__init__(*place)
        self.mail = SharedMemoryMail(self)
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def _enclose(self, array: Array | None, lent: list[Any]) -> Any:
        """An array as a message has it."""
        if array is None or _is_small(array):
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

    def _allocate(self, outlines: Sequence[Outline]) -> list[Block]:
        return [] if self.rank else [heap.allocate(_nbytes(*outline)) for outline in outlines]

    def _close(
        self, call: Call, blocks: list[Block], addresses: list[Any], outlines: Sequence[Outline]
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
            sizes = [_nbytes(*outline) for outline in outlines]
            blocks = [heap.adopt(at, size, self.rank - 1) for at, size in zip(addresses, sizes)]
        for block in blocks:
            block.setflags(write=False)
        return [block.array(*outline) for block, outline in zip(blocks, outlines)]

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        self.count_sent([letter] * self.size)
        lent: list[Any] = []
        self.write(
            [
                self._enclose(x, lent) if x is None or _is_small(x) else [x.shape, x.dtype.str]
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
            machine.check_allocation(_nbytes(*outlines[-1]), f"a result of shape {tuple(shape)}")
        blocks = self._allocate(outlines)
        self.write([block.address for block in blocks], blocks[:])
        self.meet(call)
        addresses = self.read()[0]
        for (own, _), address, outline, start in zip(items, addresses, outlines, starts):
            if own is not None:
                whole = self.view(address, *outline).swapaxes(0, axis)
                whole[start : start + own.shape[axis]] = own.swapaxes(0, axis)
        return self._close(call, blocks, addresses, outlines)

    def join_filled(
        self, call: Call, lengths: Sequence[Sequence[int]], fill: Callable[[list[Array]], None]
    ) -> list[Array]:
        outlines = [((sum(row),), np.dtype(np.uint8)) for row in lengths]
        blocks = self._allocate(outlines)
        self.write([block.address for block in blocks], blocks[:])
        self.meet(call)
        addresses = self.read()[0]
        # All hold the blocks before any writes: `fill` may outlast device 0's part in this call.
        results = self._close(call, blocks, addresses, outlines)
        self.owes_round = True
        wholes = [self.view(at, *outline) for at, outline in zip(addresses, outlines)]
        fill([x[sum(row[: self.rank]) :][: row[self.rank]] for x, row in zip(wholes, lengths)])
        self.meet(call)
        return results

    # Reductions

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        key = (op, self.paths, *[(array.shape, array.dtype) for array in arrays])
        call, sides = self._plans.get(key) or self._plan(key, arrays, op)
        if self.size > 1:
            counts.bytes_exchanged += call.nbytes
        if not sides:
            return self._all_reduce_large(call, arrays, op)
        places, folds = sides[self.count & 1]
        for place, array in zip(places, arrays):
            place[...] = array
        self.meet(call)
        return [one() for one in folds]

    def _plan(self, key: tuple[Any, ...], arrays: Sequence[Array], op: str) -> _Plan:
        """A bucket that fits a slot is laid out there once. Each device reduces all of it."""
        call, offsets = self.call("all_reduce", arrays, None, op=op), [0]
        for array in arrays:
            result_dtype(op, array.dtype)  # raises for a dtype that cannot be reduced
            offsets.append(offsets[-1] + -(-array.nbytes // 16) * 16)
        sides = []
        fits = offsets[-1] <= min(SLOT_BYTES, max(_INLINE_BYTES, 2 * SLOT_BYTES // self.size))
        if fits and not any(array.dtype.hasobject for array in arrays):
            for slots in self.slots:
                columns = [
                    [np.ndarray(array.shape, array.dtype, slot, offset) for slot in slots]
                    for array, offset in zip(arrays, offsets)
                ]
                places = [column[self.rank] for column in columns]
                sides.append((places, [bound_fold(op, column) for column in columns]))
        if len(self._plans) > 256:
            self._plans.clear()
        plan = self._plans[key] = call, sides
        return plan

    def _share_of(self, size: int, rank: int) -> slice:
        return slice(size * rank // self.size, size * (rank + 1) // self.size)

    def _all_reduce_large(self, call: Call, arrays: Sequence[Array], op: str) -> list[Array]:
        lent: list[Any] = [x for x in arrays if not _is_small(x)]
        outlines = [(x.shape, result_dtype(op, x.dtype)) for x in lent]
        blocks = self._allocate(outlines)
        enclosed = [encode(x) if _is_small(x) else [heap.locate(x, self.pids)] for x in arrays]
        piece_bytes = max(_LEAST_PIECE_BYTES, *[x.nbytes // self.size // _PIECES for x in arrays])
        stage_shape = 2, self.size, -(-piece_bytes // 64) * 64  # by side of the round, and reader
        stage = heap.allocate(math.prod(stage_shape)) if [None] in enclosed else None
        message = enclosed, [x.address for x in blocks], None if stage is None else stage.address
        self.write(message, lent)
        self.meet(call)
        letters, (addresses, *_), stages_at = zip(*self.read())
        stages = [at and self.view(at, stage_shape, np.uint8) for at in stages_at]
        results: list[Any] = []
        outs = zip(addresses, outlines)
        for own, column in zip(arrays, zip(*letters)):
            if type(column[0]) is list:
                to, (_, dtype) = next(outs)
                out = self.view(to, own.size, dtype)[self._share_of(own.size, self.rank)]
                self._reduce_share(call, op, own.reshape(-1), [at for (at,) in column], stages, out)
                results.append(None)
            else:
                results.append(fold(op, list(map(decode, column))))
        if self.owes_round:
            large = iter(self._close(call, blocks, addresses, outlines))
            results = [next(large) if result is None else result for result in results]
        return results

    def _reduce_share(
        self, call: Call, op: str, own: Array, addresses: list[Any], stages: Any, out: Array
    ) -> None:
        """Reduce this device's share of a flat array. Those who have no address for theirs pass it
        through their stages a piece in each round, so that staging takes little memory."""
        share = self._share_of(own.size, self.rank)
        shares = [at and self.view(at, own.size, own.dtype)[share] for at in addresses]
        shares[self.rank] = own[share]
        if None not in addresses:
            _fold_into(out, op, shares)
            return
        staged: Any = [None if stage is None else stage.view(own.dtype) for stage in stages]
        length = staged[addresses.index(None)].shape[-1]
        for start in range(0, -(-own.size // self.size), length):
            side, piece = self.count & 1, slice(start, start + length)
            for peer in range(self.size) if addresses[self.rank] is None else ():
                if peer != self.rank:
                    theirs = own[self._share_of(own.size, peer)][piece]
                    staged[self.rank][side, peer, : len(theirs)] = theirs
            self.meet(call)
            self.owes_round = True
            parts = [
                stage[side, self.rank, : len(out[piece])] if whole is None else whole[piece]
                for whole, stage in zip(shares, staged)
            ]
            _fold_into(out[piece], op, parts)


def _fold_into(out: Array, op: str, parts: Sequence[Array]) -> None:
    dtype = out.dtype
    if len(parts) == 2 and op != "mean" and dtype == parts[0].dtype and dtype.char != "e":
        UFUNCS[op](*parts, out=out)
        return
    for start in range(0, len(out), _CHUNK):
        fold(op, [part[start : start + _CHUNK] for part in parts], out[start : start + _CHUNK])
