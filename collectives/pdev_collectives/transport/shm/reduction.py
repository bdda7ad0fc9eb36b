"""The all-reduce of a bucket that does not fit a slot.

Each device reduces its own *share* of each large array, straight from its peers' buffers into the
one result. An array that does not lie in shared memory passes through its owner's *stage*, a piece
in each round, so that staging takes little memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.folding import UFUNCS, fold, result_dtype
from pdev_collectives.transport.link import is_small
from pdev_collectives.transport.shm.rounds import Rounds
from pdev_core.base.arrays import Array, decode, encode
from pdev_core.base.caches import remember
from pdev_core.runtime.system.heap import heap

_CHUNK = 1 << 15  # elements reduced at a time, so that a running total stays in cache
_PIECES, _LEAST_PIECE_BYTES = 8, 256 << 10  # few, and not tiny, since each costs a round


class LargeReduction:
    """What can be worked out once for a bucket's shapes, and for addresses that come again."""

    def __init__(self, link: Rounds, call: Call, op: str, arrays: Sequence[Array]) -> None:
        self._call, self._op = call, op
        self._small = [i for i, array in enumerate(arrays) if is_small(array)]
        self._large = [i for i, array in enumerate(arrays) if not is_small(array)]
        large = [arrays[i] for i in self._large]
        self._dtypes = [x.dtype for x in large]
        self._outlines = [(x.shape, result_dtype(op, x.dtype)) for x in large]
        self._bounds = [[x.size * i // link.size for i in range(link.size + 1)] for x in large]
        piece = max([_LEAST_PIECE_BYTES, *[x.nbytes // link.size // _PIECES for x in large]])
        self._stage_shape = 2, link.size, -(-piece // 64) * 64  # by side of the round, and reader
        self._views: dict[Any, list[Any]] = {}

    def run(self, link: Rounds, arrays: Sequence[Array]) -> list[Array]:
        large = [arrays[i] for i in self._large]
        blocks = link.allocate_results(self._outlines)
        sources = tuple([heap.locate(x, link.pids) for x in large])
        stage = heap.allocate(math.prod(self._stage_shape)) if None in sources else None
        places = sources, tuple([x.address for x in blocks]), stage is not None and stage.address
        link.write((places, [encode(arrays[i]) for i in self._small]), large[:])
        link.meet(self._call)
        everywhere, enclosed = zip(*link.read())
        views = self._views.get(everywhere) or self._find_views(link, everywhere)
        for own, bounds, (out, shares, stages) in zip(large, self._bounds, views):
            if stages is None:
                _fold_into(out, self._op, shares)
            else:
                self._reduce_staged(link, own.reshape(-1), bounds, out, shares[:], stages)
        results: list[Any] = [None] * len(arrays)
        for i, column in zip(self._small, zip(*enclosed)):
            results[i] = fold(self._op, list(map(decode, column)))
        if link.owes_round:
            whole = link.close(self._call, blocks, everywhere[0][1], self._outlines)
            for i, result in zip(self._large, whole):
                results[i] = result
        return results

    def _find_views(self, link: Rounds, everywhere: Any) -> list[Any]:
        """For each array, this device's share of the result and of each source, and the stages."""
        sources, (targets, *_), stages_at = zip(*everywhere)
        stages = [link.view(at, self._stage_shape, np.uint8) if at else None for at in stages_at]
        views = []
        for i, (addresses, dtype, bounds) in enumerate(
            zip(zip(*sources), self._dtypes, self._bounds)
        ):
            share, size = slice(bounds[link.rank], bounds[link.rank + 1]), bounds[-1]
            out = link.view(targets[i], size, self._outlines[i][1])[share]
            shares = [at and link.view(at, size, dtype)[share] for at in addresses]
            typed = (
                [None if x is None else x.view(dtype) for x in stages]
                if None in addresses
                else None
            )
            views.append((out, shares, typed))
        return remember(self._views, everywhere, views, most=64)

    def _reduce_staged(
        self, link: Rounds, own: Array, bounds: Any, out: Array, shares: Any, stages: Any
    ) -> None:
        rank, length = link.rank, next(x for x in stages if x is not None).shape[-1]
        peers = [peer for peer in range(link.size) if peer != rank and shares[rank] is None]
        shares[rank] = own[bounds[rank] : bounds[rank + 1]]
        for start in range(0, -(-own.size // link.size), length):
            side, piece = link.count & 1, slice(start, start + length)
            for peer in peers:
                theirs = own[bounds[peer] : bounds[peer + 1]][piece]
                stages[rank][side, peer, : len(theirs)] = theirs
            link.meet(self._call)
            link.owes_round = True
            parts = [
                stage[side, rank, : len(out[piece])] if whole is None else whole[piece]
                for whole, stage in zip(shares, stages)
            ]
            _fold_into(out[piece], self._op, parts)


def _fold_into(out: Array, op: str, parts: Sequence[Array]) -> None:
    dtype = out.dtype
    if len(parts) == 2 and op != "mean" and dtype == parts[0].dtype and dtype.char != "e":
        UFUNCS[op](*parts, out=out)
        return
    for start in range(0, len(out), _CHUNK):
        fold(op, [part[start : start + _CHUNK] for part in parts], out[start : start + _CHUNK])
