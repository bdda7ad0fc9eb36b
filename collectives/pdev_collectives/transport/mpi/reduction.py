"""The all-reduce of a bucket that does not fit a slot.

A *job* is a flat array and the place for its total. A long one is cut into *spans*, and each device
reduces its own *share* of each span.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.folding import fold, result_dtype
from pdev_collectives.transport.link import is_small
from pdev_collectives.transport.mpi.buffers import bytes_of, empty
from pdev_collectives.transport.mpi.waiting import Peers, wait_all
from pdev_core.base.arrays import Array

_GATHERED_BYTES = 256 << 10  # from all devices together; more is reduced in shares
_SHARE_BYTES = 2 << 20  # that a device reduces at a time; less costs more in calls than it saves
_SPAN_BYTES = 64 << 20


def all_reduce_large(link: Peers, call: Call, arrays: Sequence[Array], op: str) -> list[Array]:
    # The small arrays of each dtype go as one.
    bundles: dict[str | int, list[int]] = {}
    for i, array in enumerate(arrays):
        bundles.setdefault(str(array.dtype) if is_small(array) else i, []).append(i)
    jobs, results = [], {}
    for bundle in bundles.values():
        flats = [arrays[i].ravel() for i in bundle]
        own = np.concatenate(flats, dtype=flats[0].dtype) if len(flats) > 1 else flats[0]
        total, start = empty(own.shape, result_dtype(op, own.dtype)), 0
        jobs.append((own, total))
        for i, flat in zip(bundle, flats):
            results[i] = total[start : start + flat.size].reshape(arrays[i].shape)
            start += flat.size
    most = max(own.nbytes for own, _ in jobs)
    if most * link.size <= _GATHERED_BYTES:
        _reduce_whole(link, call, op, jobs)
    else:
        _reduce_in_shares(link, call, op, jobs, most)
    return [results[i] for i in range(len(arrays))]


def _reduce_whole(link: Peers, call: Call, op: str, jobs: list[tuple[Array, Array]]) -> None:
    """Each device gets all of every peer's elements, which takes the fewest steps."""
    stacks = [np.empty((link.size, own.size), own.dtype) for own, _ in jobs]
    link.meet(call)
    gather = link.comm.Iallgather
    wait_all([gather(bytes_of(own), bytes_of(to)) for (own, _), to in zip(jobs, stacks)])
    for (_, total), stack in zip(jobs, stacks):
        fold(op, list(stack), total)


def _reduce_in_shares(
    link: Peers, call: Call, op: str, jobs: list[tuple[Array, Array]], most: int
) -> None:
    """Span by span, each device gets its share of every peer's, and hands the result round."""
    span, rank = min(_SHARE_BYTES * link.size, _SPAN_BYTES), link.rank
    scratch = empty((min(span, most) + 64 * link.size,), np.uint8)
    spans = [
        (own[at : at + span // own.itemsize], total[at : at + span // own.itemsize])
        for own, total in jobs
        for at in range(0, own.size, span // own.itemsize)
    ]
    peers = [*range(rank + 1, link.size), *range(rank)]  # so that not all start with the same one
    link.meet(call)
    failure = None
    for own, total in spans:
        bounds = [own.size * i // link.size for i in range(link.size + 1)]
        shares = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        share = shares[rank]
        received = scratch[: link.size * own[share].nbytes].view(own.dtype)
        parts = list(received.reshape(link.size, len(own[share])))
        if link.size > 1 and total.dtype == own.dtype:  # `fold` may overwrite its first two parts
            parts[0 if rank else 1] = total[share]
        parts[rank] = own[share]
        link.transfer(
            [(peer, bytes_of(own[shares[peer]])) for peer in peers],
            [(peer, bytes_of(parts[peer])) for peer in peers],
        )
        try:
            fold(op, parts, total[share])
        except Exception as error:  # under np.errstate
            failure = failure or error
        link.transfer(
            [(peer, bytes_of(total[share])) for peer in peers],
            [(peer, bytes_of(total[shares[peer]])) for peer in peers],
        )
    if failure is not None:
        link.owes_round = True  # the peers have a share that was never reduced
        raise failure
    link.meet(call)
